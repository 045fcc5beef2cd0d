"""Small ONNX models written node by node, for the demo, the tests and the scaling benchmark."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class Network:
    """`net.Relu(x)` adds a node and gives its output's name. Arrays become initializers."""

    def __init__(self, seed: int = 0, opset: int = 21) -> None:
        self.random = np.random.default_rng(seed)
        self.opset = opset
        self.nodes, self.inputs, self.initializers = [], [], []

    def input(self, name: str, shape, dtype=np.float32) -> str:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def weights(self, *shape: int, fan_in: int = 1) -> np.ndarray:
        return (self.random.standard_normal(shape) / np.sqrt(fan_in)).astype(np.float32)

    def __getattr__(self, op: str):
        def add(*inputs, name: str | None = None, **attributes) -> str:
            name = name or f"{op}{len(self.nodes)}"
            operands = [self._name_of(value) for value in inputs]
            self.nodes.append(helper.make_node(op, operands, [name], name, **attributes))
            return name

        return add

    def linear(self, x: str, k: int, n: int, name: str | None = None) -> str:
        product = self.MatMul(x, self.weights(k, n, fan_in=k), name=name)
        return self.Add(product, self.weights(n, fan_in=16))

    def layer_norm(self, x: str, size: int, name: str | None = None) -> str:
        gamma, beta = 1 + self.weights(size, fan_in=64), self.weights(size, fan_in=64)
        return self.LayerNormalization(x, gamma, beta, name=name)

    def heads(self, x: str, count: int, size: int) -> str:
        return self.Transpose(self.Reshape(x, [0, 0, count, size]), perm=[0, 2, 1, 3])

    def attend(self, q: str, k: str, v: str, size: int, mask=None, name: str | None = None) -> str:
        """Takes [batch, heads, tokens, size] and gives [batch, tokens, heads * size]."""
        scores = self.Mul(self.MatMul(q, self.Transpose(k, perm=[0, 1, 3, 2])), size**-0.5)
        weights = self.Softmax(scores if mask is None else self.Add(scores, mask), axis=-1)
        mixed = self.MatMul(weights, v, name=name)
        return self.Reshape(self.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])

    def block(self, x: str, width: int, heads: int, prefix: str = "") -> str:
        """Attention and then a feed-forward network, each with a residual and a layer norm."""
        size = width // heads
        q, k, v = (self.heads(self.linear(x, width, width, prefix + p), heads, size) for p in "qkv")
        mixed = self.attend(q, k, v, size, name=prefix + "attention")
        x = self.Add(x, self.linear(mixed, width, width, prefix + "out"), name=prefix + "residual1")
        x = self.layer_norm(x, width, prefix + "norm1")
        hidden = self.Gelu(self.linear(x, width, 4 * width, prefix + "up"), name=prefix + "gelu")
        down = self.linear(hidden, 4 * width, width, prefix + "down")
        return self.layer_norm(self.Add(x, down, name=prefix + "residual2"), width, prefix + "norm2")

    def model(self, **outputs: str) -> onnx.ModelProto:
        ends = [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
        ports = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes + ends, "net", self.inputs, ports, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _name_of(self, value) -> str:
        if isinstance(value, str):
            return value
        array = np.float32(value) if isinstance(value, float) else np.asarray(value)
        name = f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(array), name))
        return name


def encoder(tokens: int, width: int, heads: int, blocks: int = 1) -> onnx.ModelProto:
    net = Network()
    x = net.input("x", [1, tokens, width])
    for index in range(blocks):
        x = net.block(x, width, heads, f"block{index}/" if blocks > 1 else "")
    return net.model(y=x)


def reference_session(model) -> onnxruntime.InferenceSession:
    """onnxruntime on one thread, computing the graph as it is written."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def reference_outputs(model, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    session = reference_session(model)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def reference_generation(model, prompt, count: int, forced=()) -> tuple[list[int], np.ndarray]:
    """Greedy tokens and their logits. While `forced` lasts, it is fed back in their place."""
    session = reference_session(model)
    ports = {port.name: port.shape for port in session.get_inputs()}
    past = {
        name: np.zeros((1, shape[1], 0, shape[3]), np.float32)
        for name, shape in ports.items()
        if name.startswith("past")
    }
    tokens, rows, fed, seen = [], [], list(prompt), 0
    for step in range(count):
        inputs = {
            "input_ids": np.array([fed]),
            "attention_mask": np.ones((1, seen + len(fed)), np.int64),
            "position_ids": np.arange(seen, seen + len(fed))[None],
        }
        logits, *present = session.run(None, {k: v for k, v in inputs.items() if k in ports} | past)
        past, seen = dict(zip(past, present, strict=True)), seen + len(fed)
        rows.append(logits[0, -1])
        tokens.append(int(rows[-1].argmax()))
        fed = [int(forced[step]) if step < len(forced) else tokens[-1]]
    return tokens, np.stack(rows)


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, over the largest expected magnitude."""
    difference = np.abs(actual.astype(np.float64) - expected).max()
    return float(difference / max(np.abs(expected).max(), 1e-30))


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    a, b = a.astype(np.float64).ravel(), b.astype(np.float64).ravel()
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
