"""Layers that tempt a compiler to move data again and again, and their DRAM traffic."""

import math
import tempfile
from collections.abc import Callable

import numpy as np
import onnx

from bench.npu.networks import Network
from sluice.npu import OfflineCompiler, Simulator

# Each takes the side of its image, or something like it, and gives its output.
Case = Callable[[Network, int], str]


def conv(net: Network, x: str, inputs: int, outputs: int, *kernel: int, **attributes) -> str:
    each = inputs // attributes.get("group", 1)
    pads = [size // 2 * attributes.get("dilations", [1])[0] for size in kernel] * 2
    weights = net.weights(outputs, each, *kernel, fan_in=each * math.prod(kernel))
    return net.Conv(x, weights, net.weights(outputs), pads=pads, **attributes)


def image(net: Network, side: int, channels: int = 32) -> str:
    return net.input("x", [1, channels, side, side])


def features(net: Network, side: int) -> str:
    return net.Relu(conv(net, image(net, side, 3), 3, 32, 3, 3))


def resized(net: Network, x: str, factor: float = 2, **attributes) -> str:
    return net.Resize(x, "", np.float32([1, 1, factor, factor]), **attributes)


def skip(net: Network, side: int) -> str:
    x = features(net, side)
    up = resized(net, net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]))
    return conv(net, net.Concat(up, x, axis=1), 64, 2, 3, 3)


def transposed(kernel: int, padding: int, extra: int = 0) -> Case:
    return lambda net, side: net.ConvTranspose(
        image(net, side // 2),
        net.weights(32, 16, kernel, kernel, fan_in=32),
        strides=[2, 2],
        pads=[padding] * 4,
        output_padding=[extra] * 2,
    )


def upsampled(**attributes) -> Case:
    return lambda net, side: conv(
        net, resized(net, features(net, side // 2), **attributes), 32, 4, 3, 3
    )


def volume(net: Network, side: int) -> str:
    return net.input("x", [1, 16, side // 8, side // 4, side // 4])


def recurrent(op: str, gates: int) -> Case:
    return lambda net, side: getattr(net, op)(
        net.input("x", [side // 4, 1, side // 2]),
        net.weights(1, gates * side, side // 2, fan_in=side),
        net.weights(1, gates * side, side, fan_in=side),
        hidden_size=side,
    )


CASES: dict[str, Case] = {
    "skip connection": skip,
    "3x3": lambda net, side: conv(net, image(net, side), 32, 32, 3, 3),
    "7x7 to few": lambda net, side: conv(net, image(net, side), 32, 2, 7, 7),
    "dilated": lambda net, side: conv(net, image(net, side), 32, 4, 3, 3, dilations=[6, 6]),
    "grouped": lambda net, side: conv(net, features(net, side), 32, 32, 3, 3, group=4),
    "depthwise": lambda net, side: conv(net, features(net, side), 32, 32, 5, 5, group=32),
    "1-D": lambda net, side: conv(net, net.input("x", [1, 32, side * side]), 32, 8, 15),
    "3-D": lambda net, side: conv(net, volume(net, side), 16, 8, 3, 3, 3),
    "3-D pool": lambda net, side: net.MaxPool(
        volume(net, side), kernel_shape=[3] * 3, strides=[2] * 3, pads=[1] * 6
    ),
    "transposed 2x2": transposed(2, 0),
    "transposed 3x3": transposed(3, 1, 1),
    "transposed 4x4": transposed(4, 1),
    "nearest": upsampled(),
    "bilinear": upsampled(mode="linear"),
    "aligned corners": upsampled(mode="linear", coordinate_transformation_mode="align_corners"),
    "resized input": lambda net, side: resized(net, image(net, side // 2, 21), mode="linear"),
    "pixel shuffle": lambda net, side: conv(
        net, net.DepthToSpace(features(net, side), blocksize=2, mode="CRD"), 8, 3, 3, 3
    ),
    "reflected": lambda net, side: net.Conv(
        net.Pad(features(net, side), [0, 0, 1, 1] * 2, mode="reflect"), net.weights(4, 32, 3, 3)
    ),
    "arg-max": lambda net, side: net.ArgMax(image(net, side, 21), axis=1),
    "arg-max of features": lambda net, side: net.ArgMax(features(net, side), axis=1),
    "global pool": lambda net, side: net.GlobalAveragePool(features(net, side)),
    "LSTM": recurrent("LSTM", 4),
    "GRU": recurrent("GRU", 3),
}


def model_of(case: str, side: int) -> onnx.ModelProto:
    net = Network()
    return net.model(y=CASES[case](net, side))


def measure(model: onnx.ModelProto, hardware="edge", level: int = 1) -> tuple[int, float]:
    """Cycles, and DRAM traffic over the bytes of the inputs, constants and outputs."""
    artifact = OfflineCompiler.compile(model, hardware, optimization=level)
    ends = {
        t.get("dram_addr", -1 - t["id"]): t
        for t in artifact.ir["tensors"]
        if t["role"] != "intermediate"
    }
    least = sum(math.prod(t["shape"]) * t["qbits"] / 8 for t in ends.values())
    with tempfile.TemporaryDirectory() as scratch:
        artifact.save(scratch)
        figures = Simulator(scratch).figures()
    return figures["cycles_total"], figures["dram_bytes_aligned"] / least


def survey(names: list[str]) -> bool:
    met = True
    for case in names or CASES:
        model = model_of(case, 256)
        (plain, _), (cycles, traffic) = measure(model, level=0), measure(model)
        print(
            f"{case:<20} {cycles:>9} cycles, {cycles / plain:.2f} x -O0; {traffic:.2f} x bytes",
            flush=True,
        )
        met &= cycles <= plain and traffic <= 2
    return met
