"""Compiles ONNX models to command queues for an NPU, as `sluice compile` does."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from sluice._native import npu as _native
from sluice._npy import as_npy_files
from sluice.simulator import Simulator

__all__ = ["CmdqArtifact", "OfflineCompiler", "Simulator"]

Path = str | os.PathLike[str]
Config = Path | Mapping[str, Any]


class CmdqArtifact:
    """A compiled model. Each stage is what `--dump` writes, parsed; of a decoder, its prefill's."""

    def __init__(self, native: Any) -> None:
        self._native = native

    @property
    def cmdq(self) -> dict[str, Any]:
        return json.loads(self._native.cmdq())

    @property
    def ir(self) -> dict[str, Any]:
        return json.loads(self._native.ir())

    @property
    def tile_graph(self) -> dict[str, Any]:
        return json.loads(self._native.tile_graph())

    @property
    def spm_allocation(self) -> dict[str, Any]:
        return json.loads(self._native.spm_allocation())

    @property
    def schedule(self) -> dict[str, Any]:
        return json.loads(self._native.schedule())

    @property
    def computes_values(self) -> bool:
        """False if, for want of calibration data, the queue is good for timing only."""
        return self._native.computes_values()

    def save(self, folder: Path, dump: bool = False) -> None:
        """Writes the folder that `Simulator` and `sluice simulate` run."""
        self._native.save(folder, dump)


class OfflineCompiler:
    @staticmethod
    def compile(
        model: Any,
        hw_config: Config = "edge",
        qconfig: Config = "w8a8",
        *,
        calibration: Mapping[str, ArrayLike] | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        dims: Mapping[str, int] | None = None,
        constants: Mapping[str, ArrayLike] | None = None,
        optimization: int = 1,
        profile: Path | None = None,
        context: int | None = None,
        prefill: int | None = None,
        seed: int = 0,
        search_seconds: float | None = None,
        host: bool = True,
    ) -> CmdqArtifact:
        """`model` is a path, a ModelProto or its bytes.

        Each config is a preset's name, a path, or a file's contents as a dict. The other arguments
        are the flags of `sluice compile`; `host=False` is --no-host.
        """
        options = _native.CompileOptions()
        options.set_arrays(as_npy_files(calibration or {}), as_npy_files(constants or {}))
        options.shapes = {name: list(shape) for name, shape in (shapes or {}).items()}
        options.dims = dict(dims or {})
        options.optimization, options.host = optimization, host
        options.context, options.prefill, options.seed = context, prefill, seed
        if profile is not None:
            options.profile = profile
        if search_seconds is not None:
            options.search_seconds = search_seconds
        return CmdqArtifact(_native.compile(*map(_as_source, (model, hw_config, qconfig)), options))


def _as_source(value: Any) -> Any:
    if isinstance(value, Mapping):
        value = json.dumps(dict(value), default=lambda number: number.tolist()).encode()
    elif hasattr(value, "SerializeToString"):
        value = value.SerializeToString()
    return _native.Source.in_memory(value) if isinstance(value, bytes) else _native.Source(value)
