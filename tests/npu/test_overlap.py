"""-O1 keeps TEs and VEs at work together."""

import numpy as np
import pytest

from bench.npu.networks import Network, cosine, reference_outputs


def busy_cycles(figures, engine):
    return sum(each["active_cycles"] for each in figures[engine]["per_engine"])


def test_a_pool_runs_beside_the_convolutions_around_it(compiled):
    net = Network()
    x = net.Conv(net.input("x", [1, 64, 112, 112]), net.weights(64, 64, 1, 1))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for _ in range(2):
        x = net.Relu(net.Conv(x, net.weights(64, 64, 3, 3), pads=[1] * 4))
    figures = compiled(net.model(y=net.GlobalAveragePool(x))).figures()
    one_after_another = (busy_cycles(figures, "te") + busy_cycles(figures, "ve")) / 2
    assert figures["cycles_total"] < 0.95 * one_after_another


@pytest.mark.parametrize(
    ("image", "kernel", "window", "hardware", "qconfig"),
    [
        ((1, 96, 28, 28), (3, 3), {"pads": [1] * 4}, "edge", "w8a8"),
        ((2, 200, 27, 28), (3, 5), {"pads": [0, 2, 1, 1], "strides": [1, 2]}, "edge", "w4a8"),
        ((1, 256, 21, 21), (5, 5), {"pads": [2] * 4, "dilations": [2, 1]}, "edge", "w8a8"),
        ((1, 72, 24, 32), (5, 5), {"pads": [2] * 4}, {"bank_size_bytes": 65536}, "w8a8"),
    ],
)
def test_idle_tes_take_part_of_a_depthwise_convolution(
    compiled, image, kernel, window, hardware, qconfig
):
    net, channels = Network(), image[1]
    weights, bias = net.weights(channels, 1, *kernel), net.weights(channels)
    image = (image[0], 4, *image[2:])
    x = net.Conv(net.input("x", image), net.weights(channels, 4, 1, 1))
    x = net.Conv(x, weights, bias, group=channels, name="own", **window)
    model = net.model(y=net.Conv(net.Relu(x), net.weights(8, channels, 1, 1)))
    inputs = {"x": net.weights(*image) + 1}
    shared, plain = (
        compiled(model, hardware, qconfig, calibration=inputs, optimization=level)
        for level in (1, 0)
    )
    (layer,) = (each for each in shared.figures()["layers"] if each["name"] == "own")
    assert layer["te_cycles"] > 0 and layer["ve_cycles"] > 0
    assert shared.figures()["macs"] == plain.figures()["macs"]
    y = shared.run(inputs, shuffle=1)["y"]
    assert cosine(y, plain.run(inputs)["y"]) > 0.999999
    assert cosine(y, reference_outputs(model, inputs)["y"]) > 0.98
    assert np.array_equal(y, shared.run(inputs)["y"])
