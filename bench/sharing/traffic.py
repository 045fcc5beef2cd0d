"""Requests that arrive at random, and the two ways of serving them."""

import math
import random
import time
from collections import deque
from itertools import accumulate
from multiprocessing.connection import Connection

import torch

from bench.sharing.decoder import REPLY_TOKENS
from bench.sharing.workloads import Generator, Step, synchronise

Samples = dict[str, list[float]]
BATCH_SLOTS = 8


def arrivals(rate: float, seconds: float, seed: int, burst: int = 1) -> list[float]:
    """Bursts with exponential gaps, the same in every run, stretched so that the rate is exact."""
    draw, bursts = random.Random(seed), max(2, round(rate * seconds / burst))
    offsets = list(accumulate(draw.expovariate(1) for _ in range(bursts)))
    start = time.monotonic()
    return [start + offset * seconds / offsets[-1] for offset in offsets for _ in range(burst)]


def wait_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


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


def batch_rate(load: float, token_seconds: float) -> float:
    """Replies overlap, so the server is busy unless no reply at all is under way."""
    return -math.log(1 - load) / (token_seconds * (REPLY_TOKENS + 1))


def batching_worker(pipe: Connection) -> None:
    with torch.device("cuda"):
        generator = Generator(BATCH_SLOTS)
    torch.cuda.empty_cache()
    pipe.send(None)
    while order := pipe.recv():
        pipe.send(serve_in_batches(generator, *order))
