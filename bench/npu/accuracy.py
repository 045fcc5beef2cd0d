"""Simulated outputs against onnxruntime's: exact with fp32, and how close once quantized."""

import tempfile
from pathlib import Path

import numpy as np

from bench.npu import models
from bench.npu.networks import cosine, reference_outputs, reference_session, relative_error
from sluice.npu import OfflineCompiler, Simulator

MOST_PERPLEXITY_RISE = {"w8a8": 0.03, "w4a8": 0.25}


def simulator(model: Path, qconfig, scratch: str, **options) -> Simulator:
    OfflineCompiler.compile(model, "edge", qconfig, **options).save(scratch)
    return Simulator(scratch)


def exactness(folder: Path, names: list[str]) -> bool:
    from bench.onnx.models import example_inputs, export

    met = True
    for name in names or ["resnet18", "resnet50", "mobilenet_v2", "bert", "vit"]:
        model = export(name, folder)
        inputs = example_inputs(model)
        with tempfile.TemporaryDirectory() as scratch:
            npu = simulator(model, "fp32", scratch, shapes={k: x.shape for k, x in inputs.items()})
            outputs, shuffled = npu.run(inputs), npu.run(inputs, shuffle=1)
        error = max(
            relative_error(outputs[k], y) for k, y in reference_outputs(model, inputs).items()
        )
        same = all(outputs[key].tobytes() == shuffled[key].tobytes() for key in outputs)
        print(
            f"{name:<13} fp32 error {error:.1e}; shuffled: {'same' if same else 'DIFFERS'}",
            flush=True,
        )
        met &= error <= 1e-4 and same
    return met


def cosines(name: str, model: Path, calibration: dict, tests: dict) -> bool:
    shapes = {key: (1, *x.shape[1:]) for key, x in tests.items()}
    count = len(next(iter(tests.values())))
    cases = [{key: x[i : i + 1] for key, x in tests.items()} for i in range(count)]
    expected = [next(iter(reference_outputs(model, case).items())) for case in cases]
    least = {}
    for qconfig in ("w8a8", "w4a8"):
        with tempfile.TemporaryDirectory() as scratch:
            npu = simulator(model, qconfig, scratch, shapes=shapes, calibration=calibration)
            found = [
                cosine(npu.run(x)[key], y) for x, (key, y) in zip(cases, expected, strict=True)
            ]
        least[qconfig] = min(found)
        print(
            f"{name:<13} {qconfig} cosine: mean {np.mean(found):.4f}, least {min(found):.4f}",
            flush=True,
        )
    return least["w8a8"] >= 0.99


def resnet18(folder: Path) -> bool:
    calibration, tests = ({"input": models.photo_crops(n, seed=n)} for n in (16, 8))
    return cosines("resnet18", models.pretrained_resnet18(folder), calibration, tests)


def dinov2(folder: Path) -> bool:
    calibration, tests = ({"input": models.photo_crops(n, seed=n)} for n in (16, 8))
    return cosines("dinov2", models.pretrained_dinov2(folder), calibration, tests)


def minilm(folder: Path) -> bool:
    def texts(count: int, skip: int) -> dict[str, np.ndarray]:
        ids = models.passages("sentence-transformers/all-MiniLM-L6-v2", count, 48, skip)
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}

    return cosines("minilm", models.pretrained_minilm(folder), texts(16, 0), texts(8, 1))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def perplexities(repository: str, folder: Path, most: dict[str, float]) -> bool:
    """Calibrates on technical text, and predicts 40 tokens of each everyday paragraph after 8."""
    name, model = repository.split("/")[1], models.pretrained_decoder(repository, folder)
    samples, texts = models.passages(repository, 16, 48), models.everyday_prose(repository, 48)
    ports = reference_session(model).get_inputs()
    inputs = {
        port.name: np.zeros((len(texts), port.shape[1], 0, port.shape[3]), np.float32)
        for port in ports
        if port.name.startswith("past")
    }
    inputs |= {"input_ids": texts, "attention_mask": texts * 0 + 1}
    inputs["position_ids"] = texts * 0 + np.arange(48)
    true = log_softmax(reference_outputs(model, inputs)["logits"][:, 7:-1])

    def perplexity(logs: np.ndarray) -> float:
        return np.exp(-np.take_along_axis(logs, texts[:, 8:, None], -1).mean())

    print(f"{name:<13} onnxruntime perplexity {perplexity(true):.2f}", flush=True)
    met, sizes = True, {"context": 48, "prefill": 8, "dims": {"batch": len(texts)}}
    for qconfig, limit in most.items():
        with tempfile.TemporaryDirectory() as scratch:
            npu = simulator(model, qconfig, scratch, calibration={"input_ids": samples}, **sizes)
            made = npu.generate_batch(texts[:, :8], 40, texts[:, 8:])
        logs = log_softmax(np.stack([each.logits for each in made]))
        rise = perplexity(logs) / perplexity(true) - 1
        divergence = (np.exp(true) * (true - logs)).sum(-1).mean()
        agreement = (logs.argmax(-1) == true.argmax(-1)).mean()
        print(
            f"{name:<13} {qconfig} perplexity {perplexity(logs):.2f} ({rise:+.1%}),"
            f" KL {divergence:.3f} nats, same top token {agreement:.0%}",
            flush=True,
        )
        met &= rise <= limit
    return met


def distilgpt2(folder: Path) -> bool:
    return perplexities("distilbert/distilgpt2", folder, MOST_PERPLEXITY_RISE)


def smollm2(folder: Path) -> bool:
    return perplexities("HuggingFaceTB/SmolLM2-135M", folder, MOST_PERPLEXITY_RISE)


def quality(folder: Path, names: list[str]) -> bool:
    cases = {case.__name__: case for case in (resnet18, dinov2, minilm, distilgpt2, smollm2)}
    met = [cases[name](folder) for name in names or cases]
    return all(met)
