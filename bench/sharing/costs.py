"""What Sluice costs a program that nobody competes with, and what sets a server's tail."""

import os
import statistics
from collections import Counter

from bench.sharing.modes import APART, PLAIN, Remote
from bench.sharing.suite import Pair, Suite

MODES = [APART, "sluice"]
TURNS, TURN_SECONDS = 12, 0.06


def covers(pair: Pair) -> bool:
    """A batching server has no single step to time, and a compiled job is slow to build."""
    return pair.server != "llm-serve" and not pair.job.endswith(("compiled", "inductor"))


def slowdown(plain: Remote, under_sluice: Remote, name: str) -> float:
    """In short turns on one core, since a launch-bound program's speed wanders with its core's."""
    workers, cores = [plain, under_sluice], os.sched_getaffinity(0)
    for worker in workers:
        worker.run_on({max(cores)})
        worker.call("step_seconds", name=name, seconds=3 * TURN_SECONDS)
    ratios = []
    for _ in range(TURNS):
        workers.reverse()
        times = {one: one.call("step_seconds", name=name, seconds=TURN_SECONDS) for one in workers}
        ratios.append(times[under_sluice] / times[plain])
    for worker in workers:
        worker.call("release_memory")
        worker.run_on(cores)
    return statistics.median(ratios)


def print_overheads(suite: Suite) -> None:
    for side in ("server", "job"):
        plain, alone = (getattr(suite.modes[mode], side) for mode in (PLAIN, APART))
        for name in alone.programs:
            print(f"{name} alone under Sluice: {slowdown(plain, alone, name):.3f} of the time")

    rounds: dict[str, list[float]] = {mode: [] for mode in (PLAIN, *MODES)}
    for _ in range(5):
        for mode, times in rounds.items():
            times.append(suite.modes[mode].server.call("launch_seconds"))
    launches = (1e6 * min(times) for times in rounds.values())
    print("A launch: {:.2f} us plain, {:.2f} alone, {:.2f} with an idle job\n".format(*launches))


def print_longest_kernels(suite: Suite, mode: str, count: int = 6) -> None:
    """A gate can't stop a running kernel, so these are what a request waits for."""
    for job in suite.modes[mode].job.programs:
        kernels = suite.modes[mode].job.call("kernel_seconds", name=job)
        total = sum(seconds for _, seconds in kernels)
        longest = dict(sorted(kernels, key=lambda kernel: kernel[1]))
        time_in: Counter[str] = Counter()
        for name, seconds in kernels:
            time_in[name] += seconds
        print(f"\n{job} under {mode}: {len(kernels)} kernels, {1000 * total:.1f} ms")
        for name, seconds in Counter(longest).most_common(count):
            print(f"{1e6 * seconds:6.0f} us {time_in[name] / total:4.0%} of the step  {name[:90]}")
