"""python -m bench.sharing.limits: what swapping costs, and how well --max-share holds."""

import json
import statistics
import tempfile
import time
from pathlib import Path

from bench.sharing import costs
from bench.sharing.modes import SLUICE, Remote
from bench.sharing.suite import job_speed

JOB_GIBIBYTES, SERVER_GIBIBYTES = 30, 20
JOBS = ("gpt2-train", "gemm8k-graph", "copies")
MAX_SHARE = 0.3
PINNING_SECONDS = 0.5  # For each GiB, at the most.


def client(state: Path, *flags: str) -> Remote:
    run = [*SLUICE, "run", *flags, "--"]
    return Remote(run, {"SLUICE_STATE_DIR": str(state)})


def finish(*workers: Remote) -> None:
    for worker in workers:
        worker.process.stdin.close()
    for worker in workers:
        worker.process.wait(60)


def print_swap_times(state: Path) -> None:
    trace = state / "trace.json"
    job = client(state, "--swap", "--trace", str(trace))
    server = client(state, "--priority", "high", "--swap-idle", "100ms")
    other = client(state, "--priority", "high")
    job.ask("hold", gibibytes=JOB_GIBIBYTES)
    server.ask("hold", gibibytes=SERVER_GIBIBYTES)
    pinned = other.call("pinned_copy_seconds")
    job.answer(), server.answer()
    time.sleep(PINNING_SECONDS * JOB_GIBIBYTES)

    waits, first_requests = [], []
    for _ in range(3):
        waits.append(other.call("fill_gpu"))
        other.call("hold", gibibytes=0)
        first_requests.append(server.call("check_held"))
        job.call("check_held")
        time.sleep(0.2)
    finish(job, server, other)

    events = json.loads(trace.read_text())["traceEvents"]
    for name, copy in zip(("swap out", "swap in"), pinned, strict=True):
        swaps = [event for event in events if event["name"] == name]
        each = statistics.median(1e-6 * one["dur"] / (one["args"]["bytes"] >> 20) for one in swaps)
        seconds, ratio = 1024 * each * JOB_GIBIBYTES, 1024 * each / copy
        print(f"{name} of {JOB_GIBIBYTES} GiB: {seconds:.2f} s, {ratio:.2f} of a pinned copy")
    print(f"An allocation that evicts both: {statistics.median(waits):.2f} s")
    print(f"A request to a server with {SERVER_GIBIBYTES} GiB out: {max(first_requests):.2f} s")


def share_of_time(plain: Remote, limited: Remote, job: str, seconds: float = 2) -> float:
    """A GPU that rests runs at a higher clock, so the step is timed alone with such rests too."""
    speed = job_speed(limited, job, seconds)
    return speed * plain.call("step_seconds", name=job, seconds=seconds / 2, duty=MAX_SHARE)


def print_standing_costs(workers: list[Remote]) -> None:
    plain, swappable, limited = workers
    for job in JOBS:
        swappable.call("step_seconds", name=job, seconds=5)  # Until its host memory is pinned.
        print(f"{job} with --swap: {costs.slowdown(plain, swappable, job):.3f} of the time without")
        share = share_of_time(plain, limited, job)
        print(f"{job} with --max-share {MAX_SHARE:.0%}: {share:.1%} of the GPU's time")


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        flags = ([], ["--swap"], ["--max-share", f"{MAX_SHARE:.0%}"])
        workers = [client(Path(folder, str(index)), *own) for index, own in enumerate(flags)]
        for worker in workers:
            worker.ask("build", names=JOBS)
        print(*{worker.answer() for worker in workers})
        print_standing_costs(workers)
        finish(*workers)
        print_swap_times(Path(folder))


if __name__ == "__main__":
    main()
