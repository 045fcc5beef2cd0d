"""What Sluice costs a program that nobody competes with, and what sets a server's tail."""

from collections import Counter

import numpy as np

from bench.sharing.modes import APART, Remote
from bench.sharing.suite import Suite

MODES = (APART, "sluice")
TURNS, TURN_SECONDS = 7, 0.12


def slowdowns(plain: Remote, others: list[Remote], name: str) -> list[float]:
    """By the best step of many short turns: a busy host only ever slows a launch-bound program."""
    workers = (plain, *others)
    turns = [
        [worker.call("step_seconds", name=name, seconds=TURN_SECONDS) for worker in workers]
        for _ in range(TURNS)
    ]
    best = np.min(turns, axis=0)
    return list(best[1:] / best[0])


def print_overheads(suite: Suite) -> None:
    print("| Program | Time alone | With an idle neighbour |\n| --- | --- | --- |")
    for side, names in (("server", suite.servers), ("job", suite.jobs)):
        plain, *others = (getattr(suite.modes[mode], side) for mode in ("time-slicing", *MODES))
        for name in (name for name in names if name != "llm-serve"):
            print("| {} | {:.3f} | {:.3f} |".format(name, *slowdowns(plain, others, name)))

    rounds: dict[str, list[float]] = {mode: [] for mode in ("time-slicing", *MODES)}
    for _ in range(3):
        for mode, times in rounds.items():
            times.append(suite.modes[mode].server.call("launch_seconds"))
    launches = (1e6 * min(times) for times in rounds.values())
    print("\nA launch: {:.2f} us plain, {:.2f} alone, {:.2f} with an idle job\n".format(*launches))


def print_longest_kernels(suite: Suite, mode: str, count: int = 6) -> None:
    """A gate can't stop a running kernel, so these are what a request waits for."""
    for job in suite.jobs:
        kernels = suite.modes[mode].job.call("kernel_seconds", name=job)
        total = sum(seconds for _, seconds in kernels)
        longest = dict(sorted(kernels, key=lambda kernel: kernel[1]))
        time_in: Counter[str] = Counter()
        for name, seconds in kernels:
            time_in[name] += seconds
        print(f"\n{job} under {mode}: {len(kernels)} kernels, {1000 * total:.1f} ms")
        for name, seconds in Counter(longest).most_common(count):
            print(f"{1e6 * seconds:6.0f} us {time_in[name] / total:4.0%} of the step  {name[:90]}")
