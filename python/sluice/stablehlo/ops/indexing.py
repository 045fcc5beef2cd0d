"""Ops that take positions from tensors. StableHLO clamps those that it reads at, and drops writes
that are out of range."""

import math
from collections.abc import Sequence

from jaxlib.mlir.dialects import stablehlo

from sluice.stablehlo.call import Call, converts
from sluice.stablehlo.values import Value, apply, concatenate

SCATTER_REDUCTIONS = {"replace": "none", "add": "add", "multiply": "mul"}
SCATTER_REDUCTIONS |= {"maximum": "max", "minimum": "min"}


def clamped(index: Value, highest: int) -> Value:
    return apply("Min", apply("Max", index.cast("int64"), 0), highest)


def linear(coordinates: Sequence[Value], sizes: Sequence[int]) -> Value:
    place = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=True):
        place = apply("Add", apply("Mul", place, size), coordinate)
    return place


def take(
    x: Value, coordinates: dict[int, Value], places: dict[int, int], shape: Sequence[int]
) -> Value:
    """`coordinates`, of the result's shape, are for some axes of x. Its others go to `places`."""
    indexed, others = list(coordinates), list(places)
    if not indexed:
        return x.moved(places, shape)
    index = linear(list(coordinates.values()), x.sizes(indexed))
    rows = math.prod(x.sizes(indexed))
    table = x.graph.reshape(x.dense(indexed + others), [rows, *x.sizes(others)])
    frame = [axis for axis in range(len(shape)) if axis in index.axes]
    sizes = index.sizes(frame) + x.sizes(others)
    node = x.graph.add("Gather", [table, index.arranged(frame)], sizes)
    return x.like(node, [*frame, *places.values()], shape)


def take_along(x: Value, axis: int, index: Value) -> Value:
    return take(x, {axis: index}, {a: a for a in range(x.rank) if a != axis}, index.shape)


def starts_of(
    indices: Value, vector_axis: int, batch: Sequence[int], shape: Sequence[int]
) -> list[Value]:
    """Each component of the vectors in `indices`, whose other axes are `batch` of `shape`."""
    if vector_axis == indices.rank:
        return [indices.moved(batch, shape)]
    places = [*batch[:vector_axis], None, *batch[vector_axis:]]
    components = range(indices.shape[vector_axis])
    return [indices.sliced(vector_axis, i, i + 1).moved(places, shape) for i in components]


@converts("dynamic_slice")
def dynamic_slice(call: Call) -> Value:
    x, *starts = call.operands
    for axis, size in enumerate(call.shape):
        start = clamped(starts[axis], x.shape[axis] - size)
        if size == x.shape[axis] or start.node.number is not None:
            x = x.sliced(axis, start.node.number or 0, (start.node.number or 0) + size)
        else:
            shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
            x = take_along(x, axis, apply("Add", x.iota(axis, shape), start))
    return x


@converts("dynamic_update_slice")
def dynamic_update_slice(call: Call) -> Value:
    whole, update, *starts = call.operands

    def updated(x: Value, axis: int) -> Value:
        if axis == x.rank:
            return update
        size, total = update.shape[axis], x.shape[axis]
        start = clamped(starts[axis], total - size)
        if size == total or start.node.number is not None:
            first = start.node.number or 0
            middle = updated(x.sliced(axis, first, first + size), axis + 1)
            parts = x.sliced(axis, 0, first), middle, x.sliced(axis, first + size, total)
            return concatenate(parts, axis)
        shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
        middle = updated(take_along(x, axis, apply("Add", x.iota(axis, shape), start)), axis + 1)
        offset = apply("Sub", x.iota(axis, x.shape), start)
        nearest = clamped(offset, size - 1)
        return apply("Where", apply("Equal", offset, nearest), take_along(middle, axis, nearest), x)

    return updated(whole, 0)


@converts("gather")
def gather(call: Call) -> Value:
    numbers = stablehlo.GatherDimensionNumbers(call.attribute("dimension_numbers"))
    x, shape, sizes = call[0], call.shape, call.ints("slice_sizes")
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    kept = (axis for axis in range(x.rank) if axis not in dropped)
    places = dict(zip(kept, numbers.offset_dims, strict=True))
    batch = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]

    coordinates = {}
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for axis, of_indices in pairs:
        coordinates[axis] = x.iota(
            batch[of_indices - (of_indices > numbers.index_vector_dim)], shape
        )
    starts = starts_of(call[1], numbers.index_vector_dim, batch, shape)
    for axis, start in zip(numbers.start_index_map, starts, strict=True):
        if sizes[axis] < x.shape[axis]:
            coordinates[axis] = clamped(start, x.shape[axis] - sizes[axis])
            if (place := places.pop(axis, None)) is not None and sizes[axis] > 1:
                coordinates[axis] = apply("Add", coordinates[axis], x.iota(place, shape))
    for axis in set(range(x.rank)) - set(coordinates):
        x = x.sliced(axis, 0, sizes[axis])
    return take(x, coordinates, places, shape)


@converts("scatter")
def scatter(call: Call) -> Value:
    reduction = SCATTER_REDUCTIONS.get(call.combiner())
    if reduction is None:
        call.refuse("it must set, add, multiply, or take the larger or smaller of two values")
    numbers = stablehlo.ScatterDimensionNumbers(call.attribute("scatter_dimension_numbers"))
    x, indices, updates = call.operands
    shape, window = updates.shape, numbers.update_window_dims
    dropped = {*numbers.inserted_window_dims, *numbers.input_batching_dims}
    places = dict(zip((a for a in range(x.rank) if a not in dropped), window, strict=True))
    batch = [axis for axis in range(updates.rank) if axis not in window]

    zero = x.scalar(0, "int64").moved({}, shape)
    coordinates = [x.iota(places[a], shape) if a in places else zero for a in range(x.rank)]
    pairs = zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    for axis, of_indices in pairs:
        coordinates[axis] = x.iota(
            batch[of_indices - (of_indices > numbers.index_vector_dim)], shape
        )
    fits = x.scalar(True, "bool")
    starts = starts_of(indices.cast("int64"), numbers.index_vector_dim, batch, shape)
    for axis, start in zip(numbers.scattered_dims_to_operand_dims, starts, strict=True):
        highest = x.shape[axis] - (shape[places[axis]] if axis in places else 1)
        fits = apply("And", fits, apply("Equal", start, clamped(start, highest)))
        coordinates[axis] = apply("Add", coordinates[axis], start)

    count = math.prod(x.shape)
    flat, place = x.reshaped([count]), linear(coordinates or [zero], x.shape or [1])
    if (
        fits.node.data is None or not fits.node.data.all()
    ):  # One more element takes what is dropped.
        flat = concatenate([flat, x.scalar(0).moved({}, [1])], 0)
        place = apply("Where", fits, place, count)
    inputs = [
        flat.dense(),
        *(each.reshaped([math.prod(shape)]).dense() for each in (place, updates)),
    ]
    node = x.graph.add("ScatterElements", inputs, flat.shape, reduction=reduction)
    return Value.of(x.graph, node).sliced(0, 0, count).reshaped(x.shape)
