"""Runs ONNX models, behind the interface of `onnx.backend.base`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx.backend import base

from sluice import _native

Model: TypeAlias = onnx.ModelProto | bytes | str | os.PathLike
Inputs = Mapping[str, Any] | Sequence[Any] | np.ndarray


def _flatten(value: Any) -> tuple[str, tuple[int, ...], np.ndarray]:
    array = np.asarray(value)
    if array.dtype.hasobject:
        raise _native.InputError("an input holds Python objects, not numbers")
    array = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
    return array.dtype.name, array.shape, array.reshape(-1).view(np.uint8)


def _unflatten(dtype: str, shape: list[int], data: np.ndarray) -> np.ndarray:
    return data.view(dtype).reshape(shape)


def compile(
    model: str | os.PathLike,
    folder: str | os.PathLike,
    target: str = "cpu",
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    constants: Mapping[str, Any] | None = None,
    example: Mapping[str, Any] | None = None,
) -> None:
    """Writes a folder that `Backend.prepare` runs with no compiler, as `sluice compile` does."""
    tensors = [{k: _flatten(v) for k, v in (given or {}).items()} for given in (constants, example)]
    sizes = {name: list(shape) for name, shape in (shapes or {}).items()}
    _native.onnx.compile(model, folder, target.lower(), sizes, dict(dims or {}), *tensors)


class BackendRep(base.BackendRep):
    """A loaded model. It compiles when it first sees a shape; several threads may run it."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self.input_names: list[str] = session.input_names
        self.output_names: list[str] = session.output_names
        self._outputs = base.namedtupledict("Outputs", self.output_names)

    def run(self, inputs: Inputs, **kwargs: Any) -> tuple[np.ndarray, ...]:
        """Takes arrays by name or in order. The result is indexed by position or by name."""
        outputs = self._session.run(self._by_name(inputs))
        return self._outputs(*(_unflatten(*outputs[name]) for name in self.output_names))

    def describe(self, inputs: Inputs) -> str:
        """The graph IR that runs for these inputs."""
        return self._session.describe(self._by_name(inputs))

    @property
    def compilations(self) -> int:
        return self._session.compilations

    def _by_name(self, inputs: Inputs) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            arrays = [inputs] if isinstance(inputs, np.ndarray | np.generic) else inputs
            if len(arrays) != len(self.input_names):
                raise _native.InputError(
                    f"got {len(arrays)} inputs, but the model takes {self.input_names}"
                )
            inputs = dict(zip(self.input_names, arrays, strict=True))
        return {name: _flatten(value) for name, value in inputs.items()}


class Backend(base.Backend):
    """Devices are "CPU", "CUDA", "CUDA:N" and "INTERPRETER", which is slow but compiles nothing."""

    @classmethod
    def prepare(
        cls, model: Model, device: str = "", folder: str | os.PathLike = "", **kwargs: Any
    ) -> BackendRep:
        """Takes a ModelProto, its bytes or a path. The first two find external data in `folder`.

        A path may be a compiled folder's. By default the device is its target, or else the CPU.
        """
        if isinstance(model, onnx.ModelProto):
            model = model.SerializeToString()
        session = _native.onnx.Session
        if isinstance(model, bytes):
            return BackendRep(session.from_bytes(model, device.lower(), os.fspath(folder)))
        return BackendRep(session(model, device.lower()))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Sequence[Any],
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[np.ndarray, ...]:
        helper = onnx.helper
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", _native.onnx.NEWEST_OPSET))
        graph = helper.make_graph([node], "node", ports, results)
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), arrays, device)

    @classmethod
    def is_compatible(cls, model: Model, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether its ops and types are supported. `run` may still refuse a rare attribute."""
        try:
            cls.prepare(model, device, **kwargs)
        except _native.UnsupportedError:
            return False
        return True

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            cls.run_node(onnx.helper.make_node("Identity", ["x"], ["y"]), [0.0], device)
        except _native.Error:
            return False
        return True
