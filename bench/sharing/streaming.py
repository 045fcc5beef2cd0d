"""A worker that starts a real LLM server, and streams from it through OpenAI's completions API."""

import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from itertools import pairwise
from pathlib import Path

from bench.sharing import arrivals, engines
from bench.sharing.modes import PATIENCE_SECONDS, answer_calls

HOST = "127.0.0.1"
PROMPTS = 8  # Different ones, which come round again so that their replies can be compared.
JOB_PROMPT_TOKENS = 512
MOST_CONNECTIONS = 64


@dataclass(frozen=True)
class Reply:
    prompt: str
    text: str
    sent: float
    times: list[float]  # Of its tokens.

    def overlaps(self, other: "Reply") -> bool:
        return other is not self and self.sent < other.times[-1] and other.sent < self.times[-1]


def complete(port: int, number: int, length: int = arrivals.PROMPT_TOKENS) -> Reply:
    prompt = f"{number % PROMPTS} of {length} tokens"
    request = {
        "model": engines.MODEL_NAME,
        "prompt": random.Random(prompt).choices(range(100, 1000), k=length),
        "max_tokens": 1 + arrivals.REPLY_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
    }
    text, times, sent = "", [], time.monotonic()
    with closing(HTTPConnection(HOST, port, timeout=60)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(request), headers)
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"the server answered {response.status}: {response.read()!r}")
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            came, event = time.monotonic(), json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise RuntimeError(f"the server failed in mid-reply: {event['error']}")
            if piece := "".join(choice["text"] for choice in event["choices"]):
                text += piece
                times.append(came)
    if not times:
        raise RuntimeError("the server's reply has no text")
    return Reply(prompt, text, sent, times)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


class StreamingWorker:
    """It has the methods of `worker.Worker` that the suite calls."""

    def __init__(self, engine: engines.Engine, model: Path) -> None:
        self.engine, self.model = engine, model
        self.server: subprocess.Popen | None = None
        self.connections = ThreadPoolExecutor(MOST_CONNECTIONS)
        self.stopping = threading.Event()
        self.job: Future[list[Reply]] | None = None
        self.unbatched: list[Reply] = []

    def ready(self) -> None:
        pass

    def build(self, names: list[str]) -> None:
        self.start(self.engine.flags_to_leave_room)

    def start(self, flags: Sequence[str]) -> None:
        self.port = free_port()
        command = [self.engine.program, *self.engine.arguments(self.model), *flags]
        with tempfile.TemporaryFile("a+", errors="replace") as log:
            self.server = subprocess.Popen(
                [*command, "--host", HOST, "--port", str(self.port)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **engines.ENVIRONMENT},
            )
            deadline = time.monotonic() + 0.9 * PATIENCE_SECONDS
            while not self.is_healthy():
                if self.server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} didn't start:\n{log.read()[-4000:]}")
                time.sleep(0.1)
        self.one_by_one(PROMPTS)

    def is_healthy(self) -> bool:
        with suppress(OSError):
            return self.status_of("GET", "/health") == 200
        return False

    def status_of(self, verb: str, path: str) -> int:
        with closing(HTTPConnection(HOST, self.port, timeout=60)) as connection:
            connection.request(verb, path)
            return connection.getresponse().status

    def one_by_one(self, count: int) -> list[Reply]:
        replies = [complete(self.port, number) for number in range(count)]
        self.unbatched += replies
        return replies

    def answer_prompts(self) -> list[str]:
        return [reply.text for reply in self.one_by_one(PROMPTS)]

    def rate(self, name: str, load: float) -> float:
        lengths = [reply.times[-1] - reply.sent for reply in self.one_by_one(PROMPTS)]
        return arrivals.batch_rate(load, statistics.median(lengths))

    def serve(
        self, name: str, rate: float, seconds: float, seed: int, threads: None, burst: int
    ) -> arrivals.Samples:
        """Latency is the time between tokens, and that from arrival is to the first."""
        self.one_by_one(2)
        start, asked = time.monotonic(), []
        moments = arrivals.arrivals(rate, seconds, seed, burst)
        for number, moment in enumerate(moments):
            arrivals.wait_until(moment)
            asked.append(self.connections.submit(complete, self.port, number))
        replies = [future.result() for future in asked]
        self.unbatched += [one for one in replies if not any(map(one.overlaps, replies))]
        return {
            "latency": [after - before for one in replies for before, after in pairwise(one.times)],
            "from arrival": [one.times[0] - at for one, at in zip(replies, moments, strict=True)],
            "window": [start, time.monotonic()],
        }

    def start_job(self, name: str, threads: None = None) -> None:
        """As a job it answers long prompts without a pause, and a step is a token."""

        def work(replies: list[Reply]) -> list[Reply]:
            while not self.stopping.is_set():
                replies.append(complete(self.port, len(replies), JOB_PROMPT_TOKENS))
            return replies

        self.stopping.clear()
        warm_up = [complete(self.port, number, JOB_PROMPT_TOKENS) for number in range(PROMPTS)]
        self.job = self.connections.submit(work, warm_up)

    def stop_job(self) -> list[float]:
        self.stopping.set()
        replies = self.job.result()
        self.unbatched += replies
        return [moment for reply in replies for moment in reply.times]

    def take_texts(self) -> list[tuple[str, str]]:
        """Prompts and replies since it was last asked. Batching changes bits, so not of batches."""
        replies, self.unbatched = self.unbatched, []
        return [(reply.prompt, reply.text) for reply in replies]

    def close(self) -> None:
        self.stopping.set()
        self.connections.shutdown()  # Under MPS, ending with work in flight would hurt the others.
        if self.server:
            self.server.terminate()
            self.server.wait()


if __name__ == "__main__":
    with closing(StreamingWorker(engines.ENGINES[sys.argv[1]], Path(sys.argv[2]))) as worker:
        answer_calls(worker)
