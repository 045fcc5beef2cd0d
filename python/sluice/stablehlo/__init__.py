"""Turns StableHLO, as JAX exports it, into the ONNX that the NPU compiler takes."""

import os
from importlib.util import find_spec
from pathlib import Path

from sluice._native import InputError


def to_onnx(module: bytes | str) -> bytes:
    """A serialized ModelProto for `main` of MLIR text, bytecode or a portable artifact."""
    if not all(map(find_spec, ("jax", "onnx"))):
        raise InputError("reading StableHLO takes jax and onnx: pip install 'sluice-gpu[mlir]'")
    from sluice.stablehlo.module import convert

    return convert(module)


def load(path: str | os.PathLike[str]) -> bytes:
    """The same for a file."""
    try:
        return to_onnx(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from None
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
