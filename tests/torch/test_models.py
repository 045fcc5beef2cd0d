"""Real architectures, at full size on a GPU and shrunk on the CPU, judged against float64."""

import copy

import pytest
import torch
import torchvision.models as vision
import transformers

from tests.torch.eager import assert_as_accurate, compiled, recorded_fallbacks


def images(size):
    return torch.randn(2, 3, size, size)


def resnet(full):
    if full:
        return vision.resnet50(), images(224)
    block = vision.resnet.Bottleneck
    return vision.ResNet(block, [1, 1, 1, 1], num_classes=10, width_per_group=4), images(64)


def mobilenet(full):
    if full:
        return vision.mobilenet_v2(), images(224)
    stages = [[1, 8, 1, 1], [6, 16, 2, 2]]
    return vision.MobileNetV2(10, 0.25, stages), images(32)


def vit(full):
    model = vision.vit_b_16() if full else vision.VisionTransformer(32, 8, 2, 2, 32, 64)
    torch.nn.init.normal_(model.heads.head.weight, std=0.02)  # It starts as zeros.
    return model, images(model.image_size)


def tokens(full):
    return torch.randint(100, (2, 128 if full else 12))


SMALL = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def bert(full):
    config = transformers.BertConfig(**({} if full else {**SMALL, "intermediate_size": 64}))
    return transformers.BertModel(config), tokens(full)


def gpt2(full):
    config = transformers.GPT2Config(
        **({} if full else SMALL),
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config), tokens(full)


def llama(full):
    sizes = {**SMALL, "hidden_size": 1024, "num_attention_heads": 16} if full else SMALL
    config = transformers.LlamaConfig(
        **sizes, intermediate_size=2 * sizes["hidden_size"], num_key_value_heads=2
    )
    return transformers.LlamaForCausalLM(config), tokens(full)


def prediction(model, x):
    if x.is_floating_point():
        return model(x.to(next(model.parameters()).dtype))
    padded = torch.ones_like(x)
    padded[0, -3:] = 0
    return model(x, attention_mask=padded)[0]


def prepared(build, device):
    model, x = build(full=device == "cuda")
    return model.to(device), x.to(device)


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("build", [resnet, mobilenet, vit, bert, gpt2, llama])
@torch.no_grad()
def test_inference(device, build, dtype):
    if (device, dtype) == ("cpu", torch.float16):
        pytest.skip("halves are for the GPU")
    model, x = prepared(build, device)
    torch.optim.swa_utils.update_bn([x], model)  # Or activations would vanish or blow up.
    model.eval().to(dtype)
    fast = compiled(model, fullgraph=True)
    with recorded_fallbacks() as fallbacks:
        results = [prediction(fast, x) for _ in range(3)]  # A GPU replays the later calls.
    assert fallbacks == []
    eager, exact = prediction(model, x), prediction(copy.deepcopy(model).double(), x)
    for result in results:
        assert_as_accurate(result, eager, exact)


def training_step(model, run, x):
    prediction(run, x).log_softmax(-1)[..., 0].mean().backward()
    return [p.grad for p in model.parameters()], [
        b for b in model.buffers() if b.is_floating_point()
    ]


@pytest.mark.parametrize("build", [resnet, gpt2])
def test_gradients(device, build):
    model, x = prepared(build, device)
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    with recorded_fallbacks() as fallbacks:
        actual = training_step(model, compiled(model, fullgraph=True), x)
    assert fallbacks == []
    expected, truth = training_step(eager, eager, x), training_step(exact, exact, x)
    assert_as_accurate(actual, expected, truth)


@pytest.mark.gpu
@pytest.mark.parametrize("build", [resnet, gpt2])
def test_gradients_under_autocast(build):
    model, x = prepared(build, "cuda")
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    with torch.autocast("cuda", torch.bfloat16):
        actual, expected = training_step(model, compiled(model), x), training_step(eager, eager, x)
    assert_as_accurate(actual, expected, training_step(exact, exact, x))


def test_generate(device):
    model, prompt = llama(full=False)
    model, prompt = model.to(device).eval(), prompt.to(device)
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(prompt, **settings)
    model.forward = compiled(model.forward)
    assert torch.equal(model.generate(prompt, **settings), expected)
