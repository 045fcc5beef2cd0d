"""Element-wise nodes. JAX spells layers out, and these rules put them as ONNX exporters do, so that
norms, activations and attention are recognised."""

import math

import numpy as np

from sluice.stablehlo.nodes import Graph, Node, evaluate

COMMUTATIVE = {"Add", "Mul", "Max", "Min", "And", "Or"}
PREDICATES = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN"}


def pointwise(graph: Graph, op: str, *inputs: Node) -> Node:
    if op in COMMUTATIVE and inputs[0].data is not None:
        inputs = inputs[::-1]
    dtype = np.dtype(bool) if op in PREDICATES else inputs[-1].dtype
    node = Node(op, inputs, np.broadcast_shapes(*(x.shape for x in inputs)), dtype)
    simpler = _simplified(graph, node)
    if simpler is not None and simpler.shape == node.shape:
        return simpler
    return graph.add(op, inputs, node.shape, dtype)


def _simplified(graph: Graph, node: Node) -> Node | None:
    def apply(op: str, *inputs: Node | float) -> Node:
        nodes = (x if isinstance(x, Node) else graph.constant(x, node.dtype) for x in inputs)
        return pointwise(graph, op, *nodes)

    match node:
        case Node("Max", (x, Node(number=bound))) if bound == -math.inf:
            return x
        case Node("Add" | "Sub", (x, Node(number=0))):
            return x
        case Node("Add" | "Sub" | "Mul", (x, constant)) if constant.data is not None and (
            joined := _joined(graph, node.op, x, constant)
        ):
            return joined
        case Node("Where", (Node(number=bool(holds)), then, otherwise)):
            return then if holds else otherwise
        case Node("Div", (Node("Mul", (x, factor)), divisor)) if (
            x.op == "AveragePool" and factor.number and factor.number == divisor.number
        ):
            return x
        case Node("Div", (Node("ReduceSum", (x, axes)), Node(number=float(count)))) if (
            count * math.prod(node.shape) == math.prod(x.shape)
        ):
            return graph.add("ReduceMean", [x, axes], node.shape)
        case Node("Div", (Node(number=1), Node("Add", (Node("Exp", (x,)), Node(number=1))))) if (
            x.op == "Neg"
        ):
            return apply("Sigmoid", x.inputs[0])
        case Node("Div", (powers, total)) | Node(
            "Mul", (powers, Node("Div", (Node(number=1), total)))
        ) if total.op == "ReduceSum" and total.inputs[0] is powers:
            return _softmax(graph, powers, total.inputs[1])
        case Node("Max", (Node("Sub", (squares, square)), Node(number=0))):
            return _variance(graph, squares, square)
        # Flax scales a norm's reciprocal, and not its result.
        case Node(
            "Mul", (x, Node("Mul", (Node("Div", (_, Node("Sqrt"))) as reciprocal, scale)))
        ) if scale.data is not None:
            return apply("Mul", apply("Mul", x, reciprocal), scale)
        case Node("Where", (Node("Less", (Node("Abs", (x,)), Node(number=1))), _, _)) if _is_erfc(
            node, x
        ):
            return erfc(graph, x)
    return None


def _joined(graph: Graph, op: str, x: Node, constant: Node) -> Node | None:
    """Gathers the steps of a batch norm into a convolution's weights and one bias, and brings the
    bias of a product that is split into heads up to it."""

    def apply(op: str, *inputs: Node) -> Node:
        return pointwise(graph, op, *inputs)

    values = constant.data.reshape((1,) * (len(x.shape) - len(constant.shape)) + constant.shape)
    match op, x:
        case "Sub", Node("Conv") | Node("Add", (Node("Conv"), _)):
            return apply("Add", x, apply("Neg", constant))
        case "Add", Node("Add", (Node("Conv") as conv, bias)) if bias.data is not None:
            return apply("Add", conv, apply("Add", bias, constant))
        case "Mul", Node("Add", (Node("Conv") as conv, bias)) if bias.data is not None:
            return apply("Add", apply("Mul", conv, constant), apply("Mul", bias, constant))
        case "Mul", Node("Conv", (image, weights)) if (
            weights.data is not None and values.size == values.shape[1]
        ):
            scaled = apply("Mul", weights, graph.constant(values.swapaxes(0, 1)))
            conv = graph.add("Conv", [image, scaled], x.shape, **x.attributes)
            conv.name = x.name
            return conv
        case "Add", Node("Reshape", (Node("MatMul") as product, _)) if values.shape[-2:] == x.shape[
            -2:
        ] and values.size == product.shape[-1] == math.prod(x.shape[-2:]):
            return graph.reshape(apply("Add", product, graph.constant(values.ravel())), x.shape)
    return None


def erfc(graph: Graph, x: Node) -> Node:
    match x:
        case Node("Mul", (Node("Neg", (inner,)), factor)):
            negated = pointwise(graph, "Mul", inner, factor)
        case _:
            negated = pointwise(graph, "Neg", x)
    return pointwise(graph, "Add", pointwise(graph, "Erf", negated), graph.constant(1, x.dtype))


def _softmax(graph: Graph, powers: Node, axes: Node) -> Node | None:
    match powers:
        case Node("Exp", (Node("Sub", (x, Node("ReduceMax", operands))),)) if (
            operands == (x, axes) and axes.number is not None
        ):
            return graph.add("Softmax", [x], x.shape, axis=axes.number)
    return None


def _variance(graph: Graph, squares: Node, square: Node) -> Node | None:
    """The mean of squares less the square of the mean would cancel badly in float16."""
    match square, squares:
        case (
            Node("Mul", (Node("ReduceMean", (x, axes)) as mean, other)),
            Node("ReduceMean", (Node("Mul", factors), same_axes)),
        ) if other is mean and factors == (x, x) and same_axes is axes:
            centered = pointwise(graph, "Sub", x, mean)
            return graph.add(
                "ReduceMean", [pointwise(graph, "Mul", centered, centered), axes], mean.shape
            )
    return None


def _is_erfc(node: Node, x: Node) -> bool:
    """jax.export expands erfc, and so the exact GELU, into some sixty ops. Their values tell."""
    far = np.geomspace(8, 1e4, 64)
    points = np.concatenate([np.linspace(-8, 8, 2049), far, -far])
    known = {x: points.astype(x.dtype)}

    def values(of: Node, depth: int) -> np.ndarray:
        if of.number is not None:
            return of.data.reshape(())
        if of not in known:
            if depth > 64 or of.op not in {*COMMUTATIVE, *"Sub Div Neg Abs Exp Less Where".split()}:
                raise LookupError
            known[of] = evaluate(of, [values(each, depth + 1) for each in of.inputs])
        return known[of]

    try:
        return np.allclose(values(node, 0), list(map(math.erfc, points)), rtol=0, atol=1e-6)
    except LookupError:
        return False
