"""What `aot_compile` saves and loads."""

import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.aot_compile_types import GraphModuleSerializableCallable, SerializableCallable

from sluice._native import InputError
from sluice.backend.artifacts import Kernels, restore_kernels

_VERSION = 1


class SavedFunction(SerializableCallable):
    """Loading lowers Dynamo's graph again, and finds its kernels built."""

    def __init__(
        self,
        module: torch.fx.GraphModule,
        function: Callable[..., Any],
        settings: dict[str, Any],
        kernels: Kernels,
    ) -> None:
        self._module, self._function = module, function
        self._settings, self._kernels = settings, kernels

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "SavedFunction") -> bytes:
        plain = GraphModuleSerializableCallable(fn._module)
        graph = plain.serialize_compile_artifacts(plain)
        return pickle.dumps((_VERSION, graph, fn._settings, fn._kernels))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "SavedFunction":
        version, *parts = pickle.loads(data)
        if version > _VERSION:
            raise InputError(f"a newer Sluice saved this function, in version {version}")
        graph, settings, kernels = parts
        for binary, names in kernels.items():
            restore_kernels(binary, names)
        module = GraphModuleSerializableCallable.deserialize_compile_artifacts(graph).graph_module
        return cls(module, torch.compile(module, backend="sluice", **settings), settings, kernels)
