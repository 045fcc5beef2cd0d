import json

import numpy as np
import onnx
import pytest

import sluice
from bench.npu.networks import cosine, llama, reference_generation, relative_error
from sluice.npu import OfflineCompiler

VOCABULARY = 50
PROMPT = [3, 41, 7, 7, 19, 0, 25, 12, 33, 8, 2]
TINY_SPM = {"spm": {"num_banks": 4, "bank_size_bytes": 16384}}


def calibration():
    return {"input_ids": np.random.default_rng(0).integers(VOCABULARY, size=(8, 30))}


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


@pytest.mark.filterwarnings("ignore")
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
    layers = json.loads((tmp_path / "cmdq.json").read_text())["metadata"]["roofline_layers"]
    weights = sum(layer["weight_bytes"] for layer in layers)
    assert (tmp_path / "constants.bin").stat().st_size < 1.5 * weights


def test_kv_widths_apply_by_layer_and_head(tmp_path):
    qconfig = {"defaults": {"kv": 8}, "layers": {"attention1": {"kv": 4, "heads": {1: {"kv": 2}}}}}
    artifact = OfflineCompiler.compile(
        llama(), "edge", qconfig, context=31, calibration=calibration()
    )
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


@pytest.mark.parametrize("window", [1, 8, 300])
def test_a_window_slides_over_chunks(compiled, window):
    model, prompt = llama(window=window), np.random.default_rng(1).integers(VOCABULARY, size=400)
    made = compiled(model, TINY_SPM, "fp32", context=420, prefill=48).generate(prompt, 3)
    assert relative_error(made.logits, reference_generation(model, prompt, 3)[1]) < 1e-4


@pytest.mark.parametrize("takes_positions", [True, False])
def test_each_sequence_of_a_batch_has_its_own_cache(compiled, takes_positions):
    model, prompts = llama(takes_positions), [PROMPT, PROMPT[::-1], sorted(PROMPT)]
    options = {"qconfig": "fp32", "context": 32, "prefill": 4}
    npu = compiled(model, dims={"batch": 3}, **options)
    for prompt, made in zip(prompts, npu.generate_batch(prompts, 6, shuffle=1), strict=True):
        assert relative_error(made.logits, reference_generation(model, prompt, 6)[1]) < 1e-4
    three, one = (each.figures(PROMPT, 6) for each in (npu, compiled(model, **options)))
    assert three["kv_cache"]["bytes_read"] == 3 * one["kv_cache"]["bytes_read"]
    assert three["tokens_per_second"] > 1.5 * one["tokens_per_second"]
    with pytest.raises(sluice.InputError, match="one length"):
        npu.generate_batch([PROMPT, PROMPT[1:]])


def test_a_quantized_batch_runs_from_the_command_line(cli, tmp_path):
    options = {"dims": {"batch": 2}, "context": 16, "calibration": {"input_ids": [PROMPT] * 3}}
    OfflineCompiler.compile(llama(), **options).save(tmp_path)
    flags = ["--prompt", "3,41,7; 7,19,0", "--max-new-tokens", "1", "--output", tmp_path, "--json"]
    tokens = json.loads(cli("simulate", tmp_path, *flags, check=True).stdout)["generated_tokens"]
    assert np.load(tmp_path / "tokens.npy").tolist() == tokens
    for prompt, logits in zip(
        (PROMPT[:3], PROMPT[3:6]), np.load(tmp_path / "logits.npy"), strict=True
    ):
        assert cosine(logits, reference_generation(llama(), prompt, 1)[1]) > 0.99


def test_another_input_is_given_at_run_time_or_filled_with_a_number(compiled):
    model = llama()
    gain = onnx.helper.make_tensor_value_info("gain", onnx.TensorProto.FLOAT, ["batch", 1, 50])
    model.graph.input.append(gain)
    end = next(node for node in model.graph.node if node.output[0] == "logits")
    end.op_type = "Mul"
    end.input.append("gain")
    others = {"gain": np.full((1, 1, 50), 0.5, np.float32)}
    logits = reference_generation(model, PROMPT, 2, others=others)[1]
    filled = compiled(model, qconfig="fp32", context=16, constants={"gain": 0.5})
    assert relative_error(filled.generate(PROMPT, 2).logits, logits) < 1e-4
    npu = compiled(model, context=16, calibration={"input_ids": [PROMPT]} | others)
    assert cosine(npu.generate(PROMPT, 1, inputs=others).logits, logits[:1]) > 0.99
    with pytest.raises(sluice.InputError, match="'gain' is missing"):
        npu.generate(PROMPT, 2)


def test_sizes_may_come_from_dims(compiled):
    npu = compiled(llama(), qconfig="fp32", dims={"batch": 1, "sequence": 4, "past": 12})
    assert len(npu.generate(PROMPT, 5).tokens) == 5
    with pytest.raises(sluice.InputError, match="16"):
        npu.generate(PROMPT, 20)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({}, {"dims": {"batch": 0}}, "batch must be from 1"),
        ({}, {"context": 8, "prefill": 9}, "--prefill"),
        ({}, {"context": 0}, "--context"),
    ],
)
def test_refuses_what_the_cache_cannot_compute(model, options, message):
    with pytest.raises(sluice.InputError, match=message):
        OfflineCompiler.compile(llama(**model), **options)
