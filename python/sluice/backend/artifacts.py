"""Carries compiled kernels to another process, in PyTorch's two ways of doing that."""

import pickle
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.aot_compile_types import GraphModuleSerializableCallable, SerializableCallable
from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

from sluice._native import InputError, runtime

Kernels = dict[bytes, list[str]]  # A binary, and its names in the kernel cache.

_VERSION = 1
_CACHED_NAME = re.compile(r"[0-9a-f]{16}/\w+\.(so|cubin|winner)")


@contextmanager
def collecting_kernels() -> Iterator[Kernels]:
    """Afterwards, what it gave holds the kernels that were built or loaded meanwhile."""
    kernels: Kernels = {}
    before = len(runtime.used_cache_files(0))
    yield kernels
    contents: dict[int, bytes] = {}  # By inode, since one library has a link for each kernel.
    for path in dict.fromkeys(runtime.used_cache_files(before)):
        inode = path.stat().st_ino
        if inode not in contents:
            contents[inode] = path.read_bytes()
        kernels.setdefault(contents[inode], []).append(f"{path.parent.name}/{path.name}")


def record_kernels(kernels: Kernels) -> None:
    """For `torch.compiler.save_cache_artifacts`."""
    for binary, names in kernels.items():
        CacheArtifactManager.record_artifact(KernelArtifact.type(), " ".join(names), binary)


def _restore(binary: bytes, names: list[str]) -> None:
    if not all(map(_CACHED_NAME.fullmatch, names)):
        raise InputError(f"the saved kernels are damaged: one is named {names[0]!r}")
    paths = [runtime.cache_root() / name for name in names]
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=paths[0].parent) as drafts:
        original = Path(drafts, "original")
        original.write_bytes(binary)
        for path in paths:
            Path(drafts, path.name).hardlink_to(original)
            Path(drafts, path.name).replace(path)


@CacheArtifactFactory.register
class KernelArtifact(CacheArtifact):
    def populate_cache(self) -> None:
        _restore(self.content, self.key.split())

    @staticmethod
    def type() -> str:
        return "sluice"


class SavedFunction(SerializableCallable):
    """For `aot_compile`. Loading lowers Dynamo's graph again, and finds its kernels built."""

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
            _restore(binary, names)
        module = GraphModuleSerializableCallable.deserialize_compile_artifacts(graph).graph_module
        return cls(module, torch.compile(module, backend="sluice", **settings), settings, kernels)
