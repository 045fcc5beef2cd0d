"""Runs pairs under each mode, interleaved, and compares them with having the card to oneself."""

import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean, median

import numpy as np

from bench.sharing.modes import PLAIN, Mode, Remote

JOB_ALONE_SECONDS = 0.7
SHORTEST_TURN_SECONDS, LONG_TURN_SECONDS = 3, 6
FEWEST_REQUESTS = {"bert-graph": 1000, "bert-eager": 130, "llm": 21, "llm-serve": 63}
REQUESTS_FOR_P95 = 200


@dataclass(frozen=True)
class Pair:
    server: str
    job: str
    load: float
    burst: int = 1

    @property
    def sides(self) -> list[tuple[str, str]]:
        return [("server", self.server), ("job", self.job)]

    def __str__(self) -> str:
        bursts = f" in bursts of {self.burst}" if self.burst > 1 else ""
        return f"{self.server} at {self.load:.0%}{bursts} + {self.job}"


@dataclass(frozen=True)
class Turn:
    number: int
    seconds: float


Case = tuple[Pair, list[str]]  # And the modes to run it under.


@contextmanager
def started(names: list[str], models: dict[str, Path]) -> Iterator[dict[str, Mode]]:
    """The modes, and the plain one, in which each side also runs alone."""
    root = Path(tempfile.mkdtemp(prefix="sluice-bench-", dir="/dev/shm"))
    modes: dict[str, Mode] = {}
    try:
        for index, name in enumerate(dict.fromkeys([PLAIN, *names])):
            modes[name] = Mode(name, root / str(index), models)
        yield modes
    finally:
        workers = [worker.process for mode in modes.values() for worker in mode.workers.values()]
        for process in workers:
            process.stdin.close()
        for process in workers:
            process.wait(60)
        time.sleep(1)  # The MPS daemons are told to quit through this folder.
        shutil.rmtree(root, ignore_errors=True)


def steps_per_second(ends: list[float], window: list[float]) -> float:
    first, last = np.interp(window, ends, range(len(ends)))
    return float(last - first) / (window[1] - window[0])


def ask_about_gpu(fields: str) -> list[str] | None:
    query = f"nvidia-smi --query-gpu={fields} --format=csv,noheader,nounits"
    status, lines = subprocess.getstatusoutput(query)
    return None if status else lines.splitlines()[0].split(", ")


def gpu_name() -> str:
    return (ask_about_gpu("name") or ["unknown device"])[0]


def warn_if_throttled() -> None:
    """Call it while a job runs. A power limit alone never halves the clock."""
    clock, highest = ask_about_gpu("clocks.sm,clocks.max.sm") or ["", ""]
    if clock.isdigit() and highest.isdigit() and 2 * int(clock) < int(highest):
        print(f"The GPU runs at {clock} of {highest} MHz: these figures mean little", flush=True)


def job_speed(worker: Remote, job: str, seconds: float) -> float:
    """In steps a second."""
    worker.call("start_job", name=job)
    window = [time.monotonic(), time.monotonic() + seconds]
    time.sleep(seconds)
    warn_if_throttled()
    return steps_per_second(worker.call("stop_job"), window)


def joined(turns: list[dict]) -> dict:
    return {key: [value for turn in turns for value in turn[key]] for key in turns[0]}


class Suite:
    def __init__(self, modes: dict[str, Mode], seconds: float, requests: int | None = None) -> None:
        self.modes, self.seconds, self.requests = modes, seconds, requests
        self.rate = cache(self._rate)
        self.served_alone: dict[tuple, dict] = {}
        self.job_alone: dict[str, list[float]] = defaultdict(list)  # Steps a second.
        self.texts_alone: dict[tuple[str, str], str] = {}  # By program and prompt.

    def build(self, cases: list[Case], first: str) -> None:
        """Builds what the cases need, in every mode at once."""
        for pair, names in cases:
            for mode in (self.modes[name] for name in (PLAIN, *names)):
                for side, program in pair.sides:
                    mode.worker(side, program).programs[program] = None
        modes = self.modes.values()
        for worker in [worker.ask("ready") for mode in modes for worker in mode.workers.values()]:
            worker.answer()

        for is_first in (True, False):
            workers = [worker for mode in modes for worker in mode.starting(is_first, first)]
            for worker in [worker.ask("build", names=list(worker.programs)) for worker in workers]:
                worker.answer()

    def _rate(self, server: str, load: float) -> float:
        return self.modes[PLAIN].worker("server", server).call("rate", name=server, load=load)

    def _serve(self, mode: Mode, pair: Pair, turn: Turn) -> dict:
        return mode.worker("server", pair.server).call(
            "serve",
            name=pair.server,
            rate=self.rate(pair.server, pair.load),
            seconds=turn.seconds,
            seed=turn.number,
            threads=mode.threads,
            burst=pair.burst,
        )

    def _server_alone(self, pair: Pair, turn: Turn) -> dict:
        key = (pair.server, pair.load, pair.burst, turn.number)
        if key not in self.served_alone:
            self.served_alone[key] = self._serve(self.modes[PLAIN], pair, turn)
        return self.served_alone[key]

    def _time_job_alone(self, job: str) -> None:
        worker = self.modes[PLAIN].worker("job", job)
        self.job_alone[job].append(job_speed(worker, job, JOB_ALONE_SECONDS))

    def _share(self, mode: Mode, pair: Pair, turn: Turn) -> dict:
        # The job is to warm up beside this server, and not beside the one that ran before it.
        self._serve(mode, pair, Turn(turn.number, seconds=0))
        job = mode.worker("job", pair.job)
        job.call("start_job", name=pair.job, threads=mode.threads)
        served = self._serve(mode, pair, turn)
        return {**served, "job": [steps_per_second(job.call("stop_job"), served["window"])]}

    def _compare_texts(self, mode: Mode, pair: Pair) -> list[bool]:
        """For each new reply of a real LLM server, whether it is the first that its prompt got."""
        return [
            self.texts_alone.setdefault((program, prompt), text) == text
            for side, program in pair.sides
            if program in mode.models
            for prompt, text in mode.worker(side, program).call("take_texts")
        ]

    def _turns(self, pair: Pair) -> list[Turn]:
        rate = self.rate(pair.server, pair.load)
        requests = self.requests or FEWEST_REQUESTS.get(pair.server, REQUESTS_FOR_P95)
        seconds = max(self.seconds, requests / rate)
        count = max(
            1, int(self.seconds // SHORTEST_TURN_SECONDS), int(seconds // LONG_TURN_SECONDS)
        )
        return [Turn(number, seconds / count) for number in range(count)]

    def run(self, pair: Pair, names: list[str]) -> list[dict]:
        """The modes and the reference take turns, since the host's speed wanders."""
        alone, shared = [], defaultdict(list)
        for turn in self._turns(pair):
            alone.append(self._server_alone(pair, turn))
            self._time_job_alone(pair.job)
            for name in names:
                shared[name].append(self._share(self.modes[name], pair, turn))
        self._time_job_alone(pair.job)

        same_alone = self._compare_texts(self.modes[PLAIN], pair)
        return [
            {
                "pair": str(pair),
                "mode": name,
                "job": fmean(joined(shared[name])["job"]) / median(self.job_alone[pair.job]),
                "served": joined(shared[name]),
                "alone": joined(alone),
                "same": same_alone
                if name == PLAIN
                else self._compare_texts(self.modes[name], pair),
            }
            for name in names
        ]
