"""Carries compiled kernels to another process, as among PyTorch's cache artifacts."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

from sluice._native import InputError, runtime

Kernels = dict[bytes, list[str]]  # A binary, and its names in the kernel cache.

_CACHED_NAME = re.compile(r"[0-9a-f]{16}/\w+\.(so|cubin|winner)")
_used: list[Path] = []


def _used_files() -> list[Path]:
    _used.extend(runtime.used_cache_files(len(_used)))
    return _used


@contextmanager
def collecting_kernels() -> Iterator[Kernels]:
    """Afterwards, what it gave holds the kernels that were built or loaded meanwhile."""
    kernels: Kernels = {}
    before = len(_used_files())
    yield kernels
    contents: dict[int, bytes] = {}  # By inode, since one library has a link for each kernel.
    for path in dict.fromkeys(_used_files()[before:]):
        inode = path.stat().st_ino
        if inode not in contents:
            contents[inode] = path.read_bytes()
        kernels.setdefault(contents[inode], []).append(f"{path.parent.name}/{path.name}")


def record_kernels(kernels: Kernels) -> None:
    """For `torch.compiler.save_cache_artifacts`."""
    for binary, names in kernels.items():
        CacheArtifactManager.record_artifact(KernelArtifact.type(), " ".join(names), binary)


def restore_kernels(binary: bytes, names: list[str]) -> None:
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
        restore_kernels(self.content, self.key.split())

    @staticmethod
    def type() -> str:
        return "sluice"
