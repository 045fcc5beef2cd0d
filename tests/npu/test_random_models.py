"""Seeded random models on random hardware, against onnxruntime.

SLUICE_RANDOM_MODELS=2000 tries more seeds.
"""

import math
import os
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from bench.npu.networks import reference_session
from sluice.npu import OfflineCompiler, Simulator

SEEDS = range(int(os.environ.get("SLUICE_RANDOM_MODELS", "80")))
MOST_ELEMENTS = 150_000


class RandomModel:
    """A chain of layers of odd sizes, with skips. Each `add_` method extends it or declines."""

    def __init__(self, seed):
        self.random, self.values = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants = [], []
        size = self.random.randint
        shape = self.pick(
            [size(1, 2), size(1, 40), size(5, 45), size(5, 45)],
            [size(1, 3), size(1, 90), size(2, 200)],
            [size(1, 200), size(2, 700)],
        )
        self.input = self.values.standard_normal(shape, np.float32)
        self.shapes = {"x": shape}
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        chain = ["x"]
        for _ in range(size(1, 9)):
            while not (made := self.pick(*steps)(chain[-1], self.shapes[chain[-1]])):
                pass
            chain.append(made)
        self.proto = self.model(sorted({chain[-1], self.pick(*chain[1:])}))

    def pick(self, *choices):
        return self.random.choice(choices)

    def model(self, outputs):
        def declare(name):
            return helper.make_tensor_value_info(name, TensorProto.FLOAT, self.shapes.get(name))

        graph = helper.make_graph(
            self.nodes, "random", [declare("x")], [*map(declare, outputs)], self.constants
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)

    def node(self, op, *inputs, **attributes):
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        (output,) = onnx.shape_inference.infer_shapes(
            self.model([name]), strict_mode=True
        ).graph.output
        self.shapes[name] = [dim.dim_value for dim in output.type.tensor_type.shape.dim]
        return name

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape, fan_in=1):
        return self.constant(np.float32(self.values.standard_normal(shape) / math.sqrt(fan_in)))

    def width(self, rows):
        return self.random.randint(1, max(1, min(300, MOST_ELEMENTS // rows)))

    def window(self, sizes, dilates=True):
        kernel = [self.random.randint(1, min(size, 5)) for size in sizes]
        dilations = [
            self.pick(1, 1, 2) if dilates and 2 * k <= n else 1
            for k, n in zip(kernel, sizes, strict=True)
        ]
        return {
            "kernel_shape": kernel,
            "strides": [self.pick(1, 1, 2, 3) for _ in sizes],
            "pads": [self.random.randint(0, k // 2) for k in kernel * 2],
        } | ({"dilations": dilations} if dilates else {})

    def add_convolution(self, x, shape):
        if len(shape) < 3:
            return None
        channels, window = shape[1], self.window(shape[2:])
        groups = self.pick(1, 1, channels, *(g for g in (2, 3, 4) if channels % g == 0))
        each = (
            self.width(math.prod(shape) // channels * groups)
            if groups < channels or channels == 1
            else self.pick(1, 1, 2)
        )
        filter_shape = [channels // groups, *window["kernel_shape"]]
        weights = self.weights(groups * each, *filter_shape, fan_in=math.prod(filter_shape))
        bias = self.pick([], [self.weights(groups * each)])
        return self.node("Conv", x, weights, *bias, group=groups, **window)

    def add_convolution_block(self, x, shape):
        if not (y := self.add_convolution(x, shape)):
            return None
        channels = self.shapes[y][1]
        variance = self.constant(np.float32(self.values.uniform(0.5, 2, channels)))
        statistics = [self.weights(channels) for _ in range(3)]
        return self.node("Relu", self.node("BatchNormalization", y, *statistics, variance))

    def add_pooling(self, x, shape):
        if len(shape) < 3:
            return None
        op = self.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "GlobalAveragePool")
        if op == "GlobalAveragePool":
            return self.node(op, x)
        counted = {"count_include_pad": self.pick(0, 1)} if op == "AveragePool" else {}
        return self.node(op, x, **self.window(shape[2:], dilates=not counted), **counted)

    def linear(self, x, width):
        depth = self.shapes[x][-1]
        product = self.node("MatMul", x, self.weights(depth, width, fan_in=depth))
        return self.node("Add", product, self.weights(width)) if self.pick(0, 1) else product

    def add_linear(self, x, shape):
        return self.linear(x, self.width(math.prod(shape[:-1])))

    def add_gemm(self, x, shape):
        depth, width = math.prod(shape[1:]), self.random.randint(1, 20)
        weights = self.weights(width, depth, fan_in=depth)
        return self.node(
            "Gemm",
            self.node("Flatten", x),
            weights,
            self.weights(width),
            transB=1,
            alpha=self.pick(1.0, 0.5),
        )

    def add_attention(self, x, shape):
        if len(shape) != 3 or shape[1] > 128:
            return None
        heads, depth = self.random.randint(1, 4), self.random.randint(1, 40)

        def project(order):
            split = self.constant([*shape[:2], heads, depth])
            return self.node(
                "Transpose", self.node("Reshape", self.linear(x, heads * depth), split), perm=order
            )

        scores = self.node("MatMul", project([0, 2, 1, 3]), project([0, 2, 3, 1]))
        scores = self.node("Div", scores, self.constant(np.float32(2 * math.sqrt(depth))))
        if self.pick(0, 1):
            scores = self.node(
                "Add", scores, self.constant(np.triu(np.full([shape[1]] * 2, -1e9, np.float32), 1))
            )
        mixed = self.node("MatMul", self.node("Softmax", scores), project([0, 2, 1, 3]))
        joined = self.node("Transpose", mixed, perm=[0, 2, 1, 3])
        return self.node("Reshape", joined, self.constant([*shape[:2], -1]))

    def add_activation(self, x, shape):
        op = self.pick(
            "Relu", "Gelu", "Sigmoid", "Tanh", "LeakyRelu", "HardSwish", "Erf", "Abs", "Neg", "Clip"
        )
        bounds = [self.constant(np.float32(bound)) for bound in (-0.5, 2)] if op == "Clip" else []
        return self.node(op, x, *bounds)

    def add_broadcast(self, x, shape):
        other = [self.pick(1, size) for size in shape[self.random.randint(0, len(shape)) :]]
        operands = self.random.sample([x, self.weights(*other)], 2)
        return self.node(self.pick("Add", "Sub", "Mul"), *operands)

    def add_skip(self, x, shape):
        earlier = self.pick(*(name for name, other in self.shapes.items() if other == shape))
        return self.node(self.pick("Add", "Add", "Mul", "Max"), x, earlier)

    def add_normalization(self, x, shape):
        if not 8 <= shape[-1] <= 1000:  # A row must fit in the smallest bank.
            return None
        # The added noise keeps rows from being nearly constant, which would magnify rounding.
        x, scale = self.node("Add", x, self.weights(shape[-1])), self.weights(shape[-1])
        if self.pick(0, 1):
            return self.node("RMSNormalization", x, scale)
        return self.node("LayerNormalization", x, scale, self.weights(shape[-1]))

    def add_softmax(self, x, shape):
        return self.node("Softmax", x, axis=self.pick(-1, self.random.randrange(len(shape))))

    def add_reduction(self, x, shape):
        axes = self.constant([self.random.randrange(len(shape))])
        reduced = self.node(self.pick("ReduceMean", "ReduceMax"), x, axes)
        return self.node("Add", x, reduced) if self.pick(0, 1, 1) else reduced

    def add_transposition(self, x, shape):
        return self.node("Transpose", x, perm=self.random.sample(range(len(shape)), len(shape)))

    def add_reshape(self, x, shape):
        if len(shape) < 3:
            return None
        at = self.random.randrange(len(shape) - 1)
        return self.node("Reshape", x, self.constant([*shape[:at], -1, *shape[at + 2 :]]))

    def add_slice(self, x, shape):
        axis = self.random.randrange(len(shape))
        start = self.random.randint(0, shape[axis] // 2)
        fields = (start, self.random.randint(start + 1, shape[axis]), axis, self.pick(1, 1, 2))
        return self.node("Slice", x, *(self.constant([field]) for field in fields))

    def add_concatenation(self, x, shape):
        if math.prod(shape) > MOST_ELEMENTS:
            return None
        return self.node(
            "Concat", x, self.add_activation(x, shape), axis=self.random.randrange(len(shape))
        )

    def add_lookup(self, x, shape):
        axis = self.random.randrange(len(shape))
        indices = self.values.integers(
            -shape[axis], shape[axis], self.random.randint(1, shape[axis])
        )
        return self.node("Gather", x, self.constant(indices), axis=axis)


def random_hardware(rng):
    banks = rng.choice([1, 2, 3, 4, 5, 8, 16])
    spm_bytes = rng.choice([65536, 65536 + rng.randrange(100_000), rng.randrange(1 << 18, 1 << 21)])
    return {
        "base": rng.choice(["edge", "reference", "systolic-ws", "systolic-os"]),
        "num_te": rng.choice([1, rng.randint(1, 8)]),
        "num_ve": rng.randint(1, 8),
        "num_dma": rng.randint(1, 3),
        "num_banks": banks,
        "bank_size_bytes": -(-spm_bytes // banks),
        "spm_alignment_bytes": rng.choice([1, 1, 16, 64]),
        "alignment_bytes": rng.choice([1, 32, 64]),
        "array_k": rng.choice([1, 24, 64]),
        "array_n": rng.choice([1, 17, 64]),
        "lanes": rng.choice([7, 64]),
    }


def simulate(seed, qconfig, folder):
    """Pairs of simulated and expected outputs, once a shuffled run has given the same bytes."""
    model = RandomModel(seed)
    inputs = {"x": model.input}
    OfflineCompiler.compile(
        model.proto,
        random_hardware(model.random),
        qconfig,
        calibration=None if qconfig == "fp32" else {"x": model.input[None]},
        optimization=model.pick(0, 1, 1, 1, 2),
        search_seconds=0.1,
    ).save(folder)
    simulator = Simulator(folder)
    outputs, shuffled = simulator.run(inputs), simulator.run(inputs, shuffle=seed)
    assert all(outputs[name].tobytes() == shuffled[name].tobytes() for name in outputs)

    expected = reference_session(model.proto).run(list(outputs), inputs)
    assert [output.shape for output in outputs.values()] == [array.shape for array in expected]
    return zip(outputs.values(), expected, strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_floats_match_onnxruntime(seed, tmp_path):
    for output, expected in simulate(seed, "fp32", tmp_path):
        assert np.abs(output - expected).max() <= 1e-4 * np.abs(expected).max() + 1e-6


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_quantized_values_stay_close(seed, tmp_path):
    weights, tolerance = (4, 0.5) if seed % 6 == 0 else (8, 0.15)
    for output, expected in simulate(
        seed, {"default": {"weight": weights, "activation": 8}}, tmp_path
    ):
        assert np.linalg.norm(output - expected) <= tolerance * np.linalg.norm(expected) + 1e-6


@pytest.mark.parametrize("seed", SEEDS[1::4])
def test_other_widths_keep_their_order_and_stay_finite(seed, tmp_path):
    weight, activation = [(16, 16), (2, 4), (4, 4)][seed % 3]
    widths = {"weight": weight, "activation": activation, "group_size": 8}
    for output, expected in simulate(seed, {"default": widths}, tmp_path):
        assert np.isfinite(output).all()
        if weight == 16:
            assert np.linalg.norm(output - expected) <= 0.02 * np.linalg.norm(expected) + 1e-6
