"""Large and small values in one tensor, such as a detector's boxes and scores, at W8A8."""

import numpy as np
import pytest

from bench.npu.networks import Network, reference_outputs, relative_error
from sluice.npu import OfflineCompiler

SHAPE = (1, 16, 8, 8)
SAMPLES = np.random.default_rng(1).standard_normal((16, *SHAPE[1:]), np.float32)
SIDES = np.float32([640] * 4 + [1] * 4)


class Head(Network):
    def __init__(self):
        super().__init__()
        self.x = self.input("x", SHAPE)

    def conv(self, x, inputs=16, outputs=4):
        return self.Conv(x, self.weights(outputs, inputs, 1, 1, fan_in=inputs))

    def scores(self):
        return self.Sigmoid(self.conv(self.x))

    def boxes(self):
        return self.Mul(self.scores(), 640.0)

    def joined(self, axis=1):
        return self.Concat(self.boxes(), self.scores(), axis=axis)

    def evening(self, kernel, groups=1):
        """Weights under which boxes and scores count alike."""
        weights = self.weights(8, 8, kernel, kernel) / SIDES[:, None, None]
        rows = [weights[i, i // 4 * 4 :][:4] for i in range(8)]
        return weights if groups == 1 else np.stack(rows)


def through_a_split(net):
    parts = [net.Slice(net.joined(), [at], [at + 4], [1]) for at in (0, 4)]
    return net.Concat(*(net.conv(part, 4) for part in parts), axis=1)


def one_convolution_split(net):
    both = net.Conv(net.x, net.weights(8, 16, 1, 1) * SIDES[:, None, None, None])
    return net.conv(net.Slice(both, [4], [8], [1]), 4)


def flattened(net):
    turned = net.Transpose(net.Reshape(net.joined(), [1, 8, 64]), perm=[0, 2, 1])
    return net.Transpose(net.MatMul(turned, net.evening(1)[..., 0, 0].T), perm=[0, 2, 1])


def padded(net):
    wide = net.Pad(net.scores(), [0, 0, 1, 1, 0, 0, 1, 1], -1e3)
    return net.MaxPool(wide, kernel_shape=[3, 3])


def of_two_images(net):
    return net.Transpose(net.conv(net.joined(axis=0), 4), perm=[1, 0, 2, 3])


HEADS = {
    "concat": Head.joined,
    "reshaped": lambda net: net.Reshape(net.Transpose(net.joined(), perm=[0, 1, 3, 2]), [1, 8, -1]),
    "nested": lambda net: net.Concat(net.Relu(net.joined()), net.conv(net.x), axis=1),
    "scaled": lambda net: net.Mul(net.Sigmoid(net.conv(net.x, 16, 8)), SIDES[:, None, None]),
    "where": lambda net: net.AveragePool(
        net.Where(np.arange(4)[:, None, None] < 2, net.boxes(), net.scores()), kernel_shape=[2, 2]
    ),
    "padded": padded,
    "pooled": lambda net: net.MaxPool(net.joined(), kernel_shape=[2, 2]),
    "depthwise": lambda net: net.Conv(net.joined(), net.weights(8, 1, 3, 3), group=8),
    "into a 1x1 convolution": lambda net: net.Conv(net.joined(), net.evening(1)),
    "into a convolution": lambda net: net.Conv(net.joined(), net.evening(3), pads=[1] * 4),
    "into groups": lambda net: net.Conv(net.Relu(net.joined()), net.evening(3, 2), group=2),
    "into a product": flattened,
    "split again": through_a_split,
    "split from one convolution": one_convolution_split,
    "along the batch": of_two_images,
}


@pytest.mark.parametrize("head", HEADS)
def test_every_channel_keeps_its_values(compiled, capfd, head):
    net = Head()
    model, inputs = net.model(y=HEADS[head](net)), {"x": SAMPLES[:1]}
    y = compiled(model, calibration={"x": SAMPLES}).run(inputs)["y"]
    expected = reference_outputs(model, inputs)["y"]
    assert max(relative_error(y[:, c], expected[:, c]) for c in range(y.shape[1])) < 0.08
    assert capfd.readouterr().err == ""


def test_a_lost_slice_is_named(capfd):
    net = Head()
    OfflineCompiler.compile(
        net.model(y=net.joined()), qconfig={"default": {"vector": 8}}, calibration={"x": SAMPLES}
    )
    assert "loses [:, 4:8, :, :] of the output 'y'" in capfd.readouterr().err


def test_a_lost_column_of_a_short_output_is_named(capfd):
    net = Network()
    model = net.model(y=net.MatMul(net.input("x", [1, 8]), np.eye(8, dtype=np.float32)))
    OfflineCompiler.compile(model, calibration={"x": net.weights(16, 8) * SIDES})
    assert "loses [:, 4:8] of the output 'y'" in capfd.readouterr().err


STARTS = {
    "patches": lambda net, x: net.Conv(x, net.weights(16, 16, 2, 2), strides=[2, 2]),
    "gelu": lambda net, x: net.Gelu(net.Conv(x, net.weights(16, 16, 2, 2), strides=[2, 2])),
    "pooling": lambda net, x: net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]),
}


@pytest.mark.parametrize("start", STARTS)
def test_a_residual_stream_is_float16_from_its_start(start):
    net = Head()
    tokens = net.Transpose(net.Reshape(STARTS[start](net, net.x), [1, 16, 16]), perm=[0, 2, 1])
    tokens = net.Concat(net.weights(1, 1, 16), tokens, axis=1, name="with class")
    stream = net.Add(tokens, net.weights(17, 16), name="placed")
    stream = net.Add(stream, net.linear(net.layer_norm(stream, 16, "norm"), 16, 16), name="sum")
    tensors = OfflineCompiler.compile(net.model(y=net.layer_norm(stream, 16))).ir["tensors"]
    types = {tensor["name"]: tensor["dtype"] for tensor in tensors}
    assert {types[name] for name in ("with class", "placed", "norm", "sum")} == {"fp16"}


def test_feature_maps_between_convolutions_stay_narrow():
    net = Head()
    first = net.conv(net.x, 16, 16)
    joined = net.Concat(net.Add(first, net.conv(first, 16, 16)), first, axis=1)
    artifact = OfflineCompiler.compile(
        net.model(y=net.conv(joined, 32)), calibration={"x": SAMPLES}
    )
    inner = [t["dtype"] for t in artifact.ir["tensors"] if t["role"] == "intermediate"]
    assert inner[:4] == ["int8"] * 4
