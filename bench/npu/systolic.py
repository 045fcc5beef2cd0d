"""Each layer's TE cycles on the systolic presets, beside SCALE-Sim's for one such array."""

import tempfile
from collections.abc import Callable
from functools import cache

import numpy as np
import onnx

from bench.npu.networks import Network, encoder
from sluice.npu import OfflineCompiler, Simulator

ARRAY = 64
Product = tuple[int, int, int]  # M, N and K.
Products = dict[str, list[Product]]  # By layer.


def resnet18() -> tuple[onnx.ModelProto, Products]:
    net, products = Network(), {}

    def conv(x: str, inputs: int, outputs: int, kernel: int, stride: int, side: int) -> str:
        name = f"conv{len(products)}"
        products[name] = [(side * side, outputs, inputs * kernel * kernel)]
        weights = net.weights(outputs, inputs, kernel, kernel)
        return net.Conv(x, weights, strides=[stride] * 2, pads=[kernel // 2] * 4, name=name)

    x = net.Relu(conv(net.input("x", [1, 3, 224, 224]), 3, 64, 7, 2, 112))
    x, inputs = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        side, stride = 56 * 64 // width, width // inputs
        y = conv(net.Relu(conv(x, inputs, width, 3, stride, side)), width, width, 3, 1, side)
        x = net.Relu(net.Add(y, x if stride == 1 else conv(x, inputs, width, 1, stride, side)))
        inputs = width
    products["fc"] = [(1, 1000, 512)]
    return net.model(y=net.linear(net.Flatten(net.GlobalAveragePool(x)), 512, 1000, "fc")), products


def bert_block() -> tuple[onnx.ModelProto, Products]:
    products = {name: [(128, 768, 768)] for name in ("q", "k", "v", "out")}
    products |= {"up": [(128, 3072, 768)], "down": [(128, 768, 3072)]}
    products["attention"] = [(128, 128, 64), (128, 64, 128)] * 12
    return encoder(tokens=128, width=768, heads=12), products


@cache
def scale_sim_cycles(dataflow: str, product: Product) -> int:
    """The rows of its demand matrices: a cycle each, when memory never stalls."""
    from scalesim.compute.systolic_compute_os import systolic_compute_os
    from scalesim.compute.systolic_compute_ws import systolic_compute_ws
    from scalesim.scale_config import scale_config

    m, n, k = product
    config = scale_config()
    config.valid_conf_flag = True
    config.set_arr_dims(ARRAY, ARRAY)
    array = {"ws": systolic_compute_ws, "os": systolic_compute_os}[dataflow]()
    array.set_params(
        config,
        ifmap_op_mat=np.ones((m, k)),
        ofmap_op_mat=np.ones((m, n)),
        filter_op_mat=np.ones((k, n)),
    )
    array.create_ofmap_demand_mat()
    return len(array.ofmap_demand_matrix)


def ratios(
    network: Callable[[], tuple[onnx.ModelProto, Products]],
    dataflow: str,
    reference: Callable[[str, Product], int],
) -> dict[str, float]:
    """By layer: the cycles that the TE is busy, over the reference's."""
    model, products = network()
    with tempfile.TemporaryDirectory() as scratch:
        OfflineCompiler.compile(model, f"systolic-{dataflow}").save(scratch)
        busy = {
            layer["name"]: layer["te_cycles"] for layer in Simulator(scratch).figures()["layers"]
        }
    return {
        name: busy[name] / sum(reference(dataflow, product) for product in each)
        for name, each in products.items()
    }


def compare() -> bool:
    worst = 0.0
    for network in (resnet18, bert_block):
        for dataflow in ("ws", "os"):
            found = ratios(network, dataflow, scale_sim_cycles)
            print(f"{network.__name__:<10} {dataflow}:", *(f"{r:.3f}" for r in found.values()))
            worst = max(worst, *(abs(ratio - 1) for ratio in found.values()))
    return worst <= 0.05
