"""Requests that arrive at random."""

import math
import random
import time
from itertools import accumulate

Samples = dict[str, list[float]]
PROMPT_TOKENS, REPLY_TOKENS = 128, 16


def arrivals(rate: float, seconds: float, seed: int, burst: int = 1) -> list[float]:
    """Bursts with exponential gaps, the same in every run, stretched so that the rate is exact."""
    draw, bursts = random.Random(seed), max(2, round(rate * seconds / burst))
    offsets = list(accumulate(draw.expovariate(1) for _ in range(bursts)))
    start = time.monotonic()
    return [start + offset * seconds / offsets[-1] for offset in offsets for _ in range(burst)]


def wait_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


def batch_rate(load: float, reply_seconds: float) -> float:
    """Replies overlap, so the server is busy unless no reply at all is under way."""
    return -math.log(1 - load) / reply_seconds
