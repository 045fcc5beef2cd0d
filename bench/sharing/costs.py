"""What Sluice costs a program that has no company or an idle one, and what sets a server's tail."""

import os
import statistics
from collections import Counter
from itertools import product

from bench.sharing.engines import ENGINES
from bench.sharing.modes import APART, PLAIN, Remote
from bench.sharing.suite import Pair, Suite

MODES = [APART, "sluice"]
TURNS, TURN_SECONDS = 24, 0.03
SERVER_DUTY = 0.2


def covers(pair: Pair) -> bool:
    """A batching server has no single step to time, and a compiled job is slow to build."""
    batches = {pair.server, pair.job} & {"llm-serve", *ENGINES}
    return not batches and not pair.job.endswith(("compiled", "inductor"))


def slowdown(plain: Remote, under_sluice: Remote, name: str, duty: float = 1) -> float:
    """In short turns on one core, since a launch-bound program's speed wanders with its core's."""
    workers, cores = [plain, under_sluice], os.sched_getaffinity(0)
    for worker in workers:
        worker.run_main_thread_on({max(cores)})
        worker.call("step_seconds", name=name, seconds=6 * TURN_SECONDS, duty=duty)
    ratios = []
    for _ in range(TURNS):
        workers.reverse()
        times = {
            one: one.call("step_seconds", name=name, seconds=TURN_SECONDS, duty=duty)
            for one in workers
        }
        ratios.append(times[under_sluice] / times[plain])
    for worker in workers:
        worker.call("release_memory")
        worker.run_main_thread_on(cores)
    return statistics.median(ratios)


def print_overhead(suite: Suite, side: str, name: str, mode: str) -> None:
    plain, worker = (suite.modes[one].worker(side) for one in (PLAIN, mode))
    other = "job" if side == "server" else "server"
    company = "alone" if mode == APART else f"beside an idle {other}"
    rests = side == "server" and mode != APART
    ratio = slowdown(plain, worker, name, SERVER_DUTY if rests else 1)
    later = worker.call("start_seconds", name=name) - plain.call("start_seconds", name=name)
    print(f"{name} {company} under {mode}: {ratio:.3f} of the time, {later:+.1f} s to start")


def print_overheads(suite: Suite) -> None:
    for side, mode in product(("server", "job"), suite.modes.values()):
        if mode.name == PLAIN or mode.threads:
            continue
        for name in suite.modes[APART].worker(side).programs:
            if name in mode.worker(side).programs:
                print_overhead(suite, side, name, mode.name)

    rounds: dict[str, list[float]] = {mode: [] for mode in (PLAIN, *MODES)}
    for _ in range(5):
        for mode, times in rounds.items():
            times.append(suite.modes[mode].worker("server").call("launch_seconds"))
    launches = (1e6 * min(times) for times in rounds.values())
    print("A launch: {:.2f} us plain, {:.2f} alone, {:.2f} with an idle job\n".format(*launches))


def print_longest_kernels(suite: Suite, mode: str, count: int = 6) -> None:
    """A gate can't stop a running kernel, so these are what a request waits for."""
    worker = suite.modes[mode].worker("job")
    for job in worker.programs:
        kernels = worker.call("kernel_seconds", name=job)
        total = sum(seconds for _, seconds in kernels)
        longest = dict(sorted(kernels, key=lambda kernel: kernel[1]))
        time_in: Counter[str] = Counter()
        for name, seconds in kernels:
            time_in[name] += seconds
        print(f"\n{job} under {mode}: {len(kernels)} kernels, {1000 * total:.1f} ms")
        for name, seconds in Counter(longest).most_common(count):
            print(f"{1e6 * seconds:6.0f} us {time_in[name] / total:4.0%} of the step  {name[:90]}")
