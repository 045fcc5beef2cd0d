import math
from collections.abc import Callable
from functools import partial

from jaxlib.mlir.dialects import stablehlo

from sluice.stablehlo import layers
from sluice.stablehlo.call import CONVERTERS, Call, converts
from sluice.stablehlo.values import Value, apply


def on_bits(name: str, logical: str) -> Callable[..., Value]:
    """An op that ONNX has no form of for booleans."""
    return lambda *xs: apply(logical if xs[0].dtype == bool else name, *xs)


def remainder(a: Value, b: Value) -> Value:
    quotient = apply("Div", a, b)
    if a.dtype.kind == "f":
        size = apply("Floor", apply("Abs", quotient))
        quotient = apply("Where", apply("Less", quotient, 0), apply("Neg", size), size)
    return apply("Sub", a, apply("Mul", quotient, b))


def with_sign_of(x: Value, size: Value) -> Value:
    return apply("Mul", apply("Sign", x), size)


def atan2(y: Value, x: Value) -> Value:
    angle = apply("Where", apply("Equal", y, 0), 0, apply("Atan", apply("Div", y, x)))
    turn = apply("Where", apply("Less", y, 0), y.scalar(-math.pi), y.scalar(math.pi))
    return apply("Where", apply("Less", x, 0), apply("Add", angle, turn), angle)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{
        name: partial(apply, name.capitalize())
        for name in "abs ceil floor log sign sqrt tan tanh".split()
    },
    **{
        f"chlo.{name}": partial(apply, name.capitalize())
        for name in "acos acosh asin asinh atan atanh cosh erf sinh tan".split()
    },
    "add": on_bits("Add", "Or"),
    "subtract": partial(apply, "Sub"),
    "multiply": on_bits("Mul", "And"),
    "divide": partial(apply, "Div"),
    "maximum": on_bits("Max", "Or"),
    "minimum": on_bits("Min", "And"),
    "and": on_bits("BitwiseAnd", "And"),
    "or": on_bits("BitwiseOr", "Or"),
    "xor": on_bits("BitwiseXor", "Xor"),
    "not": on_bits("BitwiseNot", "Not"),
    "negate": partial(apply, "Neg"),
    "power": partial(apply, "Pow"),
    "exponential": partial(apply, "Exp"),
    "logistic": partial(apply, "Sigmoid"),
    "sine": partial(apply, "Sin"),
    "cosine": partial(apply, "Cos"),
    "round_nearest_even": partial(apply, "Round"),
    "select": partial(apply, "Where"),
    "remainder": remainder,
    "atan2": atan2,
    "rsqrt": lambda x: apply("Div", 1, apply("Sqrt", x)),
    "cbrt": lambda x: with_sign_of(x, apply("Pow", apply("Abs", x), 1 / 3)),
    "log_plus_one": lambda x: apply("Log", apply("Add", x, 1)),
    "exponential_minus_one": lambda x: apply("Sub", apply("Exp", x), 1),
    "round_nearest_afz": lambda x: with_sign_of(
        x, apply("Floor", apply("Add", apply("Abs", x), 0.5))
    ),
    "clamp": lambda low, x, high: apply("Min", apply("Max", x, low), high),
    "is_finite": lambda x: apply("Less", apply("Abs", x), math.inf),
    "chlo.square": lambda x: apply("Mul", x, x),
    "chlo.erfc": lambda x: x.like(layers.erfc(x.graph, x.node), x.frame, x.shape),
}
CONVERTERS.update(dict.fromkeys(FUNCTIONS, lambda call: FUNCTIONS[call.kind](*call.operands)))

COMPARISONS = {"LT": "Less", "LE": "LessOrEqual", "GT": "Greater", "GE": "GreaterOrEqual"}


@converts("compare")
def compare(call: Call) -> Value:
    direction = stablehlo.ComparisonDirectionAttr(call.attribute("comparison_direction")).value
    a, b = (x.cast("int32") if x.dtype == bool else x for x in call.operands)
    result = apply(COMPARISONS.get(direction, "Equal"), a, b)
    return apply("Not", result) if direction == "NE" else result


@converts("convert")
def convert(call: Call) -> Value:
    return call[0].cast(call.dtype)


@converts("batch_norm_inference")
def batch_norm(call: Call) -> Value:
    places = [call.attribute("feature_index").value]
    scale, offset, mean, variance = (x.moved(places, call.shape) for x in call.operands[1:])
    gain = apply(
        "Div", scale, apply("Sqrt", apply("Add", variance, call.attribute("epsilon").value))
    )
    return apply("Add", apply("Mul", call[0], gain), apply("Sub", offset, apply("Mul", mean, gain)))
