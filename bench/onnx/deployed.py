"""Files as people deploy them: published, quantized, or exported with their post-processing."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

Inputs = dict[str, np.ndarray]
Case = tuple[Path, Inputs]


def download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def minilm(file: str, _folder: Path) -> Case:
    ids = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), inputs


def piper_sentence(phonemes: int) -> Inputs:
    """Random phonemes, with both kinds of noise off."""
    ids = np.random.default_rng(phonemes).integers(14, 60, (1, phonemes))
    return {"input": ids, "input_lengths": np.array([phonemes]), "scales": np.float32([0, 1, 0])}


def piper(_folder: Path) -> Case:
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return download("rhasspy/piper-voices", voice), piper_sentence(100)


def kokoro_sentence(phonemes: int) -> Inputs:
    """Random phonemes in a random voice."""
    random = np.random.default_rng(phonemes)
    ids = np.pad(random.integers(43, 69, (1, phonemes)), [(0, 0), (1, 1)])
    style = np.float32(random.normal(0, 0.1, (1, 256)))
    return {"input_ids": ids, "style": style, "speed": np.float32([1])}


def kokoro(_folder: Path) -> Case:
    return download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), kokoro_sentence(20)


def quantized(name: str, folder: Path, quantize: Callable[[Path, Path, Inputs], None]) -> Case:
    from bench.onnx import models

    source = models.export(name, folder, "torchscript")
    inputs, path = models.example_inputs(source), source.with_name("quantized.onnx")
    if not path.exists():
        quantize(source, path.with_name("draft.onnx"), inputs)
        path.with_name("draft.onnx").rename(path)
    return path, inputs


def to_qdq(source: Path, path: Path, inputs: Inputs) -> None:
    from onnxruntime import quantization

    class Samples(list, quantization.CalibrationDataReader):
        def get_next(self) -> Inputs | None:
            return self.pop() if self else None

    unsigned = quantization.QuantType.QUInt8  # What onnxruntime is quickest with on x86.
    quantization.quantize_static(
        source, path, Samples([inputs]), per_channel=True, activation_type=unsigned
    )


def to_four_bits(source: Path, path: Path, _inputs: Inputs) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(source), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def detector(folder: Path) -> Case:
    """SSDlite with random weights, and its thresholds, top-k and suppression."""
    import torch
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    from bench.onnx import models

    @torch.no_grad()
    def make() -> models.Model:
        torch.manual_seed(0)
        network = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=4)
        for norm in network.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum = 1.0
        network.train().head(list(network.backbone(torch.rand(8, 3, 320, 320) * 2 - 1).values()))
        network.eval().detections_per_img = 20
        module = models.Flat(network, lambda model, image: tuple(model([image])[0].values()))
        image = {"image": torch.rand(3, 320, 320)}
        return models.Model(module.eval(), image, ["boxes", "scores", "labels"])

    path = models.export_once(folder / "ssdlite-torchscript", make, "torchscript")
    return path, models.example_inputs(path)


CASES: dict[str, Callable[[Path], Case]] = {
    "all-MiniLM-L6-v2": functools.partial(minilm, "model"),
    "all-MiniLM-L6-v2-int8": functools.partial(minilm, "model_quantized"),
    "resnet50-qdq": lambda folder: quantized("resnet50", folder, to_qdq),
    "llama_past-4bit": lambda folder: quantized("llama_past", folder, to_four_bits),
    "ssdlite": detector,
    "piper": piper,
    "kokoro": kokoro,
}
