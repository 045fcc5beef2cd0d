"""Simulated outputs against onnxruntime's: exact with fp32, and how close once quantized."""

import tempfile
from pathlib import Path

import numpy as np

from bench.npu import models
from bench.npu.networks import cosine, reference_generation, reference_outputs, relative_error
from sluice.npu import OfflineCompiler, Simulator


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


def minilm(folder: Path) -> bool:
    def texts(count: int, skip: int) -> dict[str, np.ndarray]:
        ids = models.passages("sentence-transformers/all-MiniLM-L6-v2", count, 48, skip)
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}

    return cosines("minilm", models.pretrained_minilm(folder), texts(16, 0), texts(8, 1))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def distilgpt2(folder: Path) -> bool:
    """Quality is taken over 4 passages: 16 tokens of prompt, then 32 true tokens fed one by one."""
    repository = "distilbert/distilgpt2"
    model = models.pretrained_decoder(repository, folder)
    samples, texts = models.passages(repository, 16, 48), models.passages(repository, 4, 48, skip=1)
    sizes = {"context": 64, "prefill": 16}
    with tempfile.TemporaryDirectory() as scratch:
        made = simulator(model, "fp32", scratch, **sizes).generate(texts[0, :16], 20).tokens
    same = made == reference_generation(model, texts[0, :16], 20)[0]
    print(f"distilgpt2    fp32 gives onnxruntime's 20 greedy tokens: {same}", flush=True)

    def perplexity(logs: np.ndarray) -> float:
        return np.exp(-np.take_along_axis(logs, texts[:, 16:, None], -1).mean())

    true = log_softmax(
        np.stack([reference_generation(model, t[:16], 32, t[16:])[1] for t in texts])
    )
    print(f"distilgpt2    onnxruntime perplexity {perplexity(true):.1f}", flush=True)
    for label, qconfig in {"W8A8 KV8": "w8a8", "W4A8 KV4": "w4a8"}.items():
        with tempfile.TemporaryDirectory() as scratch:
            npu = simulator(model, qconfig, scratch, calibration={"input_ids": samples}, **sizes)
            logs = log_softmax(np.stack([npu.generate(t[:16], 32, t[16:]).logits for t in texts]))
        divergence = (np.exp(true) * (true - logs)).sum(-1).mean()
        agreement = (logs.argmax(-1) == true.argmax(-1)).mean()
        print(
            f"distilgpt2    {label} perplexity {perplexity(logs):.1f}, KL {divergence:.3f} nats, "
            f"same top token {agreement:.0%}",
            flush=True,
        )
    return same


def quality(folder: Path, names: list[str]) -> bool:
    cases = {case.__name__: case for case in (resnet18, minilm, distilgpt2)}
    met = [cases[name](folder) for name in names or cases]
    return all(met)
