"""What an FX node's example value says about dtype, memory and aliasing."""

import operator
from collections.abc import Container, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from sluice.loops import DTYPES

aten = torch.ops.aten

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_TYPICAL_SIZE = 128  # Of those that depend on data.

# Each copies all its first operand's storage, and writes through a view of the copy.
VIEW_SCATTERS = (
    aten.as_strided_scatter.default,
    aten.diagonal_scatter.default,
    aten.select_scatter.default,
    aten.slice_scatter.default,
)


def example(node: Node) -> Any:
    return node.meta.get("val")


def eager_example(node: Node) -> Any:
    """As it lies in eager, where a pass has chosen another layout."""
    return node.meta.get("eager_val", example(node))


def tensors_of(*nodes: Node) -> list[torch.Tensor]:
    leaves = tree_leaves([example(node) for node in nodes])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the IR can stand for the tensor."""
    return (
        tensor.dtype in DTYPE_NAMES
        and tensor.layout == torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and not (tensor.is_nested or tensor.is_neg())
    )


def is_view(node: Node) -> bool:
    """Whether the node's result shares the storage of its first argument."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    if node.target is aten._unsafe_view.default:
        return True
    if node.target in (aten.view.dtype, torch.ops.prims.view_of_dtype.default):
        return False  # A bitcast gives a tensor of its own.
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def is_input(node: Node) -> bool:
    """Whether it is an input of the graph, as that came or after a `copy_` into it."""
    while node.target is aten.copy_.default:
        node = node.args[0]
    return node.op == "placeholder"


def base_of(node: Node, within: Container[Node]) -> Node:
    """Follows views back, as long as they are `within` a set of nodes."""
    while node in within and is_view(node):
        node = node.args[0]
    return node


def _shares_storage(node: Node) -> bool:
    """With its first argument, if PyTorch runs it."""
    return is_view(node) or node.target is aten.view.dtype


def owner_of(node: Node) -> Node:
    """The node that first had this one's storage."""
    while _shares_storage(node) or node.target is aten.copy_.default:
        node = node.args[0]
    return node


def readers(node: Node, but: Node | None = None) -> Iterator[Node]:
    """The users of the node and of its views."""
    for user in node.users.keys() - {but}:
        yield user
        if _shares_storage(user) and user.args[0] is node:
            yield from readers(user, but)


def hint(size: Any) -> int:
    """The value that a size has in the call being compiled. Asking adds no guard.

    For one that depends on data it is a guess, which may sway speed but must not sway values.
    """
    if not isinstance(size, torch.SymInt):
        return size
    return size.node.hint if size.node.has_hint() else hint_of(size.node.expr, size.node.shape_env)


def hint_of(expr: sympy.Expr, shape_env: Any) -> int:
    guesses = {}
    for symbol in free_unbacked_symbols(expr):
        bounds = shape_env.bound_sympy(symbol)
        guesses[symbol] = sympy.sympify(max(min(_TYPICAL_SIZE, bounds.upper), bounds.lower))
    # PyTorch 2.11 has only the second, which later releases deprecate.
    evaluate = getattr(shape_env, "optimization_hint", None) or shape_env.size_hint
    return int(evaluate(expr.xreplace(guesses)))


def depends_on_data(value: Any) -> bool:
    leaves = [x for x in tree_leaves(value) if isinstance(x, torch.Tensor | torch.SymInt)]
    return bool(free_unbacked_symbols(leaves))


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes, from the outermost in memory to the innermost."""
    return sorted(range(tensor.ndim), key=lambda axis: -hint(tensor.stride(axis)))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill a block of memory, in any order."""
    block = 1
    for axis in reversed(memory_order(tensor)):
        if statically_known_true(tensor.size(axis) == 1):
            continue
        if not statically_known_true(tensor.stride(axis) == block):
            return False
        block = block * tensor.size(axis)
    return True


def is_broadcast(tensor: torch.Tensor) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return any(statically_known_true(stride == 0) and hint(size) != 1 for size, stride in axes)


def may_overlap(tensor: torch.Tensor) -> bool:
    """Whether two elements may share a place in memory."""
    reach = 0
    for axis in reversed(memory_order(tensor)):
        size, stride = hint(tensor.size(axis)), hint(tensor.stride(axis))
        if size > 1 and stride <= reach:
            return True
        reach += max(size - 1, 0) * stride
    return False


def needs_real_storage(node: Node) -> bool:
    """Whether the node copies a storage whose layout shows in values, which the IR can't follow.

    A write into overlapping elements changes several, and `as_strided` sees between elements.
    """
    if not _copies_storage(node):
        return False
    result = example(node)
    is_whole = result.untyped_storage().nbytes() == result.numel() * result.itemsize
    return may_overlap(result) or (not statically_known_true(is_whole) and _is_restrided(node))


def _copies_storage(node: Node) -> bool:
    return node.target in VIEW_SCATTERS or node.target is aten.copy.default


def _is_restrided(node: Node) -> bool:
    """Whether its storage, or a later copy of that, is addressed by strides and an offset."""
    for op in (aten.as_strided.default, aten.as_strided_scatter.default):
        for heir in node.graph.find_nodes(op="call_function", target=op, sort=False):
            while heir is not node and (is_view(heir) or _copies_storage(heir)):
                heir = heir.args[0]
            if heir is node:
                return True
    return False


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """At run time: some of PyTorch's ops lay out a result otherwise than tracing predicts."""
    if tensor.stride() == strides or tensor.numel() == 0:
        return tensor
    if all(
        a == b or n == 1 for a, b, n in zip(tensor.stride(), strides, tensor.shape, strict=True)
    ):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def span(shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    """How many places lie from the first element to the last, if there are any elements."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """At run time: a copy with the same strides, even if those overlap or leave gaps."""
    length = span(tensor.shape, tensor.stride()) if tensor.numel() else 0
    memory = reinterpret(tensor, (length,), (1,), 0).clone()
    return reinterpret(memory, tuple(tensor.shape), tensor.stride(), 0)


# (base, sizes, strides, offset from the base's). Autograd does not see the result as a view.
reinterpret = torch._C._dynamo.guards._reinterpret_tensor
