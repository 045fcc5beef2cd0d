"""Small ONNX models written node by node, for the demo, the tests and the scaling benchmark."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import external_data_helper, helper, numpy_helper


class Network:
    """`net.Relu(x)` adds a node and gives its output's name. Arrays become initializers."""

    def __init__(self, seed: int = 0, opset: int = 21, weights_file: Path | None = None) -> None:
        self.weights_file = weights_file  # Takes the large initializers, as external data.
        self.random = np.random.default_rng(seed)
        self.opset = opset
        self.nodes, self.inputs, self.initializers = [], [], []

    def input(self, name: str, shape, dtype=np.float32) -> str:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def weights(self, *shape: int, fan_in: int = 1) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32) * np.float32(fan_in**-0.5)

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
        return self.layer_norm(
            self.Add(x, down, name=prefix + "residual2"), width, prefix + "norm2"
        )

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
        tensor = numpy_helper.from_array(np.asarray(array), name)
        if self.weights_file and array.size > 4096:
            with self.weights_file.open("ab") as file:
                external_data_helper.set_external_data(
                    tensor, self.weights_file.name, file.tell(), array.nbytes
                )
                file.write(tensor.raw_data)
            tensor.ClearField("raw_data")
            tensor = onnx.TensorProto.FromString(tensor.SerializeToString())  # Frees the data.
        self.initializers.append(tensor)
        return name


def encoder(tokens: int, width: int, heads: int, blocks: int = 1) -> onnx.ModelProto:
    net = Network()
    x = net.input("x", [1, tokens, width])
    for index in range(blocks):
        x = net.block(x, width, heads, f"block{index}/" if blocks > 1 else "")
    return net.model(y=x)


def llama(
    takes_positions: bool = True,
    window: int | None = None,
    *,
    layers: int = 2,
    heads: int = 4,
    kv_heads: int = 2,
    size: int = 16,
    inner: int = 96,
    vocabulary: int = 50,
    weights_file: Path | None = None,
) -> onnx.ModelProto:
    """A decoder with RMS norm, rotary embedding, grouped-query attention and SwiGLU."""
    net, width = Network(weights_file=weights_file), heads * size
    ids = net.input("input_ids", ["batch", "sequence"], np.int64)
    given = takes_positions and net.input("position_ids", ["batch", "sequence"], np.int64)
    pasts = [
        net.input(f"past_key_values.{layer}.{part}", ["batch", kv_heads, "past", size])
        for layer in range(layers)
        for part in ("key", "value")
    ]
    past = net.Gather(net.Shape(pasts[0]), 2)
    total = net.Add(past, net.Gather(net.Shape(ids), 1))
    places = net.Range(past, total, 1)
    distance = net.Sub(net.Unsqueeze(places, [1]), net.Range(0, total, 1))
    seen = net.And(net.GreaterOrEqual(distance, 0), net.Less(distance, window or 10**6))
    mask = net.Where(seen, 0.0, -np.inf)

    positions = net.Cast(given or net.Unsqueeze(places, [0]), to=onnx.TensorProto.FLOAT)
    rates = np.tile(1e4 ** -np.linspace(0, 1, size // 2), 2).astype(np.float32)
    angles = net.Mul(net.Unsqueeze(positions, [1, 3]), rates)
    cos, sin = net.Cos(angles), net.Sin(angles)

    def project(x, k, n):
        return net.MatMul(x, net.weights(k, n, fan_in=k))

    def norm(x):
        rms = net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, 2.0), [-1]), 1e-6))
        return net.Mul(net.Div(x, rms), 1 + net.weights(width, fan_in=64))

    def rotate(x):
        low, high = (net.Slice(x, [start], [start + size // 2], [3]) for start in (0, size // 2))
        return net.Add(net.Mul(x, cos), net.Mul(net.Concat(net.Neg(high), low, axis=3), sin))

    def repeat(x):
        spread = net.Expand(net.Unsqueeze(x, [2]), [1, 1, heads // kv_heads, 1, 1])
        return net.Reshape(spread, [0, heads, -1, size])

    x, present = net.Gather(net.weights(vocabulary, width), ids), []
    for layer in range(layers):
        h = norm(x)
        q, k, v = (
            net.heads(project(h, width, n * size), n, size) for n in (heads, kv_heads, kv_heads)
        )
        k = net.Concat(pasts[2 * layer], rotate(k), axis=2)
        v = net.Concat(pasts[2 * layer + 1], v, axis=2)
        present += [k, v]
        mixed = net.attend(rotate(q), repeat(k), repeat(v), size, mask, name=f"attention{layer}")
        x = net.Add(x, project(mixed, width, width))
        h = norm(x)
        gate = project(h, width, inner)
        hidden = net.Mul(net.Mul(gate, net.Sigmoid(gate)), project(h, width, inner))
        x = net.Add(x, project(hidden, inner, width))
    caches = {f"present.{index}": value for index, value in enumerate(present)}
    return net.model(logits=project(norm(x), width, vocabulary), **caches)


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


def reference_generation(
    model, prompt, count: int, forced=(), others=None
) -> tuple[list[int], np.ndarray]:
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
        inputs = {key: x for key, x in inputs.items() if key in ports} | past | (others or {})
        logits, *present = session.run(None, inputs)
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
