"""Compiles cases with each back end, and times them in turns."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from bench.compiler.cases import CASES, Work

# As arguments of torch.compile. `tracing` is compiled only to time what every back end pays.
BACKENDS: dict[str, dict[str, Any] | None] = {
    "eager": None,
    "tracing": {"backend": "aot_eager"},
    "sluice": {"backend": "sluice"},
    "sluice-timed": {"backend": "sluice", "mode": "max-autotune"},
    "inductor": {"backend": "inductor"},
    "reduce-overhead": {"backend": "inductor", "mode": "reduce-overhead"},
    "max-autotune": {"backend": "inductor", "mode": "max-autotune"},
}
# Enough for every back end to have recorded its CUDA graphs.
_WARM_UP_CALLS = 4
# A back end's first call after another's finds the CPU's caches cold, which can double its time.
_TURN_SECONDS = 0.02
_COPIED_BYTES = 2**30  # To find the bandwidth that decoding is held against.


@dataclass
class Result:
    seconds: dict[str, float] = field(default_factory=dict)  # Each by back end.
    first_call_seconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    error: dict[str, float] = field(default_factory=dict)  # Against eager, relative to its norm.
    copy_seconds: float = 0  # To move as many bytes as memory-bound work must, at a copy's rate.
    profile: str = ""


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _timed(step: Callable[[], Any], calls: int = 1, clock: Any = time.perf_counter) -> float:
    start = clock()
    for _ in range(calls):
        step()
    _synchronize()
    return (clock() - start) / calls


def _turn(step: Callable[[], Any], calls: int, clock: Any) -> float:
    times, end = [], time.perf_counter() + _TURN_SECONDS
    while time.perf_counter() < end:
        times.append(_timed(step, calls, clock))
    return statistics.median(times)


def _graph_pools() -> dict[Any, list[dict[str, Any]]]:
    """The allocator's segments in each private pool."""
    pools: dict[Any, list[dict[str, Any]]] = {}
    for segment in torch.cuda.memory_snapshot():
        if any(segment["segment_pool_id"]):
            pools.setdefault(segment["segment_pool_id"], []).append(segment)
    return pools


def _step(work: Work, device: str, settings: dict[str, Any] | None = None) -> Callable[[], Any]:
    def prepare(function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, dynamic=False, **settings) if settings else function

    function = prepare(work.function)
    update = prepare(lambda: work.optimizer.step())

    def infer() -> Any:
        with torch.no_grad():
            return function(*work.inputs)

    def train() -> Any:
        # Or Inductor's CUDA graphs take the optimiser's call for a new step, and free gradients.
        torch.compiler.cudagraph_mark_step_begin()
        work.trained.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = function(*work.inputs)
        loss.backward(work.gradient)
        if work.optimizer:
            update()
        return loss.detach()

    return infer if work.trained is None else train


class Case:
    def __init__(self, name: str, options: Any) -> None:
        device, backends = options.device, options.backends
        self.name = name
        self._device = device
        self._result = Result()
        self._work = CASES[name](device, options.dtype and getattr(torch, options.dtype))
        self._clock = time.process_time if options.cpu_time else time.perf_counter
        self._steps: dict[str, Callable[[], Any]] = {}
        self._pool_owners: dict[Any, str] = {}
        is_model = not self._work.moved_bytes and name != "tiny"
        if is_model and "tracing" in backends:
            self._compile("tracing")  # The first trace of a model also pays for imports.
            torch._dynamo.reset()
        for backend in backends:
            if is_model or backend not in ("tracing", "reduce-overhead", "sluice-timed"):
                self._compile(backend, is_model)
        # Several calls at a time hide the launch and the wait, which a kernel's rate leaves out.
        self._calls = 1 if is_model else 200 if name == "tiny" else 8 if device == "cuda" else 1

    def _compile(self, backend: str, is_model: bool = True) -> None:
        settings = BACKENDS[backend]
        if backend == "max-autotune" and not is_model:  # A CUDA graph would copy a kernel's input.
            settings = {"backend": "inductor", "mode": "max-autotune-no-cudagraphs"}
        step = _step(self._work, self._device, settings)
        self._result.first_call_seconds[backend] = _timed(step)
        if backend != "tracing":
            self._steps[backend] = step
            _timed(step, _WARM_UP_CALLS)
        if self._device == "cuda":
            torch.cuda.empty_cache()
            for pool in _graph_pools():
                self._pool_owners.setdefault(pool, backend)

    def _peak_bytes(self, backend: str) -> int:
        """Its own pools for CUDA graphs count in full, and other back ends' not at all."""
        if self._work.trained is not None:
            self._work.trained.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        pools = _graph_pools()
        self._steps[backend]()
        own = (pool for pool in pools if self._pool_owners.get(pool, backend) == backend)
        return (
            torch.cuda.max_memory_allocated()
            - sum(segment["allocated_size"] for pool in pools.values() for segment in pool)
            + sum(segment["total_size"] for pool in own for segment in pools[pool])
        )

    def measure(self, seconds: float, profile: bool) -> Result:
        result, steps = self._result, dict(self._steps)
        if self._work.trained is None:
            expected = _step(self._work, self._device)().float()
            for backend, step in steps.items():
                result.error[backend] = float((step().float() - expected).norm() / expected.norm())
            del expected
        for _ in range(_WARM_UP_CALLS):
            for step in steps.values():
                _timed(step)
        if least_bytes := self._work.moved_bytes or self._work.read_bytes:
            source = self._work.inputs[0]
            if self._work.read_bytes:
                source = torch.ones(_COPIED_BYTES, dtype=torch.uint8, device=self._device)
            steps["copy"] = partial(torch.empty_like(source).copy_, source)

        samples: dict[str, list[float]] = {backend: [] for backend in steps}
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline or min(map(len, samples.values())) < 3:
            for backend, step in steps.items():
                calls = 8 if backend == "copy" and self._device == "cuda" else self._calls
                samples[backend].append(_turn(step, calls, self._clock))
        result.seconds = {backend: statistics.median(times) for backend, times in samples.items()}
        if least_bytes:
            result.copy_seconds = result.seconds.pop("copy") * least_bytes / (2 * source.nbytes)
            del source, step, steps["copy"]
        if self._device == "cuda" and not self._work.moved_bytes:
            result.peak_bytes = {backend: self._peak_bytes(backend) for backend in steps}
        if profile:
            ours = (name for name in steps if name.startswith("sluice"))
            result.profile = "\n".join(f"{name}\n{_profile(steps[name])}" for name in ours)
        del self._work, self._steps
        return result


def _profile(step: Callable[[], Any]) -> str:
    with torch.profiler.profile() as profiler:
        _timed(step)
    rows = [row for row in profiler.key_averages() if row.device_type.name == "CUDA"]
    rows.sort(key=lambda row: -row.device_time_total)
    lines = [f"{row.device_time_total:9.1f} us {row.count:4} x {row.key[:90]}" for row in rows]
    return "\n".join([f"{sum(row.device_time_total for row in rows):9.1f} us in all", *lines[:40]])


@contextmanager
def prepared(names: list[str], options: Any) -> Iterator[list[Case]]:
    """Compiles with empty caches, once each back end has paid for its imports."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        if options.caches:  # Inductor would reuse code that it made for another number of threads.
            caches = os.path.join(options.caches, f"{torch.get_num_threads()}-threads")
        for variable in ("SLUICE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = os.path.join(caches, variable)
        torch._dynamo.config.recompile_limit = 64
        for backend in {"sluice", "inductor"} & set(options.backends):
            torch.compile(lambda x: x + 1, backend=backend)(torch.ones(8, device=options.device))
        yield [Case(name, options) for name in names]
