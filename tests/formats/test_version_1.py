"""Files of version 1 keep opening. Those in v1/ come from the first release: never rewrite them."""

import json
import shutil
from pathlib import Path

import numpy as np

from bench.npu.networks import cosine, reference_generation, reference_outputs
from sluice.npu import OfflineCompiler, Simulator
from tests.share.conftest import installation, stage  # noqa: F401

V1 = Path(__file__).parent / "v1"


def layers_of(artifact):
    return {layer["id"]: layer for layer in artifact.ir["nodes"]}


def test_a_compiled_folder_gives_the_figures_and_values_that_it_did():
    npu, inputs = Simulator(V1 / "classifier"), {"x": np.load(V1 / "x.npy")}
    figures = npu.figures()
    keys = ("cycles_total", "roofline_cycles", "macs", "dram_bytes_read", "dram_bytes_write")
    assert [figures[key] for key in keys] == [225, 17, 3232, 462, 16]
    assert figures["hardware"] == "every key"

    y = npu.run(inputs, shuffle=1)["y"]
    np.testing.assert_allclose(y, [[2.1795986, -1.059693, -0.3440851, -0.43033367]], atol=1e-5)
    assert cosine(y, reference_outputs(V1 / "classifier.onnx", inputs)["y"]) > 0.99


def test_a_compiled_decoder_generates_as_it_did():
    npu, prompt, forced = Simulator(V1 / "decoder"), [3, 1, 4], [1, 5, 9]
    figures = npu.figures(prompt, 4)
    assert [figures[phase]["cycles_total"] for phase in ("prefill", "decode")] == [1516, 2008]
    assert figures["kv_cache"] == {"bytes_read": 160, "bytes_written": 48}

    tokens, logits = reference_generation(V1 / "decoder.onnx", prompt, 4, forced)
    made = npu.generate(prompt, 4, forced)
    assert made.tokens == tokens and cosine(made.logits, logits) > 0.999


def test_every_key_of_a_hardware_file_is_read(tmp_path):
    path = V1 / "classifier" / "hardware.json"  # No value in it is the default.
    OfflineCompiler.compile(V1 / "classifier.onnx", path).save(tmp_path)
    stored, kept = (json.loads(file.read_text()) for file in (path, tmp_path / "hardware.json"))
    for section in ("npu", "spm", "dma", "te", "ve", "widths"):
        assert stored[section].items() <= kept[section].items()


def test_a_qconfig_in_json_sets_its_widths():
    layers = layers_of(OfflineCompiler.compile(V1 / "classifier.onnx", "edge", V1 / "qconfig.json"))
    assert [layers[name]["qbits_weight"] for name in ("conv", "head")] == [4, 8]


def test_a_qconfig_in_yaml_sets_its_widths():
    artifact = OfflineCompiler.compile(V1 / "decoder.onnx", "edge", V1 / "qconfig.yaml", context=8)
    layers = layers_of(artifact)
    product = layers["MatMul25"]
    assert (product["qbits_weight"], product["qbits_activation"]) == (2, 16)
    assert product["attributes"]["group_size"] == 4
    assert layers["attention0"]["qbits_kv"] == [2]
    assert artifact.cmdq["metadata"]["default_kv_qbits"] == 4


def test_a_trace_still_corrects_the_cost_model():
    def expected_cycles(**options):
        return OfflineCompiler.compile(V1 / "classifier.onnx", **options).schedule[
            "expected_cycles"
        ]

    assert expected_cycles(profile=V1 / "trace.json") != expected_cycles()


def test_a_client_keeps_all_of_a_profile(stage, tmp_path):  # noqa: F811
    profile = shutil.copy(V1 / "profile.json", tmp_path)
    client = stage.start("low", profile=profile)
    client.do("launch 300 10; sync")
    client.finish()
    stored, kept = (
        json.loads(Path(file).read_text())["kernels"] for file in (V1 / "profile.json", profile)
    )
    assert len(kept) == len(stored) + 1
    for kernel in stored:
        assert any(kernel.items() <= other.items() for other in kept)
