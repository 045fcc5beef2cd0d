import re

import numpy as np
from jaxlib.mlir import ir

from sluice.stablehlo import values
from sluice.stablehlo.call import Call, converts
from sluice.stablehlo.values import Value


def bfloat16_elements(text: str) -> np.ndarray:
    """MLIR's bindings give no buffer for them. It prints many as bytes, and few as numbers."""
    listed = text[: text.rindex(":")]
    if listed.startswith('dense<"0x'):
        bits = np.frombuffer(bytes.fromhex(listed.split('"')[1][2:]), "<u2").astype(np.uint32)
    else:
        numbers = re.findall(r"0x\w+|-?\d[\d.]*(?:[eE][-+]?\d+)?", listed)
        bits = np.array(
            [
                int(x, 16) if x.startswith("0x") else (np.float32(x).view("u4") + 0x8000) >> 16
                for x in numbers
            ],
            np.uint32,
        )
    return (bits << 16).view(np.float32)


@converts("constant", "chlo.constant")
def constant(call: Call) -> Value:
    elements = call.attribute("value")
    if not isinstance(elements, ir.DenseElementsAttr):
        call.refuse("its elements are a resource or were left out, and must be inline")
    if elements.is_splat:
        number = np.array(elements.get_splat_value().value)
        return call.constant(number.astype(call.dtype)).moved({}, call.shape)
    is_brain = str(elements.type.element_type) == "bf16"
    array = bfloat16_elements(str(elements)) if is_brain else np.array(elements)
    return call.constant(array.reshape(call.shape).astype(call.dtype, copy=False))


@converts("iota")
def iota(call: Call) -> Value:
    return (
        call.constant(0).iota(call.attribute("iota_dimension").value, call.shape).cast(call.dtype)
    )


@converts("broadcast_in_dim")
def broadcast(call: Call) -> Value:
    return call[0].moved(call.ints("broadcast_dimensions"), call.shape)


@converts("transpose")
def transpose(call: Call) -> Value:
    return call[0].moved(np.argsort(call.ints("permutation")).tolist(), call.shape)


@converts("reshape")
def reshape(call: Call) -> Value:
    return call[0].reshaped(call.shape)


@converts("reverse")
def reverse(call: Call) -> Value:
    return call[0].flipped(call.ints("dimensions"))


@converts("slice")
def slice_(call: Call) -> Value:
    x, bounds = call[0], map(call.ints, ("start_indices", "limit_indices", "strides"))
    for axis, each in enumerate(zip(*bounds, strict=True)):
        x = x.sliced(axis, *each)
    return x


@converts("concatenate")
def concatenate(call: Call) -> Value:
    return values.concatenate(call.operands, call.attribute("dimension").value)


@converts("pad")
def pad(call: Call) -> Value:
    low, high, gaps = map(call.ints, ("edge_padding_low", "edge_padding_high", "interior_padding"))
    return values.pad(call[0], call[1], low, high, gaps)
