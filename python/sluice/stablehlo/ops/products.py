import math

from jaxlib.mlir.dialects import stablehlo

from sluice.stablehlo.call import Call, converts
from sluice.stablehlo.values import Frame, Value, pad

# An operand, its batch axes, those that are summed, and the rest by their axis in the result.
Side = tuple[Value, list[int], list[int], dict[int, int]]


def multiply(left: Side, right: Side, shape: tuple[int, ...]) -> Value:
    # The order is free here, and the compiler looks for weights and for values on the right.
    is_fixed = [side[0].node.data is not None for side in (left, right)]
    if is_fixed == [True, False] or right[0].node.op == "Softmax":
        left, right = right, left
    (a, a_batch, a_summed, rows), (b, b_batch, b_summed, columns) = left, right
    graph, depth = a.graph, math.prod(a.sizes(a_summed))
    rows, columns = ({k: v for k, v in free.items() if shape[k] != 1} for free in (rows, columns))
    batch = [index for index in range(len(a_batch)) if shape[index] != 1]
    spare: list[int | None] = [None] * (2 - len(batch) if a_batch else 0)  # Attention has two.
    outer: Frame = [*spare, *batch]
    outer_sizes = [1 if axis is None else shape[axis] for axis in outer]

    row_sizes, column_sizes = a.sizes([*rows.values()]), b.sizes([*columns.values()])
    m = [math.prod(row_sizes)] if outer or not rows else row_sizes
    n = math.prod(column_sizes)
    first = a.dense([*spare, *(a_batch[i] for i in batch), *rows.values(), *a_summed])
    second = b.dense([*spare, *(b_batch[i] for i in batch), *b_summed, *columns.values()])
    operands = (
        graph.reshape(first, [*outer_sizes, *m, depth]),
        graph.reshape(second, [*outer_sizes, depth, n]),
    )
    product = graph.add("MatMul", operands, [*outer_sizes, *m, n])
    node = graph.reshape(product, [*outer_sizes, *(row_sizes or [1]), *(column_sizes or [1])])
    return a.like(node, [*outer, *(rows or [None]), *(columns or [None])], shape)


@converts("dot_general", "dot")
def dot(call: Call) -> Value:
    a, b = (x.cast(call.dtype) for x in call.operands)
    axes: list[list[int]] = [[], [a.rank - 1], [], [0]]
    if call.kind == "dot_general":
        numbers = stablehlo.DotDimensionNumbers(call.attribute("dot_dimension_numbers"))
        axes = [numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions]
        axes += [numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions]
    places = iter(range(len(axes[0]), len(call.shape)))
    left, right = (
        (x, batch, summed, {next(places): i for i in range(x.rank) if i not in batch + summed})
        for x, batch, summed in ((a, axes[0], axes[1]), (b, axes[2], axes[3]))
    )
    return multiply(left, right, call.shape)


@converts("convolution")
def convolution(call: Call) -> Value:
    numbers = stablehlo.ConvDimensionNumbers(call.attribute("dimension_numbers"))
    x, weights = (each.cast(call.dtype) for each in call.operands)
    spatial, taps = numbers.input_spatial_dimensions, numbers.kernel_spatial_dimensions
    if call.attribute("batch_group_count").value != 1 or not spatial:
        call.refuse("it must have a spatial axis, and no groups in its batch")
    ones, groups = [1] * len(spatial), call.attribute("feature_group_count").value
    strides, gaps, dilations = (
        call.ints(name, ones) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    low, high = zip(*call.ints("padding", [(0, 0)] * len(spatial)), strict=True)
    reversals = call.ints("window_reversal", [False] * len(spatial))
    weights = weights.flipped([axis for axis, flips in zip(taps, reversals, strict=True) if flips])

    frame = [numbers.input_batch_dimension, numbers.input_feature_dimension, *spatial]
    result = [numbers.output_batch_dimension, numbers.output_feature_dimension]
    result += numbers.output_spatial_dimensions
    features = [numbers.kernel_output_feature_dimension, numbers.kernel_input_feature_dimension]
    sizes = [call.shape[axis] for axis in result]

    reaches = [(weights.shape[a] - 1) * step for a, step in zip(taps, dilations, strict=True)]
    crops = [reach - amount for reach, amount in zip(reaches * 2, low + high, strict=True)]
    if gaps != ones and strides == ones and groups == 1 and min(crops) >= 0:
        operands = x.dense(frame), weights.flipped(taps).dense([*features[::-1], *taps])
        node = x.graph.add(
            "ConvTranspose", operands, sizes, strides=gaps, dilations=dilations, pads=crops
        )
        return x.like(node, result, call.shape)

    pads = [*low, *high]
    if gaps != ones or min(pads) < 0:
        by_axis = (
            dict(zip(spatial, each, strict=True)) for each in (low, high, [g - 1 for g in gaps])
        )
        before, after, between = ([each.get(a, 0) for a in range(x.rank)] for each in by_axis)
        x, pads = pad(x, x.scalar(0), before, after, between), [0] * len(pads)
    operands = x.dense(frame), weights.dense([*features, *taps])
    node = x.graph.add(
        "Conv", operands, sizes, strides=strides, dilations=dilations, pads=pads, group=groups
    )
    return x.like(node, result, call.shape)
