"""A server beside a job, before and after Sluice: on the GPU, or else on the fake driver."""

import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from bench.sharing.__main__ import main as run_suite
from bench.sharing.modes import BUILD, SLUICE

FAKE = Path(BUILD or Path(__file__).parents[2] / "build") / "fake"
REQUEST = "time launch 200 5, sync"
JOB = "loop launch 1000 1"


class Actor:
    def __init__(self, prefix: list[str], folder: str) -> None:
        environment = {
            "LD_LIBRARY_PATH": str(FAKE),
            "FAKE_CUDA_DEVICE": f"{folder}/device",
            "SLUICE_STATE_DIR": folder,
        }
        self.process = subprocess.Popen(
            [*prefix, FAKE / "actor"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **environment},
        )

    def do(self, command: str) -> int:
        print(command, file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())


def simulate(with_sluice: bool, with_job: bool, requests: int) -> tuple[list[int], float]:
    """The server's latencies in microseconds, and the job's kernels a second."""
    run = [*SLUICE, "run", "--priority"]
    with tempfile.TemporaryDirectory() as folder:
        server, job = (
            Actor([*run, priority, "--"] if with_sluice else [], folder)
            for priority in ("high", "low")
        )
        server.do(REQUEST)
        job.do(JOB if with_job else "sync")
        time.sleep(0.5)
        start, done, draw, latencies = time.monotonic(), job.do("finished"), random.Random(0), []
        for _ in range(requests):
            time.sleep(draw.expovariate(1 / 0.006))
            latencies.append(server.do(REQUEST))
        time.sleep(0 if requests else 1)
        throughput = (job.do("finished") - done) / (time.monotonic() - start)
        for actor in (server, job):
            actor.process.communicate()
    return latencies, throughput


def simulation() -> None:
    print(
        "There is no GPU here, so this is a SIMULATION on a fake driver whose kernels are sleeps."
    )
    print("It shows the scheduler at work; its figures say nothing about a real GPU.\n")
    alone, _ = simulate(with_sluice=False, with_job=False, requests=200)
    _, job_alone = simulate(with_sluice=False, with_job=True, requests=0)
    print(f"{'':<16}{'server p50':>12}{'server p95':>12}{'job':>7}")
    for name, with_sluice in (("without Sluice", False), ("with Sluice", True)):
        latencies, job = simulate(with_sluice, with_job=True, requests=200)
        p50, p95 = np.percentile(latencies, [50, 95]) / np.percentile(alone, [50, 95])
        print(f"{name:<16}{p50:>11.2f}x{p95:>11.2f}x{job / job_alone:>7.2f}")


def main() -> None:
    import torch

    if torch.cuda.is_available():
        run_suite(["bert-graph:resnet50-train:time-slicing,sluice"])
    else:
        simulation()
    print("\nLatency and the job's throughput are relative to running alone.")


if __name__ == "__main__":
    main()
