"""Element-wise ops, with PyTorch's type promotion."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from sluice._native import graph as ir
from sluice.backend.aten.context import (
    HALVES,
    Context,
    Operand,
    Value,
    apply,
    converts,
    is_float,
    require,
    where,
    widen,
)
from sluice.backend.layouts import DTYPE_NAMES

# The ops that take a scalar beside halves as a float32. Eager rounds it first for any other.
_SCALING_OPS = {"mul", "div", "true_divide", "floor_divide"}
_WIDE_SCALAR_OPS = {"cpu": _SCALING_OPS, "cuda": {*_SCALING_OPS, "add", "sub"}}


def promoted(cx: Context, *operands: Operand) -> list[Value]:
    """In the result's type, or all in float32 where eager doesn't round a scalar to a half."""
    dtypes = [
        "float32" if _stays_wide(cx, position, x) else cx.dtype
        for position, x in enumerate(operands)
    ]
    values = list(map(cx.tensor, operands, dtypes))
    return list(map(widen, values)) if "float32" in dtypes else values


def _stays_wide(cx: Context, position: int, x: Operand) -> bool:
    device, op = cx.region.device.type, cx.node.target.overloadpacket.__name__
    if cx.dtype not in HALVES or _fits_half(x, cx.dtype) or op not in _WIDE_SCALAR_OPS[device]:
        return False
    if device == "cpu":
        return position == 1
    # On a GPU it must be an argument of the kernel, so it must come from the host.
    return position > 1 or not getattr(cx.example_argument(position), "is_cuda", False)


def _fits_half(x: Operand, dtype: str) -> bool:
    if isinstance(x, ir.Value):
        return x.rank > 0 or x.dtype == dtype
    if not isinstance(x, int | float):
        return False
    fraction, exponent = math.frexp(x)
    return not math.isfinite(x) or (abs(exponent) < 14 and (fraction * 256).is_integer())


def define(names: str, formula: Callable[..., Value]) -> None:
    """An op that is one step, in the type of its result."""
    converts(names)(lambda cx, *operands: formula(*promoted(cx, *operands)))


def define_wide(names: str, formula: Callable[..., Value]) -> None:
    """An op of several steps, which rounds a half only at the end."""
    converts(names)(lambda cx, *operands: formula(*map(widen, promoted(cx, *operands))))


def define_test(names: str, formula: Callable[..., Value]) -> None:
    """An op that gives bool, from operands in their common type."""

    @converts(names)
    def convert(cx: Context, *operands: Operand) -> Value:
        examples = map(cx.example_argument, range(len(operands)))
        kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
        dtype = DTYPE_NAMES[elementwise_dtypes(*examples, type_promotion_kind=kind)[1]]
        return formula(*(cx.tensor(x, dtype) for x in operands))


def _rounding(op: str, x: Value) -> Value:
    return apply(op, x) if is_float(x.dtype) else x


def _times(a: Value, b: Value) -> Value:
    return a & b if a.dtype == "bool" else a * b


def _sign(x: Value) -> Value:
    return x if x.dtype == "bool" else ir.cast(x > 0, x.dtype) - ir.cast(x < 0, x.dtype)


def _sign_bit(x: Value) -> Value:
    return ir.bitcast(x, "int" + x.dtype[-2:]) < 0 if is_float(x.dtype) else x < 0


def _is_infinite(x: Value) -> Value:
    return apply("abs", x).eq(math.inf) if is_float(x.dtype) else x.ne(x)


def _hypot(a: Value, b: Value) -> Value:
    a, b = apply("abs", a), apply("abs", b)
    large, small = a.maximum(b), a.minimum(b)
    length = large * apply("sqrt", 1 + (small / large) * (small / large))
    return where(a.eq(math.inf) | b.eq(math.inf), math.inf, where(large.eq(0), 0, length))


_SAME_NAMES = """abs neg sqrt rsqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh
    cosh tanh asinh acosh atanh erf erfc lgamma atan2 maximum minimum relu sigmoid silu"""
for _name in _SAME_NAMES.split():
    define(_name, partial(apply, _name))
for _name in ("floor", "ceil", "trunc"):
    define(_name, partial(_rounding, _name))

define("round.default", partial(_rounding, "round"))
define("mul prims.mul", _times)
define("reciprocal", lambda x: 1 / x)
define("floor_divide", lambda a, b: a // b)
define("sign sgn", _sign)
define("clamp_min", Value.maximum)
define("clamp_max", Value.minimum)
define("fmax", lambda a, b: where(b.ne(b) | (a > b), a, b))
define("fmin", lambda a, b: where(b.ne(b) | (a < b), a, b))
define("copysign", lambda a, b: where(_sign_bit(a).ne(_sign_bit(b)), -a, a))
define("bitwise_not logical_not", lambda x: ~x)
define("bitwise_and logical_and", lambda a, b: a & b)
define("bitwise_or logical_or", lambda a, b: a | b)
define("bitwise_xor logical_xor", lambda a, b: a ^ b)
define("bitwise_left_shift __lshift__", partial(apply, "shift_left"))
define("bitwise_right_shift __rshift__", partial(apply, "shift_right"))
define_wide("exp2", lambda x: apply("pow", ir.full_like(x, 2), x))
define_wide("hypot", _hypot)
define_test("eq", Value.eq)
define_test("ne", Value.ne)
define_test("lt", lambda a, b: a < b)
define_test("le", lambda a, b: a <= b)
define_test("gt", lambda a, b: a > b)
define_test("ge", lambda a, b: a >= b)
define_test("isnan", lambda x: x.ne(x))
define_test("isinf", _is_infinite)
define_test("signbit", _sign_bit)


@converts("remainder fmod")
def remainder(cx: Context, a: Operand, b: Operand) -> Value:
    op = "rem" if cx.node.target.overloadpacket is torch.ops.aten.fmod else "mod"
    return apply(op, *promoted(cx, a, b))


def _scaled_pair(cx: Context, a: Operand, b: Operand, alpha: Operand) -> list[Value]:
    if alpha == 1:
        return promoted(cx, a, b)
    a, b, alpha = map(widen, promoted(cx, a, b, alpha))
    return [a, _times(b, alpha)]


@converts("add prims.add")
def add(cx: Context, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    a, b = _scaled_pair(cx, a, b, alpha)
    return a | b if cx.dtype == "bool" else a + b


@converts("sub prims.sub")
def sub(cx: Context, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    a, b = _scaled_pair(cx, a, b, alpha)
    return a - b


@converts("div true_divide prims.div")
def div(cx: Context, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    a, b = promoted(cx, a, b)
    if rounding_mode == "floor":
        return a // b
    return _rounding("trunc", ir.cast(a / b, cx.dtype)) if rounding_mode else a / b


# The powers that eager works out without `pow` too.
_POWERS: dict[float, Callable[[Value], Value]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: partial(apply, "sqrt"),
    -0.5: partial(apply, "rsqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@converts("pow")
def power(cx: Context, base: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, int | float) and exponent in _POWERS:
        return _POWERS[exponent](widen(cx.tensor(base)))
    return apply("pow", *promoted(cx, base, exponent))


@converts("round.decimals")
def round_to_decimals(cx: Context, x: Value, decimals: int) -> Value:
    require(is_float(cx.dtype))
    x, scale = widen(x), 10.0 ** abs(decimals)
    return apply("round", x * scale) / scale if decimals >= 0 else apply("round", x / scale) * scale


@converts("clamp")
def clamp(cx: Context, x: Value, min: Operand = None, max: Operand = None) -> Value:
    x = cx.tensor(x)
    x = x if min is None else x.maximum(cx.tensor(min))
    return x if max is None else x.minimum(cx.tensor(max))


@converts("hardtanh")
def hardtanh(cx: Context, x: Value, low: Operand = -1, high: Operand = 1) -> Value:
    return clamp(cx, x, low, high)


@converts("gelu")
def gelu(cx: Context, x: Value, approximate: str = "none") -> Value:
    return apply("gelu_tanh" if approximate == "tanh" else "gelu", x)


@converts("where.self")
def select(cx: Context, condition: Value, then: Operand, otherwise: Operand) -> Value:
    return where(cx.tensor(condition, "bool"), cx.tensor(then), cx.tensor(otherwise))


@converts("_to_copy prims.convert_element_type clone prims.clone lift_fresh_copy detach_copy")
def copy_of(cx: Context, x: Value, *_: Any, **options: Any) -> Value:
    require(not options.get("pin_memory"))
    return x


@converts("copy.default")
def copy(cx: Context, destination: Value, source: Value, non_blocking: bool = False) -> Value:
    return cx.tensor(source)


@converts("view.dtype")
def bitcast(cx: Context, x: Value, dtype: torch.dtype) -> Value:
    return ir.bitcast(x, cx.dtype)
