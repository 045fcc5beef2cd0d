"""Ops at the edges of their definitions, compiled with `fp32`."""

import numpy as np
import pytest

from bench.npu.networks import Network, reference_outputs


@pytest.mark.parametrize(("fmod", "remainder"), [(0, np.mod), (1, np.fmod)])
def test_float_remainders_are_exact(compiled, fmod, remainder):
    values = np.float32([0, 0.1, 1, 3, 1e10, np.inf, np.nan])
    a, b = np.meshgrid(*[np.concatenate([values, -values])] * 2)
    net = Network(opset=28)
    model = net.model(y=net.Mod(net.input("a", a.shape), net.input("b", b.shape), fmod=fmod))
    with np.errstate(invalid="ignore"):
        expected = remainder(a, b)
    outputs = compiled(model, qconfig="fp32").run({"a": a, "b": b})
    np.testing.assert_array_equal(outputs["y"], expected)


@pytest.mark.parametrize(("fmod", "remainder"), [(0, np.mod), (1, np.fmod)])
def test_integer_remainders_by_a_constant(compiled, fmod, remainder):
    x = np.int32([-(2**24), -7, -3, 0, 5, 2**24])
    net = Network()
    model = net.model(y=net.Mod(net.input("x", x.shape, np.int32), np.int32([-3]), fmod=fmod))
    outputs = compiled(model, qconfig="fp32").run({"x": x})
    np.testing.assert_array_equal(outputs["y"], remainder(x, -3))


def test_a_wrapping_pad_crops_first(compiled):
    net = Network()
    model = net.model(y=net.Pad(net.input("x", [4]), np.int64([-1, 2]), mode="wrap"))
    outputs = compiled(model, qconfig="fp32").run({"x": np.float32([1, 2, 3, 4])})
    np.testing.assert_array_equal(outputs["y"], [2, 3, 4, 2, 3])


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_downsampling_keeps_aligned_corners(compiled, mode):
    net = Network()
    x, scales = net.input("x", [1, 1, 4, 4]), np.float32([1, 1, 0.8, 0.8])
    aligned = {"coordinate_transformation_mode": "align_corners"}
    model = net.model(y=net.Resize(x, "", scales, mode=mode, **aligned))
    inputs = {"x": net.weights(1, 1, 4, 4)}
    outputs = compiled(model, qconfig="fp32").run(inputs)
    np.testing.assert_allclose(outputs["y"], reference_outputs(model, inputs)["y"], atol=1e-5)


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
def test_the_first_nan_is_the_extreme(compiled, op):
    net, x = Network(), np.float32([[np.nan, 4.6, 1], [1, np.nan, np.nan], [1, 3, 2]])
    model = net.model(y=getattr(net, op)(net.input("x", x.shape), axis=1, keepdims=0))
    outputs = compiled(model, qconfig="fp32").run({"x": x})
    np.testing.assert_array_equal(outputs["y"], getattr(np, op.lower())(x, 1))


def test_a_running_sum_keeps_an_infinity_from_what_comes_before(compiled):
    net, x = Network(), np.float32([1, 2, 3, np.inf, 4])
    model = net.model(y=net.CumSum(net.input("x", x.shape), 0))
    np.testing.assert_array_equal(compiled(model, qconfig="fp32").run({"x": x})["y"], x.cumsum())


def test_a_running_sum_of_integers_is_not_quantized(compiled):
    net = Network()
    x = net.random.integers(-900, 900, (3, 77))
    model = net.model(y=net.CumSum(net.input("x", x.shape, np.int64), 1))
    y = compiled(model, qconfig="w8a8", calibration={"x": x}).run({"x": x})["y"]
    np.testing.assert_array_equal(y, x.cumsum(1))
