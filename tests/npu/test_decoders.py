import json

import numpy as np
import pytest
from onnx import TensorProto

import sluice
from bench.npu.networks import Network, cosine, reference_generation, relative_error
from sluice.npu import OfflineCompiler

VOCABULARY, HEADS, KV_HEADS, SIZE = 50, 4, 2, 16
WIDTH = HEADS * SIZE
PROMPT = [3, 41, 7, 7, 19, 0, 25, 12, 33, 8, 2]
TINY_SPM = {"spm": {"num_banks": 4, "bank_size_bytes": 16384}}


def llama(takes_positions=True, window=None):
    """Two blocks with RMS norm, rotary embedding, grouped-query attention and SwiGLU."""
    net = Network()
    ids = net.input("input_ids", ["batch", "sequence"], np.int64)
    given = takes_positions and net.input("position_ids", ["batch", "sequence"], np.int64)
    pasts = [
        net.input(f"past_key_values.{layer}.{part}", ["batch", KV_HEADS, "past", SIZE])
        for layer in range(2)
        for part in ("key", "value")
    ]
    past = net.Gather(net.Shape(pasts[0]), 2)
    total = net.Add(past, net.Gather(net.Shape(ids), 1))
    places = net.Range(past, total, 1)
    distance = net.Sub(net.Unsqueeze(places, [1]), net.Range(0, total, 1))
    seen = net.And(net.GreaterOrEqual(distance, 0), net.Less(distance, window or 10**6))
    mask = net.Where(seen, 0.0, -np.inf)

    positions = net.Cast(given or net.Unsqueeze(places, [0]), to=TensorProto.FLOAT)
    rates = np.tile(1e4 ** -np.linspace(0, 1, SIZE // 2), 2).astype(np.float32)
    angles = net.Mul(net.Unsqueeze(positions, [1, 3]), rates)
    cos, sin = net.Cos(angles), net.Sin(angles)

    def project(x, k, n):
        return net.MatMul(x, net.weights(k, n, fan_in=k))

    def norm(x):
        rms = net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, 2.0), [-1]), 1e-6))
        return net.Mul(net.Div(x, rms), 1 + net.weights(WIDTH, fan_in=64))

    def rotate(x):
        low, high = (net.Slice(x, [start], [start + SIZE // 2], [3]) for start in (0, SIZE // 2))
        return net.Add(net.Mul(x, cos), net.Mul(net.Concat(net.Neg(high), low, axis=3), sin))

    def repeat(x):
        spread = net.Expand(net.Unsqueeze(x, [2]), [1, 1, HEADS // KV_HEADS, 1, 1])
        return net.Reshape(spread, [0, HEADS, -1, SIZE])

    x, present = net.Gather(net.weights(VOCABULARY, WIDTH), ids), []
    for layer in range(2):
        h = norm(x)
        q, k, v = (net.heads(project(h, WIDTH, n * SIZE), n, SIZE) for n in (HEADS, KV_HEADS, KV_HEADS))
        k = net.Concat(pasts[2 * layer], rotate(k), axis=2)
        v = net.Concat(pasts[2 * layer + 1], v, axis=2)
        present += [k, v]
        mixed = net.attend(rotate(q), repeat(k), repeat(v), SIZE, mask, name=f"attention{layer}")
        x = net.Add(x, project(mixed, WIDTH, WIDTH))
        h = norm(x)
        gate = project(h, WIDTH, 96)
        hidden = net.Mul(net.Mul(gate, net.Sigmoid(gate)), project(h, WIDTH, 96))
        x = net.Add(x, project(hidden, 96, WIDTH))
    caches = {f"present.{index}": value for index, value in enumerate(present)}
    return net.model(logits=project(norm(x), WIDTH, VOCABULARY), **caches)


def calibration():
    return {"input_ids": np.random.default_rng(0).integers(VOCABULARY, size=(8, 32))}


def entries(folder, name):
    return json.loads((folder / name).read_text())["cmdq"]


@pytest.mark.parametrize(
    ("takes_positions", "hardware", "prefill", "level"),
    [
        (True, "edge", 16, 1),
        (True, "reference", 4, 0),
        (True, TINY_SPM, 1, 1),
        (True, TINY_SPM, 32, 2),
        (False, "edge", 4, 1),
    ],
)
def test_generates_onnxruntimes_tokens(compiled, takes_positions, hardware, prefill, level):
    model = llama(takes_positions)
    tokens, logits = reference_generation(model, PROMPT, 20)
    effort = {"optimization": level, "search_seconds": 0.2}
    npu = compiled(model, hardware, "fp32", context=32, prefill=prefill, **effort)
    made = npu.generate(PROMPT, 20)
    assert made.tokens == tokens
    assert relative_error(made.logits, logits) < 1e-4
    assert npu.generate(PROMPT, 20, shuffle=1).logits.tobytes() == made.logits.tobytes()


@pytest.mark.parametrize("name", ["gpt2_past", "llama_past"])
def test_takes_what_transformers_exports(compiled, tmp_path, name):
    from bench.onnx.models import export

    model = export(name, tmp_path, "torchscript", small=True)
    tokens, logits = reference_generation(model, PROMPT, 20)
    made = compiled(model, "edge", "fp32", context=40, prefill=8).generate(PROMPT, 20)
    assert made.tokens == tokens
    assert relative_error(made.logits, logits) < 1e-4


def test_a_context_too_long_for_spm_goes_in_chunks(tmp_path):
    model, prompt = llama(), list(np.random.default_rng(1).integers(VOCABULARY, size=700))
    OfflineCompiler.compile(model, TINY_SPM, "fp32", context=1201, prefill=48).save(tmp_path)
    loads = [e for e in entries(tmp_path, "decode.json") if e["opcode"] == "KV_LOAD_TILE"]
    assert max(load["kv_range_desc"]["t_len"] for load in loads) < 700
    made = sluice.npu.Simulator(tmp_path).generate(prompt, 3)
    assert relative_error(made.logits, reference_generation(model, prompt, 3)[1]) < 1e-4


@pytest.mark.parametrize(("qconfig", "floor"), [("w8a8", 0.995), ("w4a8", 0.9)])
def test_quantized_logits_stay_close(compiled, qconfig, floor):
    tokens, logits = reference_generation(llama(), PROMPT, 10)
    npu = compiled(llama(), "edge", qconfig, context=32, prefill=8, calibration=calibration())
    assert cosine(npu.generate(PROMPT, 10, forced=tokens).logits, logits) > floor


def test_both_queues_share_one_copy_of_the_weights(tmp_path):
    OfflineCompiler.compile(llama(), context=32, calibration=calibration()).save(tmp_path)
    layers = json.loads((tmp_path / "cmdq.json").read_text())["metadata"]["layers"]
    weights = sum(layer["weight_bytes"] for layer in layers)
    assert (tmp_path / "constants.bin").stat().st_size < 1.25 * weights


def test_kv_widths_apply_by_layer_and_head(tmp_path):
    qconfig = {"defaults": {"kv": 8}, "layers": {"attention1": {"kv": 4, "heads": {1: {"kv": 2}}}}}
    artifact = OfflineCompiler.compile(llama(), "edge", qconfig, context=31, calibration=calibration())
    artifact.save(tmp_path)
    for queue in ("cmdq.json", "decode.json"):
        cache = [entry for entry in entries(tmp_path, queue) if entry["opcode"].startswith("KV_")]
        assert {(e["layer_id"], e["head_id"], e["qbits_kv"]) for e in cache} == {
            ("attention0", 0, 8),
            ("attention0", 1, 8),
            ("attention1", 0, 4),
            ("attention1", 1, 2),
        }
    tokens, logits = reference_generation(llama(), PROMPT, 10)
    made = sluice.npu.Simulator(tmp_path).generate(PROMPT, 10, forced=tokens)
    assert cosine(made.logits, logits) > 0.95


def test_a_step_stores_before_it_loads_and_attends(tmp_path):
    OfflineCompiler.compile(llama(), context=32).save(tmp_path)
    queue = entries(tmp_path, "decode.json")
    head = [e for e in queue if e["layer_id"] == "attention0" and e.get("head_id") == 0]
    steps = ["KV_STORE_TILE", "KV_LOAD_TILE", "TE_QKT_TILE", "VE_SOFTMAX_TILE", "TE_AV_TILE"]
    assert list(dict.fromkeys(e["opcode"] for e in head if e["opcode"] in steps)) == steps
    for kind in "kv":
        store, load = (e for e in head if e.get("kv_kind") == kind)
        assert store["id"] in load["deps_before"]


def test_sizes_may_come_from_dims(compiled):
    npu = compiled(llama(), qconfig="fp32", dims={"batch": 1, "sequence": 4, "past": 12})
    assert len(npu.generate(PROMPT, 5).tokens) == 5
    with pytest.raises(sluice.InputError, match="16"):
        npu.generate(PROMPT, 20)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"window": 8}, {"context": 32}, "not plainly causal"),
        ({}, {"dims": {"batch": 2}}, "batch must be 1"),
        ({}, {"context": 8, "prefill": 9}, "--prefill"),
        ({}, {"context": 0}, "--context"),
    ],
)
def test_refuses_what_the_cache_cannot_compute(model, options, message):
    with pytest.raises(sluice.InputError, match=message):
        OfflineCompiler.compile(llama(**model), **options)
