"""A compiled graph that runs under PyTorch: its allocator, its streams and its libraries."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, ClassVar

import torch

from sluice import aten_library, loops
from sluice._native import runtime

pass_names = runtime.pass_names
guards = torch._C._dynamo.guards  # Its allocations and views skip the dispatcher.


class Executable:
    """Compiles `graph`. `callees[id]` runs a Call node, or lowers a Custom one."""

    def __init__(
        self,
        graph: Any,
        device: torch.device,
        callees: Sequence[Callable[..., Any]] = (),
        disable: Sequence[str] = (),
        replay: bool = True,
        matmuls: str | None = None,
    ) -> None:
        glue = _Glue(device, callees, matmuls)
        self._gpu = glue.gpu
        with glue.on_device():
            self._native = runtime.compile(graph, *glue.place, glue, list(disable), replay)

    def __call__(self, tensors: list[Any], symbols: Sequence[int] = ()) -> list[Any]:
        """Empties `tensors`, so that each input can be freed after its last use."""
        gpu = self._gpu
        # The graph has its casts and its gradients already.
        if torch._C._is_any_autocast_enabled():
            with torch._C._DisableAutocast():
                return self(tensors, symbols)
        if gpu is None:
            return self._native.run(tensors, symbols, 0)
        if gpu != torch._C._cuda_getDevice():
            with torch.cuda.device(gpu):
                return self(tensors, symbols)
        return self._native.run(tensors, symbols, torch._C._cuda_getCurrentRawStream(gpu))

    @property
    def replays(self) -> int:
        """How many calls were replays of a CUDA graph."""
        return self._native.replays


def explain_graph(
    graph: Any,
    device: torch.device,
    callees: Sequence[Callable[..., Any]] = (),
    disable: Sequence[str] = (),
) -> Any:
    """What the compiler does with `graph`. Nothing is built."""
    glue = _Glue(device, callees)
    with glue.on_device():
        return runtime.explain(graph, *glue.place, glue, list(disable), False)


@cache
def _recording_pool(gpu: int, stream: int) -> Any:
    """Replays on one stream never overlap, so all its CUDA graphs share their memory."""
    return torch.cuda.graph_pool_handle()


class _Glue:
    """What bindings/torch_host.cpp needs of PyTorch."""

    dtypes: ClassVar = loops.DTYPES
    reinterpret = staticmethod(guards._reinterpret_tensor)

    def __init__(
        self,
        device: torch.device,
        callees: Sequence[Callable[..., Any]],
        matmuls: str | None = None,
    ) -> None:
        self.matmuls = matmuls
        self.gpu = None
        self.empty = guards._empty_strided_cpu
        if device.type == "cuda":
            torch.cuda.init()
            self.gpu = torch.cuda.current_device() if device.index is None else device.index
            self.empty = guards._empty_strided_cuda
        self.place = (device.type, self.gpu or 0)
        self._device = device
        self._callees = list(callees)

    def on_device(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.gpu is None else torch.cuda.device(self.gpu)

    def stream(self) -> int:
        return 0 if self.gpu is None else torch._C._cuda_getCurrentRawStream(self.gpu)

    def lower(self, callee: int) -> Callable[..., Any]:
        return loops.on_native_boxes(self._callees[callee], self._device)

    def prepare(
        self, op: str, attributes: dict[str, Any], operands: list[Any], results: list[Any]
    ) -> aten_library.Routine:
        specs = [[aten_library.Spec(*spec) for spec in group] for group in (operands, results)]
        if op == "call":
            return aten_library.host_call(
                self._callees[attributes.pop("id")], specs[1], **attributes
            )
        return aten_library.ROUTINES[op](specs[0], specs[1][0], **attributes)

    def isolate(self, stream: int, capturing: int, work: Callable[[], None]) -> None:
        pool = _recording_pool(self.gpu, stream)
        with torch.cuda.stream(torch.cuda.ExternalStream(capturing)):
            torch._C._cuda_beginAllocateCurrentThreadToPool(self.gpu, pool)
            try:
                work()
            finally:
                torch._C._cuda_endAllocateToPool(self.gpu, pool)
