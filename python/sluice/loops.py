"""The loop IR, for the functions that `sluice.register_lowering` takes."""

from collections.abc import Callable, Sequence
from functools import partial, reduce, wraps
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from sluice._native import InputError
from sluice._native import loop as native

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
DTYPES = {name: getattr(torch, name) for name in _NAMES.split()}

Size = Any  # An int, or a symbolic size that has an int's arithmetic.
Index = Any  # A size, or a loop variable with sums, multiples, // and % by sizes.

_FLOAT_OPS = """sqrt rsqrt exp expm1 log log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh
    acosh atanh erf erfc lgamma floor ceil trunc round"""
_OTHER_OPS = "neg abs add sub mul pow maximum minimum eq ne lt le"
_RENAMED_OPS = {
    "truncdiv": "div",
    "fmod": "rem",
    "bitwise_left_shift": "shift_left",
    "bitwise_right_shift": "shift_right",
    **{f"bitwise_{name}": name for name in ("and", "or", "xor", "not")},
}


def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _index(index: Index) -> Any:
    return index if isinstance(index, native.Index) else native.Index(index)


class Value:
    """One element, inside an inner function. Arithmetic on it is that of `ops`."""

    def __init__(self, expr: Any) -> None:
        self.expr = expr
        self.dtype = DTYPES[expr.dtype]

    def __bool__(self) -> bool:
        raise InputError("an element is not known while lowering: use ops.where, not if")


def _value(x: Any, dtype: Any) -> Any:
    if isinstance(x, native.Index):
        x = Value(native.index_value(x))
    if isinstance(x, Value):
        return native.cast(x.expr, _name_of(dtype))
    return native.constant(x, _name_of(dtype))


def _common_dtype(operands: Sequence[Any], floating: bool = False) -> Any:
    dtypes = [x.dtype for x in operands if isinstance(x, Value)]
    dtype = reduce(torch.promote_types, dtypes) if dtypes else torch.int64
    if dtype.is_floating_point:
        return dtype
    if floating or any(isinstance(x, float) for x in operands):
        return torch.get_default_dtype()
    counts = any(not isinstance(x, Value | bool) for x in operands)
    return torch.int64 if dtype == torch.bool and counts else dtype


def _apply(op: str, *operands: Any, floating: bool = False) -> Value:
    dtype = _common_dtype(operands, floating)
    return Value(native.apply(op, [_value(x, dtype) for x in operands]))


def _logical(op: str, *operands: Any) -> Value:
    return Value(native.apply(op, [_value(x, torch.bool) for x in operands]))


class _Ops:
    """Scalar operations. Operands promote as PyTorch's do, and may be Python numbers."""

    def __init__(self) -> None:
        table: dict[str, Callable[..., Value]] = {
            **{name: partial(_apply, name, floating=True) for name in _FLOAT_OPS.split()},
            **{name: partial(_apply, name) for name in _OTHER_OPS.split()},
            **{name: partial(_apply, op) for name, op in _RENAMED_OPS.items()},
            **{f"logical_{op}": partial(_logical, op) for op in ("and", "or", "xor", "not")},
            "div": partial(_apply, "div", floating=True),
            "truediv": partial(_apply, "div", floating=True),
            "gt": lambda a, b: _apply("lt", b, a),
            "ge": lambda a, b: _apply("le", b, a),
            "isnan": lambda x: _apply("ne", x, x),
            "square": lambda x: x * x,
            "reciprocal": lambda x: 1 / x,
            "relu": lambda x: _apply("maximum", x, 0),
            "sigmoid": lambda x: _apply(
                "div", 1, _apply("add", 1, _apply("exp", -x, floating=True))
            ),
        }
        vars(self).update(table)

    def __getattr__(self, name: str) -> Callable[..., Value]:
        known = ", ".join(name for name in dir(self) if not name.startswith("_"))
        raise AttributeError(f"ops has no '{name}'; it has {known}")

    def load(self, x: "TensorBox", indices: Sequence[Index]) -> Value:
        return Value(x.box.load([_index(index) for index in indices]))

    def constant(self, value: Any, dtype: Any) -> Value:
        return Value(_value(value, dtype))

    def to_dtype(self, x: Value, dtype: Any) -> Value:
        return Value(_value(x, dtype))

    def index_expr(self, index: Index, dtype: Any) -> Value:
        return Value(_value(index, dtype))

    def indirect_indexing(self, x: Value, size: Size) -> Index:
        """`x` as an index below `size`. One out of range is an error when the kernel runs."""
        return native.indirect(x.expr, size)

    def where(self, condition: Value, then: Any, otherwise: Any) -> Value:
        dtype = _common_dtype([then, otherwise])
        chosen = [_value(then, dtype), _value(otherwise, dtype)]
        return Value(native.apply("where", [_value(condition, torch.bool), *chosen]))

    def masked(self, condition: Value, body: Callable[[], Value], otherwise: Any) -> Value:
        """As `where`, but the loads of `body()` happen only where the condition holds."""
        value = body()
        rest = _value(otherwise, value.dtype)
        return Value(native.masked(_value(condition, torch.bool), value.expr, rest))


ops = _Ops()


def _add_operators() -> None:
    arithmetic = {name: name for name in ("add", "sub", "mul", "truediv", "pow")}
    arithmetic |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
    others = {name: name for name in ("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")}
    for method, name in {**arithmetic, **others, "invert": "bitwise_not"}.items():
        op = getattr(ops, name)
        setattr(Value, f"__{method}__", lambda *operands, op=op: op(*operands))
        if method in arithmetic:
            setattr(Value, f"__r{method}__", lambda self, other, op=op: op(other, self))


_add_operators()


class TensorBox:
    """A tensor during lowering. Nothing is stored for it until `realize()`."""

    def __init__(self, box: Any, device: Any) -> None:
        self.box = box
        self._device = device

    def get_device(self) -> Any:
        return self._device

    def get_dtype(self) -> Any:
        return DTYPES[self.box.dtype]

    def get_size(self) -> list[Size]:
        return self.box.sizes

    def make_loader(self) -> Callable[[Sequence[Index]], Value]:
        return partial(ops.load, self)

    def realize(self) -> None:
        """Computes it once into a buffer, which later loads read."""
        self.box = self.box.realized()


class Pointwise:
    @staticmethod
    def create(
        device: Any, dtype: Any, inner_fn: Callable[[list[Index]], Any], ranges: Sequence[Size]
    ) -> TensorBox:
        """The tensor of shape `ranges` whose element at `indices` is `inner_fn(indices)`."""
        element = _value(inner_fn(native.variables(list(ranges))), dtype)
        return TensorBox(native.Box(list(ranges), element), device)


class Reduction:
    @staticmethod
    def create(
        device: Any,
        dtype: Any,
        inner_fn: Callable[[list[Index], list[Index]], Value],
        ranges: Sequence[Size],
        reduction_ranges: Sequence[Size],
        reduction_type: str,
    ) -> TensorBox:
        """The tensor of shape `ranges` that reduces `inner_fn(indices, reduction_indices)`."""
        known = ("sum", "prod", "max", "min", "argmax", "argmin", "any")
        if reduction_type not in known:
            raise InputError(f"reduction_type is '{reduction_type}', not one of {', '.join(known)}")
        sizes = [*ranges, *reduction_ranges]
        indices = native.variables(sizes)
        term = inner_fn(indices[: len(ranges)], indices[len(ranges) :])
        held = torch.bool if reduction_type == "any" else dtype
        element = term.expr if reduction_type.startswith("arg") else _value(term, held)
        reducer = "max" if reduction_type == "any" else reduction_type
        result = TensorBox(native.Box(sizes, element).reduced(reducer, len(ranges)), device)
        return _converted(result, dtype, ranges)


def _converted(x: TensorBox, dtype: Any, sizes: Sequence[Size]) -> TensorBox:
    own = x.get_size()

    def element(indices: list[Index]) -> Value:
        aligned = zip(indices[len(sizes) - len(own) :], own, strict=True)
        return ops.load(x, [0 if size == 1 else index for index, size in aligned])

    return Pointwise.create(x.get_device(), dtype, element, sizes)


def _broadcast_sizes(boxes: Sequence[TensorBox]) -> list[Size]:
    sizes: list[Size] = [1] * max(len(x.get_size()) for x in boxes)
    for x in boxes:
        for axis, size in enumerate(x.get_size(), len(sizes) - len(x.get_size())):
            if size != 1:
                sizes[axis] = size
    return sizes


def _promoted_dtype(arguments: Sequence[Any], kind: Any) -> Any:
    stand_ins = [
        torch.empty([1] * len(x.get_size()), dtype=x.get_dtype(), device="meta")
        if isinstance(x, TensorBox)
        else x
        for x in arguments
        if isinstance(x, TensorBox | bool | int | float)
    ]
    # A comparison's result is bool, but its operands promote as usual.
    kinds = torch._prims_common.ELEMENTWISE_TYPE_PROMOTION_KIND
    kind = kinds.DEFAULT if kind == kinds.ALWAYS_BOOL else kind
    return torch._prims_common.elementwise_dtypes(*stand_ins, type_promotion_kind=kind)[1]


def wrap(lowering: Callable[..., Any], broadcast: bool, type_promotion_kind: Any) -> Any:
    """`lowering`, with its tensor arguments first given one shape, one dtype, or both."""

    @wraps(lowering)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        leaves = tree_leaves((args, kwargs))
        boxes = [x for x in leaves if isinstance(x, TensorBox)]
        sizes = _broadcast_sizes(boxes) if broadcast and boxes else None
        promotes = type_promotion_kind is not None and boxes
        dtype = _promoted_dtype(leaves, type_promotion_kind) if promotes else None

        def convert(x: TensorBox) -> TensorBox:
            return _converted(x, dtype or x.get_dtype(), x.get_size() if sizes is None else sizes)

        args, kwargs = tree_map_only(TensorBox, convert, (args, kwargs))
        return lowering(*args, **kwargs)

    return wrapped


def on_native_boxes(lower: Callable[..., Any], device: Any) -> Callable[..., Any]:
    """`lower(operands, sizes)`, as bindings/loops.cpp calls it."""

    def call(boxes: list[Any], sizes: list[Size]) -> Any:
        result = lower([TensorBox(box, device) for box in boxes], sizes)
        if not isinstance(result, TensorBox):
            raise InputError(f"a lowering must return a TensorBox, not {type(result).__name__}")
        return result.box

    return call
