"""The two ways in which the suite's own servers take requests."""

import time
from collections import deque
from multiprocessing.connection import Connection

import torch

from bench.sharing.arrivals import REPLY_TOKENS, Samples, arrivals, wait_until
from bench.sharing.workloads import Generator, Step, synchronise

BATCH_SLOTS = 8


def serve_one_by_one(
    request: Step, rate: float, seconds: float, seed: int, burst: int = 1
) -> Samples:
    samples: Samples = {"latency": [], "from arrival": []}
    for arrival in arrivals(rate, seconds, seed, burst):
        if arrival > time.monotonic():
            wait_until(arrival)
        start = time.monotonic()
        request()
        synchronise()
        end = time.monotonic()
        samples["latency"].append(end - start)
        samples["from arrival"].append(end - arrival)
    return samples


def serve_in_batches(
    generator: Generator, rate: float, seconds: float, seed: int, burst: int
) -> Samples:
    """Continuous batching. Latency is the time between a reply's tokens."""
    samples: Samples = {"latency": [], "from arrival": []}
    waiting = deque(arrivals(rate, seconds, seed, burst))
    replies: dict[int, list[float]] = {}  # The times of each slot's tokens.
    while waiting or replies:
        if not replies:
            wait_until(waiting[0])
        free = set(range(BATCH_SLOTS)) - replies.keys()
        if free and waiting and waiting[0] <= time.monotonic():
            slot = min(free)
            generator.slot.fill_(slot)
            generator.prefill()
            synchronise()
            replies[slot] = [time.monotonic()]
            samples["from arrival"].append(replies[slot][0] - waiting.popleft())
        generator.decode()
        synchronise()
        now = time.monotonic()
        for slot, times in list(replies.items()):
            samples["latency"].append(now - times[-1])
            times.append(now)
            if len(times) > REPLY_TOKENS:
                del replies[slot]
    return samples


def batching_worker(pipe: Connection) -> None:
    with torch.device("cuda"):
        generator = Generator(BATCH_SLOTS)
    torch.cuda.empty_cache()
    pipe.send(None)
    while order := pipe.recv():
        pipe.send(serve_in_batches(generator, *order))
