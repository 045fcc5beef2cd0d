"""What `mode` and `options` of `torch.compile` mean to Sluice."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch._inductor

from sluice._native import InputError

_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "lite": {},
    "reduce-overhead": {},
    "max-autotune": {"matmuls": "timed"},
    "max-autotune-no-cudagraphs": {"matmuls": "timed", "cuda_graphs": False},
}


@dataclass(frozen=True)
class Options:
    disable: Sequence[str] = ()  # Names of passes.
    cuda_graphs: bool = True
    fallback_random: bool = False  # Draw the very numbers that eager does, in PyTorch.
    interpret: bool = False  # Run the graph IR in the reference interpreter.
    matmuls: str | None = None  # On a GPU: "library", "auto", "timed" or "generated".

    @property
    def generates_matmuls(self) -> bool:
        return (self.matmuls or os.environ.get("SLUICE_MATMULS")) != "library"

    @classmethod
    def parse(cls, mode: str | None, options: Mapping[str, Any] | None) -> "Options":
        if mode is not None and mode not in _MODES:
            raise InputError(f"unknown mode '{mode}'; the modes are {', '.join(_MODES)}")
        given = {**_MODES[mode or "default"], **(options or {})}
        if "triton.cudagraphs" in given:
            given["cuda_graphs"] = given.pop("triton.cudagraphs")
        if isinstance(given.get("disable"), str):
            given["disable"] = [given["disable"]]

        known = [field.name for field in fields(cls)]
        for name in given.keys() - set(known):
            if name.replace("-", "_") not in torch._inductor.list_options():
                raise InputError(f"unknown option '{name}'; the options are {', '.join(known)}")
            warnings.warn(f"sluice ignores TorchInductor's option '{name}'", stacklevel=1)
        return cls(**{name: given[name] for name in known if name in given})
