"""Compiles ONNX and StableHLO models to command queues for an NPU, as `sluice compile` does."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

from numpy.typing import ArrayLike

from sluice import stablehlo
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
    def found_qconfig(self) -> dict[str, Any] | None:
        """The widths that `min_cosine` chose."""
        return json.loads(self._native.found_qconfig() or "null")

    @property
    def computes_values(self) -> bool:
        """False if, for want of calibration data, the queue is good for timing only."""
        return self._native.computes_values()

    def save(self, folder: Path, dump: bool = False) -> None:
        """Writes the folder that `Simulator` and `sluice simulate` run."""
        self._native.save(folder, dump)


class Options(TypedDict, total=False):
    """The flags of `sluice compile`; `host=False` is --no-host. None stands for the default."""

    calibration: Mapping[str, ArrayLike] | None
    calibration_method: str
    min_cosine: float | None
    shapes: Mapping[str, Sequence[int]] | None
    dims: Mapping[str, int] | None
    constants: Mapping[str, ArrayLike] | None
    optimization: int
    profile: Path | None
    context: int | None
    prefill: int | None
    seed: int
    search_seconds: float | None
    host: bool


class OfflineCompiler:
    @staticmethod
    def compile(
        model: Any, hw_config: Config = "edge", qconfig: Config = "w8a8", **options: Unpack[Options]
    ) -> CmdqArtifact:
        """`model` is the path of ONNX or StableHLO, a ModelProto, or the bytes of either.

        Each config is a preset's name, a path, or a file's contents as a dict.
        """
        sources = _as_model(model), _as_source(hw_config), _as_source(qconfig)
        return CmdqArtifact(_native.compile(*sources, _as_native(options)))

    @staticmethod
    def compare(
        folder: Path,
        model: Any,
        inputs: Mapping[str, ArrayLike],
        *,
        constants: Mapping[str, ArrayLike] | None = None,
        dims: Mapping[str, int] | None = None,
    ) -> dict[str, Any]:
        """What `sluice compare --json` prints: a folder's error, by layer and by output."""
        options = _as_native({"constants": constants, "dims": dims})
        return json.loads(_native.compare(folder, _as_model(model), as_npy_files(inputs), options))


def _as_model(model: Any) -> Any:
    # Converted here, since the native library could only guess which Python has JAX.
    if isinstance(model, str | os.PathLike) and _native.is_mlir(model):
        model = stablehlo.load(model)
    elif isinstance(model, bytes) and _native.starts_like_mlir(model[:4096]):
        model = stablehlo.to_onnx(model)
    return _as_source(model)


def _as_native(options: Options) -> Any:
    native = _native.CompileOptions()
    arrays = (options.get("calibration"), options.get("constants"))
    native.set_arrays(*(as_npy_files(named or {}) for named in arrays))
    native.shapes = {name: list(shape) for name, shape in (options.get("shapes") or {}).items()}
    native.dims = dict(options.get("dims") or {})
    for key, value in options.items():
        if key not in Options.__annotations__:
            raise TypeError(f"got an unexpected keyword argument '{key}'")
        if value is not None and key not in ("calibration", "constants", "shapes", "dims"):
            setattr(native, key, value)
    return native


def _as_source(value: Any) -> Any:
    if isinstance(value, Mapping):
        value = json.dumps(dict(value), default=lambda number: number.tolist()).encode()
    elif hasattr(value, "SerializeToString"):
        value = value.SerializeToString()
    return _native.Source.in_memory(value) if isinstance(value, bytes) else _native.Source(value)
