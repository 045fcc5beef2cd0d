"""Ops that rearrange elements."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from sluice._native import graph as ir
from sluice.backend.aten.context import (
    Context,
    Operand,
    Value,
    at_least_1d,
    converts,
    fit,
    require,
    scalar,
    where,
)
from sluice.backend.layouts import base_of, depends_on_data, example, hint, is_dense, memory_order
from sluice.backend.symbols import Size
from sluice.backend.updates import updates_input


@converts("""view.default _unsafe_view _reshape_alias squeeze unsqueeze alias detach lift_fresh
    prims.view_of prims.squeeze prims.collapse_view prims.split_dim prims.reshape""")
def reshape(cx: Context, x: Value, *_: Any) -> Value:
    return ir.reshape(x, cx.shape)


@converts("expand")
def expand(cx: Context, x: Value, *_: Any, **__: Any) -> Value:
    return fit(x, cx.shape)


@converts("prims.broadcast_in_dim")
def broadcast_in_dim(cx: Context, x: Value, shape: list[Size], axes: list[int]) -> Value:
    sizes = dict(zip(axes, x.shape, strict=True))
    return fit(ir.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), cx.shape)


@converts("permute prims.transpose")
def permute(cx: Context, x: Value, axes: list[int]) -> Value:
    return ir.permute(x, axes)


@converts("t transpose.int")
def transpose(cx: Context, x: Value, a: int = 0, b: int = -1) -> Value:
    return ir.transpose(at_least_1d(x), a, b)


def _position(index: Size | None, example_index: Any, size: Size) -> Size:
    """An index that may count from the end. Tracing has guarded the sign of a symbolic one."""
    if index is None:
        return 0
    require(not depends_on_data(example_index) or statically_known_true(example_index >= 0))
    return index + size if hint(example_index) < 0 else index


def _slice_start(cx: Context, position: int, start: Size | None, size: Size) -> Size:
    if start is None:
        return 0
    return ir.min_size(ir.max_size(_position(start, cx.example_argument(position), size), 0), size)


@converts("slice.Tensor")
def slice_of(
    cx: Context, x: Value, axis: int = 0, start: Size = None, end: Size = None, step: int = 1
) -> Value:
    size, first = cx.example_argument(0).size(axis), 0
    if start is not None:
        first = _position(start, traced := cx.example_argument(2), x.shape[axis])
        if depends_on_data(size) and hint(traced) < 0:
            first = ir.max_size(first, 0)
        elif hint(traced) < -hint(size):
            first = 0
    return ir.slice(x, axis, first, cx.shape[axis], step)


@converts("select.int")
def select(cx: Context, x: Value, axis: int, index: Size) -> Value:
    first = _position(index, cx.example_argument(2), x.shape[axis])
    return ir.reshape(ir.slice(x, axis, first, 1), cx.shape)


@converts("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes")
def split(cx: Context, x: Value, sizes: Any, axis: int = 0) -> list[Value]:
    parts, start = [], 0
    for index in range(len(example(cx.node))):
        length = cx.result_shape(index)[axis]
        parts.append(ir.slice(x, axis, start, length))
        start = start + length
    return parts


@converts("unbind.int")
def unbind(cx: Context, x: Value, axis: int = 0) -> list[Value]:
    return [ir.slice(x, axis, index, 1) for index in range(len(example(cx.node)))]


@converts("flip prims.rev")
def flip(cx: Context, x: Value, axes: list[int]) -> Value:
    for axis in axes:
        x = ir.flip(at_least_1d(x), axis)
    return x


@converts("unfold")
def unfold(cx: Context, x: Value, axis: int, size: Size, step: int) -> Value:
    return ir.unfold(x, axis, size, step, 1) if x.rank else fit(x, cx.shape)


def _diagonal_indexing(
    cx: Context, shape: list[Size], offset: int = 0, first: int = 0, second: int = 1
) -> tuple[list[Value], list[int]]:
    """For a diagonal of `shape`: the index operands, and the axes that its matrix follows."""
    rank = len(shape) + 1
    along = cx.graph.iota(shape, -1)
    starts = {first % rank: ir.max_size(-offset, 0), second % rank: ir.max_size(offset, 0)}
    others = iter(range(rank))
    follows = [-1 if axis in starts else next(others) for axis in range(rank)]
    return [along + starts[axis] for axis in sorted(starts)], follows


@converts("diagonal.default")
def diagonal(cx: Context, x: Value, *which: int) -> Value:
    return ir.gather(x, *_diagonal_indexing(cx, cx.shape, *which), cx.shape)


@converts("diagonal_scatter")
def diagonal_scatter(cx: Context, x: Value, part: Value, *which: int) -> Value:
    return ir.scatter(x, ir.cast(part, x.dtype), *_diagonal_indexing(cx, part.shape, *which), None)


@converts("repeat")
def repeat(cx: Context, x: Value, counts: list[Size]) -> Value:
    shape = [1] * (len(counts) - x.rank) + x.shape
    spaced = ir.reshape(x, [n for size in shape for n in (1, size)])
    tiled = ir.broadcast_to(spaced, [n for pair in zip(counts, shape, strict=True) for n in pair])
    return ir.reshape(tiled, cx.shape)


@converts("cat.default prims.cat")
def cat(cx: Context, tensors: list[Value], axis: int = 0) -> Value:
    parts = []
    for x in tensors:
        if x.shape != [0]:  # PyTorch skips these, whatever the rank of the others.
            shape = list(cx.shape)
            shape[axis] = x.shape[axis]
            parts.append(cx.tensor(x, shape=shape))
    return ir.concat(parts, axis) if parts else cx.tensor(0)


@converts("constant_pad_nd")
def constant_pad(cx: Context, x: Value, amounts: list[Size], value: Operand = 0) -> Value:
    amounts = [*amounts, *[0] * (2 * x.rank - len(amounts))]
    return ir.pad(x, amounts[-2::-2], amounts[::-2], scalar(value, x.dtype))


def _replace_slice(cx: Context, x: Value, part: Value, axis: int, start: Size, step: int) -> Value:
    length = part.shape[axis]
    if length == 0:
        return x
    shape = list(x.shape)
    shape[axis] = length
    part = cx.tensor(part, shape=shape)
    if updates_input(cx.node):
        return ir.scatter_along(x, part, cx.graph.iota(shape, axis) * step + start, axis, None)
    # Element-wise, it fuses with its neighbours.
    offset = cx.graph.iota([x.shape[axis]], 0) - start
    inside = (offset >= 0) & (offset < length * step)
    if length == 1:
        inside, spread = offset.eq(0), part
    elif step == 1:
        before, after = [0] * x.rank, [0] * x.rank
        before[axis], after[axis] = start, x.shape[axis] - start - length
        spread = ir.pad(part, before, after, 0)
    else:
        inside = inside & (offset % step).eq(0)
        spread = ir.take(part, where(inside, offset / step, 0), axis)
    return where(ir.broadcast_along(inside, x.shape, axis), spread, x)


@converts("slice_scatter")
def slice_scatter(
    cx: Context,
    x: Value,
    part: Value,
    axis: int = 0,
    start: Size = None,
    end: Size = None,
    step: int = 1,
) -> Value:
    return _replace_slice(cx, x, part, axis, _slice_start(cx, 3, start, x.shape[axis]), step)


@converts("select_scatter")
def select_scatter(cx: Context, x: Value, part: Value, axis: int, index: Size) -> Value:
    start = _position(index, cx.example_argument(3), x.shape[axis])
    return _replace_slice(cx, x, ir.unsqueeze(part, axis), axis, start, 1)


def _storage_and_offsets(
    cx: Context, shape: list[Size], strides: list[Size], position: int
) -> tuple[Value, Value, Any]:
    """For `as_strided`: the first argument's storage as a vector, where the view lies in it, and
    the tensor that owns the storage. `position` is that of the view's sizes among the arguments."""
    base = base_of(cx.node.args[0], cx.region.values)
    owner = example(base)
    given: Any = torch.fx.map_arg(cx.node.args[position:], example)
    require(not depends_on_data([owner, given]))
    sizes, steps = given[:2]
    offset = given[2] if len(given) > 2 else None
    if offset is None:
        offset = cx.example_argument(0).storage_offset()
    offset = offset - owner.storage_offset()
    last = hint(offset) + sum(
        (hint(n) - 1) * hint(step) for n, step in zip(sizes, steps, strict=True)
    )
    require(is_dense(owner) and hint(offset) >= 0 and last < hint(owner.numel()))

    in_order = ir.permute(cx.region.operand(base), memory_order(owner))
    offsets = cx.tensor(cx.region.symbols.size(offset), "int64", shape)
    for axis, stride in enumerate(strides):
        offsets = offsets + cx.graph.iota(shape, axis) * stride
    return ir.reshape(in_order, [cx.region.symbols.size(owner.numel())]), offsets, base


@converts("as_strided prims.as_strided")
def as_strided(cx: Context, x: Value, shape: list[Size], strides: list[Size], *_: Any) -> Value:
    storage, offsets, _base = _storage_and_offsets(cx, cx.shape, strides, 1)
    return ir.take(storage, offsets, 0)


@converts("as_strided_scatter")
def as_strided_scatter(
    cx: Context, x: Value, part: Value, shape: list[Size], strides: list[Size], *_: Any
) -> Value:
    storage, offsets, base = _storage_and_offsets(cx, shape, strides, 2)
    require(base is cx.node.args[0])
    order = memory_order(example(base))
    changed = ir.scatter(storage, cx.tensor(part, shape=shape), [offsets], [-1], None)
    in_order = ir.reshape(changed, [x.shape[axis] for axis in order])
    return ir.permute(in_order, [order.index(axis) for axis in range(x.rank)])
