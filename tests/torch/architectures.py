"""Architectures from transformers, timm and torchvision, a layer or two deep, with random weights.

Each comes at its published width if `full`, and else as narrow as it can be.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import timm
import torch
import torchvision.models as vision
import transformers
from torch import nn

VOCABULARY = 100  # Of the narrow models.


@dataclass(frozen=True)
class Architecture:
    build: Callable[[bool], nn.Module]
    # From the model, `full` and a step of growth to the keyword arguments of a call.
    inputs: Callable[[nn.Module, bool, int], dict]
    # Whether a rounding can send a gradient another way: a ReLU, a max pool, a choice of experts.
    has_kinks: bool = False


ARCHITECTURES: dict[str, Architecture] = {}


def text(model, full, growth, padded=False):
    batch, length = 2 + growth, (256 if full else 16) + 5 * growth
    tokens = torch.randint(3, model.config.vocab_size, (batch, length))
    inputs = {"input_ids": tokens, "labels": tokens.clone()}
    if padded:
        inputs["attention_mask"] = torch.ones_like(tokens)
        inputs["attention_mask"][0, -3:] = 0
        inputs["labels"][0, -3:] = -100
    return inputs


padded_text = partial(text, padded=True)


def images(model, full, growth, name="x", resizes=True):
    side = (224 if full else 32) + (10 * growth if resizes else 0)
    return {name: torch.randn(4 + growth, 3, side, side)}


same_images = partial(images, resizes=False)


def clips(model, full, growth):
    side = 112 if full else 16
    return {"x": torch.randn(2 + growth, 3, 4 + growth, side, side)}


def waves(model, full, growth):
    return {"input_values": torch.randn(2 + growth, (4000 if full else 400) + 130 * growth)}


def spectrograms(model, full, growth):
    labels = text(model, False, growth)["labels"]
    size = model.config.num_mel_bins, 2 * model.config.max_source_positions
    return {"input_features": torch.randn(len(labels), *size), "labels": labels}


def from_transformers(kind, head, inputs, *, wide=None, narrow=None, has_kinks=False, **both):
    """The configuration's defaults, with `both`, and with `wide` or `narrow`."""

    def build(full):
        settings = {"num_hidden_layers": 1, **both, **((wide if full else narrow) or {})}
        config = transformers.AutoConfig.for_model(kind, **settings)
        config.use_cache = False
        return getattr(transformers, f"AutoModel{head}").from_config(config)

    ARCHITECTURES[kind] = Architecture(build, inputs, has_kinks)


def sizes(width, heads, inner=None, groups=None, vocabulary=None, **others):
    given = {
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": inner,
        "num_key_value_heads": groups,
        "vocab_size": vocabulary,
    }
    return {name: value for name, value in given.items() if value} | others


def narrow_text(inner=48, groups=None, **others):
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return sizes(32, 4, inner, groups, VOCABULARY, **special, **others)


def decoder(kind, wide, narrow, inputs=text, **both):
    from_transformers(kind, "ForCausalLM", inputs, wide=wide, narrow=narrow, **both)


def encoder(kind, narrow, **both):
    from_transformers(kind, "ForMaskedLM", padded_text, narrow=narrow, **both)


def encoder_decoder(kind, head, inputs, wide, narrow, **both):
    layers = {"decoder_layers": 1, "num_decoder_layers": 1, "decoder_start_token_id": 1}
    from_transformers(kind, head, inputs, wide=wide, narrow=narrow, **layers, **both)


def seq2seq_sizes(width, heads, inner):
    halves = {"attention_heads": heads, "ffn_dim": inner}
    return {"d_model": width} | {
        f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in halves.items()
    }


# The largest vocabularies are cut down, so that many tests fit on one GPU.
decoder("llama", sizes(2048, 32, 8192, 8, 32000), narrow_text(groups=2))
decoder("qwen2", sizes(896, 14, 4864, 2, 50000), narrow_text(groups=2), padded_text)
decoder("qwen3", sizes(1024, 16, 3072, 8, 32000), narrow_text(groups=2, head_dim=16))
decoder(
    "gemma2",
    sizes(2304, 8, 9216, 4, 16000, sliding_window=128),
    narrow_text(groups=2, head_dim=8, sliding_window=8),
    attn_implementation="eager",
)
decoder("phi", sizes(2048, 32, 8192, 32, 16000), narrow_text())
decoder(
    "granitemoe",
    sizes(1024, 16, 512, 8, 16000, num_local_experts=8),
    narrow_text(groups=2, num_local_experts=4),
    has_kinks=True,
)
decoder("gpt2", {}, narrow_text(None))
decoder("gpt_neox", sizes(768, 12, 3072, None, 50304), narrow_text(), padded_text)
decoder("opt", {}, narrow_text(None, ffn_dim=48, word_embed_proj_dim=16), has_kinks=True)
decoder("bloom", sizes(1024, 16, vocabulary=32000), narrow_text(None), padded_text)
encoder("bert", narrow_text())
encoder(
    "deberta-v2",
    narrow_text(),
    relative_attention=True,
    pos_att_type=["p2c", "c2p"],
    position_buckets=8,
    wide=sizes(768, 12, 3072, None, 32000),
)
encoder(
    "modernbert",
    narrow_text(local_attention=8, cls_token_id=1, sep_token_id=2),
    num_hidden_layers=2,
)
encoder_decoder(
    "t5", "ForSeq2SeqLM", padded_text, {}, narrow_text(None, d_kv=8, d_ff=48), has_kinks=True
)
encoder_decoder(
    "whisper",
    "ForSpeechSeq2Seq",
    spectrograms,
    {},
    narrow_text(None, max_source_positions=12) | seq2seq_sizes(32, 4, 48),
)
from_transformers(
    "wav2vec2",
    "",
    waves,
    wide={"conv_dim": [512, 512]},
    narrow=sizes(32, 4, 48, conv_dim=[8, 8], num_conv_pos_embeddings=8),
    conv_stride=[5, 4],
    conv_kernel=[10, 3],
    mask_time_prob=0,
)
from_transformers(
    "dinov2",
    "ForImageClassification",
    partial(images, name="pixel_values", resizes=False),
    wide={"image_size": 518},
    narrow=sizes(32, 4, image_size=40, patch_size=8),
    num_labels=10,
)
from_transformers(
    "segformer",
    "ForSemanticSegmentation",
    partial(images, name="pixel_values", resizes=False),
    wide={"hidden_sizes": [64]},
    narrow={"hidden_sizes": [8], "decoder_hidden_size": 8},
    num_encoder_blocks=1,
    depths=[1],
    sr_ratios=[4],
    has_kinks=True,
)


def architecture(inputs, has_kinks=False):
    def register(build):
        ARCHITECTURES[build.__name__] = Architecture(build, inputs, has_kinks)
        return build

    return register


class Classifier(nn.Module):
    """The first layers of a network whose depth is fixed, with a head."""

    def __init__(self, channels, *layers):
        super().__init__()
        self.features, self.head = nn.Sequential(*layers), nn.Linear(channels, 1000)

    def forward(self, x):
        return self.head(self.features(x).flatten(2).mean(2))


@architecture(images)
def convnext_v2(full):
    model = timm.create_model("convnextv2_tiny", depths=[1] * 4, dims=[96 if full else 8] * 4)
    return Classifier(96 if full else 8, model.stem, model.stages[0])


@architecture(same_images)
def swin(full):
    narrow = {"img_size": 32, "window_size": 4, "embed_dim": 12}
    return timm.models.SwinTransformer(depths=[2], num_heads=[3], **({} if full else narrow))


@architecture(images)
def efficientnet(full):
    model = timm.create_model("tf_efficientnet_b0")
    return Classifier(16, model.conv_stem, model.bn1, model.blocks[0])


@architecture(images, has_kinks=True)
def regnet(full):
    model = timm.create_model("regnety_016" if full else "regnety_002")
    return Classifier(48 if full else 24, model.stem, model.s1.b1)


@architecture(same_images)
def mlp_mixer(full):
    narrow = {"img_size": 32, "patch_size": 8, "embed_dim": 32}
    return timm.models.MlpMixer(num_blocks=1, **({"embed_dim": 768} if full else narrow))


@architecture(same_images)
def eva02(full):
    narrow = {"img_size": 32, "patch_size": 8, "embed_dim": 48}
    return timm.create_model(
        "eva02_base_patch14_224", depth=1, num_heads=12 if full else 3, **({} if full else narrow)
    )


@architecture(images)
def poolformer(full):
    return timm.models.MetaFormer(
        depths=[1, 1],
        dims=[64, 128] if full else [8, 16],
        mlp_act=nn.GELU,
        norm_layers=timm.layers.GroupNorm1,
    )


@architecture(images, has_kinks=True)
def resnet(full):
    model = vision.ResNet(vision.resnet.Bottleneck, [1] * 4, width_per_group=64 if full else 4)
    return Classifier(256, model.conv1, model.bn1, model.relu, model.maxpool, model.layer1)


@architecture(images, has_kinks=True)
def mobilenet_v3(full):
    features = vision.mobilenet_v3_small(width_mult=1 if full else 0.5).features
    return Classifier(features[2].out_channels, *features[:3])


@architecture(images, has_kinks=True)
def densenet(full):
    growth = 32 if full else 4
    return vision.DenseNet(growth, (1, 1), 2 * growth)


@architecture(images, has_kinks=True)
def shufflenet(full):
    model = vision.shufflenet_v2_x1_0() if full else vision.shufflenet_v2_x0_5()
    return Classifier(116 if full else 48, model.conv1, model.stage2[:2])


@architecture(images, has_kinks=True)
def squeezenet(full):
    return Classifier(128, vision.squeezenet1_1().features[:4])


@architecture(same_images)
def vit(full):
    size = (224, 16, 1, 12, 768, 3072) if full else (32, 8, 1, 2, 32, 64)
    return vision.VisionTransformer(*size)


@architecture(clips, has_kinks=True)
def r2plus1d(full):
    model = vision.video.resnet
    block = model.BasicBlock(64, 64, model.Conv2Plus1D)
    return Classifier(64, model.R2Plus1dStem(), *([block.conv1] if full else []))
