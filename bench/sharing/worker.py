"""A process that holds servers or jobs, and runs them as the suite tells it."""

import gc
import multiprocessing
import statistics
import threading
import time
import timeit
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from bench.sharing import traffic, workloads
from bench.sharing.arrivals import REPLY_TOKENS, batch_rate
from bench.sharing.modes import answer_calls

WARM_UP_REQUESTS = 3


class Job(threading.Thread):
    """Runs steps, two ahead of the GPU, and notes when each one ends."""

    def __init__(self, step: workloads.Step, place: AbstractContextManager, warm_up: int) -> None:
        super().__init__(daemon=True)
        self.step, self.place, self.warm_up = step, place, warm_up
        self.is_steady, self.stopping = threading.Event(), threading.Event()
        self.ends: list[float] = []

    def run(self) -> None:
        with self.place:
            marks = [self.mark()]
            marks[0].synchronize()
            origin = time.monotonic()
            while not self.stopping.is_set():
                self.step()
                marks.append(self.mark())
                marks[-2].synchronize()
                if len(marks) > self.warm_up:
                    self.is_steady.set()
            marks[-1].synchronize()
        self.ends = [origin + marks[0].elapsed_time(mark) / 1000 for mark in marks]

    @staticmethod
    def mark() -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def place_for(threads: str | None, priority: str) -> AbstractContextManager:
    """Where a thread's work goes when the server and the job share a process."""
    if threads == "sluice":
        import sluice

        return sluice.client(priority)
    if threads == "streams":
        return torch.cuda.stream(torch.cuda.Stream(priority=-5 if priority == "high" else 0))
    return nullcontext()


class Worker:
    def __init__(self) -> None:
        self.steps: dict[str, workloads.Step] = {}
        self.batcher: Any = None
        self.job: Job | None = None
        self.started: set[str] = set()
        self.starts: dict[str, float] = {}
        self.held: list[torch.Tensor] = []

    def ready(self) -> str:
        import torchvision.models  # noqa: F401
        from transformers import BertModel, GPT2LMHeadModel  # noqa: F401

        return torch.__version__

    def build(self, names: list[str]) -> str:
        if "llm-serve" in names:
            spawn = multiprocessing.get_context("spawn")
            self.batcher, theirs = spawn.Pipe()
            self.child = spawn.Process(target=traffic.batching_worker, args=(theirs,), daemon=True)
            self.child.start()
            theirs.close()
        for name in (name for name in names if name != "llm-serve"):
            start = time.monotonic()
            self.steps[name] = workloads.build(name)
            self.starts[name] = time.monotonic() - start
        if "llm-serve" in names:
            self.batcher.recv()
        gc.freeze()  # Or else a full collection stalls one request, and those behind it.
        return torch.cuda.get_device_name()

    def rate(self, name: str, load: float) -> float:
        """The requests a second that keep the server that busy, when it is alone."""
        rate = 20.0
        for _ in range(2):  # A request takes less time on a GPU that is kept warm.
            typical = statistics.median(self.serve(name, rate, seconds=0.3)["latency"])
            is_batched = name == "llm-serve"
            rate = batch_rate(load, typical * (REPLY_TOKENS + 1)) if is_batched else load / typical
        return rate

    def serve(
        self,
        name: str,
        rate: float,
        seconds: float,
        seed: int = 0,
        threads: str | None = None,
        burst: int = 1,
    ) -> dict:
        with place_for(threads, "high"):
            if threads:  # The job's thread has yet to hear of this one.
                traffic.serve_one_by_one(self.steps[name], rate, 0.2, seed)
            for _ in range(WARM_UP_REQUESTS if name in self.steps else 0):
                self.steps[name]()
                workloads.synchronise()
                time.sleep(0.002)
            start = time.monotonic()
            if name == "llm-serve":
                self.batcher.send((rate, seconds, seed, burst))
                samples = self.batcher.recv()
            else:
                samples = traffic.serve_one_by_one(self.steps[name], rate, seconds, seed, burst)
        return {**samples, "window": [start, time.monotonic()]}

    def start_job(self, name: str, threads: str | None = None) -> None:
        # The first steps beside a server time their slices, and record graphs of them.
        is_new, start = name not in self.started, time.monotonic()
        self.started.add(name)
        self.job = Job(self.steps[name], place_for(threads, "low"), 16 if is_new else 3)
        self.job.start()
        if not self.job.is_steady.wait(30):
            raise RuntimeError(f"{name} makes no progress")
        if is_new:
            self.starts[name] += time.monotonic() - start

    def start_seconds(self, name: str) -> float:
        """To build it, and for its first steps as a job."""
        return self.starts[name]

    def stop_job(self) -> list[float]:
        self.job.stopping.set()
        self.job.join()
        self.release_memory()
        return self.job.ends

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def step_seconds(self, name: str, seconds: float, duty: float = 1) -> float:
        """The median time of a step, or of a request, with none queued behind it."""
        times, end = [], time.monotonic() + seconds
        while (start := time.monotonic()) < end:
            self.steps[name]()
            workloads.synchronise()
            times.append(time.monotonic() - start)
            if duty < 1:
                time.sleep(times[-1] * (1 / duty - 1))
        return statistics.median(times)

    def kernel_seconds(self, name: str) -> list[tuple[str, float]]:
        """Each kernel of one step, by PyTorch's profiler, which leaves launches slower for good."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.steps[name]()
            workloads.synchronise()
        self.release_memory()
        on_gpu = (event for event in profile.events() if event.device_type.name == "CUDA")
        return [(event.name, event.device_time / 1e6) for event in on_gpu]

    def hold(self, gibibytes: int) -> None:
        self.held = [
            torch.full([1 << 28], index, dtype=torch.int32, device="cuda")
            for index in range(gibibytes)
        ]
        workloads.synchronise()
        self.release_memory()

    def check_held(self) -> float:
        """The seconds that it takes to read all that is held."""
        start = time.monotonic()
        if [[*map(int, block.aminmax())] for block in self.held] != [
            [index] * 2 for index in range(len(self.held))
        ]:
            raise RuntimeError("memory has changed")
        return time.monotonic() - start

    def fill_gpu(self) -> float:
        """The seconds that it takes to allocate nearly all that is said to be free."""
        free, _ = torch.cuda.mem_get_info()
        start = time.monotonic()
        self.held = [torch.empty(free - (512 << 20), dtype=torch.uint8, device="cuda")]
        return time.monotonic() - start

    def pinned_copy_seconds(self) -> list[float]:
        """For a GiB, from the GPU and to it."""
        host = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
        gpu = host.cuda()
        return [
            min(timeit.repeat(partial(to.copy_, source), number=1))
            for to, source in ((host, gpu), (gpu, host))
        ]

    def launch_seconds(self) -> float:
        """The host's time for one launch of an empty kernel."""
        batches = []
        for _ in range(100):
            start = time.perf_counter()
            for _ in range(200):
                torch.cuda._sleep(1)
            batches.append((time.perf_counter() - start) / 200)
            workloads.synchronise()
        return statistics.median(batches)


def main() -> None:
    worker = Worker()
    answer_calls(worker)
    if worker.job:  # Under MPS, ending with work in flight would hurt the others.
        worker.stop_job()
    if worker.batcher:
        worker.batcher.send(None)
        worker.child.join()


if __name__ == "__main__":
    main()
