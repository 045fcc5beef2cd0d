"""Tensors that outgrow SPM pass through it once, whatever reads them."""

import numpy as np
import pytest

from bench.npu import traffic
from bench.npu.networks import Network, reference_outputs, relative_error

SMALL_SPM = {"bank_size_bytes": 16384}  # To these images what edge's is to those of the benchmark.


def inputs_of(model):
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    return {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}


def assert_exact(compiled, model, hardware=SMALL_SPM, inputs=None):
    inputs = inputs or inputs_of(model)
    y = compiled(model, hardware, "fp32").run(inputs, shuffle=1)["y"]
    assert relative_error(y, reference_outputs(model, inputs)["y"]) < 1e-5


@pytest.mark.parametrize("case", traffic.CASES)
def test_values_are_onnxruntimes(compiled, case):
    assert_exact(compiled, traffic.model_of(case, 32))


@pytest.mark.parametrize("case", traffic.CASES)
def test_traffic_is_within_twice_the_least(case):
    model = traffic.model_of(case, 128)
    hardware = {"bank_size_bytes": 65536}
    cycles, ratio = traffic.measure(model, hardware)
    assert ratio <= 2
    assert cycles <= traffic.measure(model, hardware, level=0)[0]


@pytest.mark.parametrize("seed", range(24))
def test_any_transposed_convolution_is_exact(compiled, seed):
    net = Network(seed)
    rank, groups = 1 + seed % 3, 1 + seed % 2

    def draw(low, high):
        return net.random.integers(low, high + 1, rank).tolist()

    kernel, strides = draw(1, 4), draw(1, 3)
    y = net.ConvTranspose(
        net.input("x", [2, 4, *draw(5, 6)]),
        net.weights(4, 3, *kernel),
        net.weights(3 * groups),
        group=groups,
        strides=strides,
        dilations=draw(1, 2),
        pads=draw(0, 2) + draw(0, 2),
        output_padding=[int(net.random.integers(stride)) for stride in strides],
    )
    assert_exact(compiled, net.model(y=y))


def test_the_roofline_has_useful_macs_and_each_weight_once(compiled):
    figures = compiled(traffic.model_of("transposed 2x2", 32)).figures()
    assert figures["macs"] == 32 * 16 * 4 * 16 * 16
    lstm = compiled(traffic.model_of("LSTM", 256)).figures()
    assert lstm["roofline_cycles"] < (4 * 256 * 384) / 64 + lstm["macs"] / 8192


LONG_ROWS = {
    "softmax": lambda net, x: net.Softmax(net.Reshape(x, [2, -1])),
    "layer norm": lambda net, x: net.Relu(net.layer_norm(net.Reshape(x, [3, -1]), 20_000)),
    "instance norm": lambda net, x: net.InstanceNormalization(x, net.weights(6), net.weights(6)),
    "after a convolution": lambda net, x: net.InstanceNormalization(
        net.Conv(x, net.weights(4, 6, 1, 1)), net.weights(4), net.weights(4)
    ),
    "arg-max with ties": lambda net, x: net.ArgMax(net.Round(net.Reshape(x, [5, -1])), axis=1),
    "arg-min": lambda net, x: net.ArgMin(net.Reshape(x, [-1, 3]), axis=0),
}


@pytest.mark.parametrize("case", LONG_ROWS)
def test_a_row_may_be_longer_than_a_bank(compiled, case):
    net = Network()
    assert_exact(compiled, net.model(y=LONG_ROWS[case](net, net.input("x", [1, 6, 100, 100]))))
