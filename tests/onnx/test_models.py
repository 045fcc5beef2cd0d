"""Small versions of real architectures, as PyTorch's exporters write them."""

import numpy as np
import pytest

from bench.onnx import models
from sluice.onnx import Backend
from tests.onnx.support import assert_close, truth

pytestmark = pytest.mark.filterwarnings("ignore")

# The newer exporter takes seconds a model. `python -m bench.onnx` runs every pair.
EXPORTS = [(name, "torchscript") for name in models.MODELS]
EXPORTS += [("mobilenet_v2", "dynamo"), ("gpt2_past", "dynamo")]

WHOLE_OPS = {
    "vit": ["layer_norm", "gelu", "attention"],
    "bert": ["layer_norm", "gelu", "attention"],
    "gpt2": ["layer_norm", "gelu_tanh", "attention"],
    "llama": ["rms_norm", "silu", "attention"],
}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return lambda name, exporter: models.export(name, folder, exporter, small=True)


@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
def test_a_model_matches_onnxruntime(export, name, exporter, device):
    path = export(name, exporter)
    inputs = models.example_inputs(path)
    prepared = Backend.prepare(path, device)
    assert_close(prepared.run(inputs), truth(path, inputs), 1e-4)

    graph = prepared.describe(inputs)
    for op in WHOLE_OPS.get(name.removesuffix("_past"), ["conv"]):
        assert f"= {op}(" in graph
    for part in ("softmax", "erf", "sqrt", "batch_norm"):
        assert f"= {part}(" not in graph


@pytest.mark.parametrize(
    ("name", "exporter"), [("gpt2_past", "dynamo"), ("llama_past", "torchscript")]
)
def test_decoding_compiles_a_few_times_however_long(export, name, exporter, device):
    path = export(name, exporter)
    prepared = Backend.prepare(path, device)
    examples = models.example_inputs(path)
    cache = {key: x[:1, :, :0] for key, x in examples.items() if key.startswith("past")}
    tokens, length = np.int64([[3, 1, 4]]), 0
    for _ in range(12):
        positions = length + np.arange(tokens.size)[None]
        length += tokens.size
        mask = np.ones((1, length), np.int64)
        inputs = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions, **cache}
        logits, *present = prepared.run(inputs)
        assert_close([logits, *present], truth(path, inputs), 1e-4)
        tokens, cache = logits[:, -1:].argmax(-1), dict(zip(cache, present, strict=True))
    assert prepared.compilations == 2
