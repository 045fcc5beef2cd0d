"""Runs pairs under each mode, interleaved, and compares them with running alone."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from bench.sharing.modes import Mode

JOB_ALONE_SECONDS = 1.5
FEWEST_REQUESTS = {"bert-graph": 1000, "bert-eager": 130, "llm": 21, "llm-serve": 63}


@dataclass(frozen=True)
class Pair:
    server: str
    job: str
    load: float

    def __str__(self) -> str:
        return f"{self.server} at {self.load:.0%} + {self.job}"


Case = tuple[Pair, list[str]]  # And the modes to run it under.


@contextmanager
def started(names: list[str]) -> Iterator[dict[str, Mode]]:
    """The modes, and those that they are compared with."""
    root = Path(tempfile.mkdtemp(prefix="sluice-bench-", dir="/dev/shm"))
    references = ["time-slicing", *(["mps"] if any("mps" in name for name in names) else [])]
    modes: dict[str, Mode] = {}
    try:
        for index, name in enumerate(dict.fromkeys([*references, *names])):
            modes[name] = Mode(name, root / str(index))
        yield modes
    finally:
        workers = [worker.process for mode in modes.values() for worker in mode.workers]
        for process in workers:
            process.stdin.close()
        for process in workers:
            process.wait(60)
        time.sleep(1)  # The MPS daemons are told to quit through this folder.
        shutil.rmtree(root, ignore_errors=True)


def steps_per_second(ends: list[float], window: list[float]) -> float:
    first, last = np.interp(window, ends, range(len(ends)))
    return float(last - first) / (window[1] - window[0])


class Suite:
    def __init__(self, modes: dict[str, Mode], seconds: float) -> None:
        self.modes, self.seconds = modes, seconds
        self.rate = cache(self._rate)
        self.server_alone = cache(self._server_alone)
        self.job_alone = cache(self._job_alone)
        workers = [worker for mode in modes.values() for worker in mode.workers]
        for worker in [worker.ask("ready") for worker in workers]:
            worker.answer()

    def build(self, cases: list[Case], first: str) -> str:
        """Builds what the cases need, in every mode at once, and gives the GPU's name."""
        for pair, names in cases:
            for mode in (self.modes[name] for name in names):
                for needing in (mode, self.modes[mode.reference]):
                    needing.server.programs[pair.server] = needing.job.programs[pair.job] = None
                self.modes["time-slicing"].server.programs[pair.server] = None

        for turn in range(2):
            orders = (mode.in_order(first) for mode in self.modes.values())
            workers = [order[turn] for order in orders if turn < len(order)]
            asked = [worker.ask("build", names=list(worker.programs)) for worker in workers]
            gpus = [worker.answer() for worker in asked]
        return gpus[0]

    def _rate(self, reference: str, server: str, load: float) -> float:
        return self.modes[reference].server.call("rate", name=server, load=load)

    def _serve(self, mode: Mode, server: str, load: float) -> dict:
        rate = self.rate(mode.reference, server, load)
        seconds = max(self.seconds, FEWEST_REQUESTS[server] / rate)
        return mode.server.call(
            "serve", name=server, rate=rate, seconds=seconds, threads=mode.threads
        )

    def _server_alone(self, mode: str, server: str, load: float) -> dict:
        return self._serve(self.modes[mode], server, load)

    def _job_alone(self, mode: str, job: str) -> float:
        worker = self.modes[mode].job
        worker.call("start_job", name=job)
        window = [time.monotonic(), time.monotonic() + JOB_ALONE_SECONDS]
        time.sleep(JOB_ALONE_SECONDS)
        return steps_per_second(worker.call("stop_job"), window)

    def run(self, pair: Pair, name: str) -> dict:
        mode = self.modes[name]
        alone = self.server_alone(mode.reference, pair.server, pair.load)
        job_alone = self.job_alone(mode.reference, pair.job)
        without_mps = self.server_alone("time-slicing", pair.server, pair.load)

        mode.job.call("start_job", name=pair.job, threads=mode.threads)
        served = self._serve(mode, pair.server, pair.load)
        job = steps_per_second(mode.job.call("stop_job"), served["window"]) / job_alone
        return {
            "pair": str(pair),
            "mode": name,
            "job": job,
            "served": served,
            "alone": alone,
            "alone without MPS": without_mps,
        }
