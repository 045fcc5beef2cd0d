"""Compiling for arrays that pay for loading, filling and draining, and for memories with limits."""

import pytest

import sluice
from bench.npu import systolic
from bench.npu.networks import Network, encoder, reference_outputs, relative_error
from sluice.npu import OfflineCompiler, Simulator


def uncut_cycles(dataflow, product):
    """SCALE-Sim's closed form. `python -m bench.npu systolic` asks SCALE-Sim itself."""
    m, n, k = product
    held, streamed, load = (k, m, 64) if dataflow == "ws" else (m, k, 0)
    return -(-held // 64) * -(-n // 64) * (load + streamed + 126)


@pytest.mark.parametrize("dataflow", ["ws", "os"])
@pytest.mark.parametrize("network", [systolic.resnet18, systolic.bert_block])
def test_tiling_costs_no_layer_over_five_percent(network, dataflow):
    ratios = systolic.ratios(network, dataflow, uncut_cycles)
    assert {name: ratio for name, ratio in ratios.items() if not 1 <= ratio <= 1.05} == {}


@pytest.mark.parametrize("qconfig", ["fp32", "w8a8", "w4a8"])
@pytest.mark.parametrize("preset", ["systolic-ws", "systolic-os"])
def test_the_array_changes_no_value(compiled, preset, qconfig):
    net = Network()
    x = net.Conv(net.input("x", [3, 5, 13, 11]), net.weights(12, 5, 3, 3), pads=[1, 3, 0, 1])
    x = net.Conv(net.Relu(x), net.weights(8, 6, 2, 2), net.weights(8), group=2, strides=[2, 1])
    model, inputs = net.model(y=x), {"x": net.weights(3, 5, 13, 11)}
    small = {"base": preset, "array_k": 8, "array_n": 8, "bank_size_bytes": 2048}
    y = compiled(model, small, qconfig, calibration=inputs).run(inputs, shuffle=1)["y"]
    on_edge = compiled(model, "edge", qconfig, calibration=inputs).run(inputs)["y"]
    assert relative_error(y, on_edge) < 1e-5
    assert relative_error(y, reference_outputs(model, inputs)["y"]) < 0.3


def test_a_smaller_array_is_slower(compiled):
    net = Network()
    model = net.model(y=net.MatMul(net.input("x", [256, 256]), net.weights(256, 256)))
    figures = compiled(model, {"num_te": 1, "array_k": 16, "array_n": 16}).figures()
    assert 200 < figures["macs"] / figures["cycles_total"] <= 256


def test_a_clock_may_be_a_fraction(compiled):
    figures = compiled(encoder(8, 32, 2), {"clock_mhz": 933.33}).figures()
    assert figures["milliseconds"] == pytest.approx(figures["cycles_total"] / 933_330)


def test_a_program_must_fit_in_dram(tmp_path):
    model, message = encoder(8, 32, 2), r"needs \d+ bytes of DRAM.* is 4096"
    with pytest.raises(sluice.InputError, match=message):
        OfflineCompiler.compile(model, {"dram_capacity_bytes": 4096})
    OfflineCompiler.compile(model, {"dram_capacity_bytes": 1e6}).save(tmp_path)
    (tmp_path / "small.yaml").write_text("dram_capacity_bytes: 4096")
    with pytest.raises(sluice.InputError, match=message):
        Simulator(tmp_path, tmp_path / "small.yaml")


def test_narrow_banks_slow_a_run(compiled):
    model = encoder(64, 128, 2)
    free, narrow = (compiled(model, {"bank_bytes_per_cycle": rate}).figures() for rate in (0, 16))
    assert free["bank_conflict_cycles"] == 0 < narrow["bank_conflict_cycles"]
    assert narrow["cycles_total"] > 1.5 * free["cycles_total"]
