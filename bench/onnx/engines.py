"""The two ONNX runners behind one interface, and how they are measured."""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path

import onnxruntime

from sluice.onnx import Backend

NAMES = ("sluice", "onnxruntime")


def threads() -> int:
    return int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0))))


def load(engine: str, path: Path, device: str) -> Callable:
    if engine == "sluice":
        return Backend.prepare(path, device).run
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def now() -> float:
    """With one thread this is CPU time, a compiler's included, which a busy machine spoils less."""
    if threads() > 1:
        return time.perf_counter()
    return time.process_time() + os.times().children_user + os.times().children_system


def seconds(function: Callable, *arguments) -> float:
    before = now()
    function(*arguments)
    return now() - before


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def start(engine: str, path: Path, device: str, inputs: dict) -> tuple[float, int]:
    """Seconds from opening the file to the first result, and how far resident memory rose."""
    before = resident_bytes("VmRSS")
    elapsed = seconds(lambda: load(engine, path, device)(inputs))
    return elapsed, resident_bytes("VmHWM") - before
