"""Share one GPU between programs, and compile models for GPUs, CPUs and NPUs."""

from importlib import import_module
from typing import Any

# Loaded on first use, so that the command line and the ONNX runner don't import PyTorch.
_HOME_OF = {
    "__version__": "_native",
    "Error": "_native",
    "Pointwise": "loops",
    "Reduction": "loops",
    "TensorBox": "loops",
    "ops": "loops",
    "InputError": "_native",
    "UnsupportedError": "_native",
    "explain": "backend.explain",
    "register_lowering": "backend.lowerings",
    "client": "share",
}
_SUBMODULES = ("export", "npu", "onnx", "simulator", "stablehlo")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOME_OF:
        return getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOME_OF, *_SUBMODULES]
