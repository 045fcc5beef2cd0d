"""Cycles over the roofline on `edge` at W8A8, DRAM traffic, and what compiling costs."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from bench.npu.networks import encoder, llama, reference_session
from bench.npu.roofline import Roofline, roofline
from sluice.npu import Simulator

PROMPT_TOKENS = 128

# The most cycles over the roofline that Sluice means to take, from -O1 on.
TARGETS = {
    "resnet18": 1.08,
    "resnet50": 1.08,
    "mobilenet_v2": 2.0,
    "bert": 1.08,
    "vit": 1.08,
    "gpt2_past prefill": 1.08,
    "gpt2_past decode": 1.08,
    "llama_past prefill": 1.08,
    "llama_past decode": 1.08,
}
MODELS = list(dict.fromkeys(case.split()[0] for case in TARGETS))


class Cost(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    megabytes: float

    def __str__(self) -> str:
        return (
            f"{self.cpu_seconds:.2f} s CPU, {self.wall_seconds:.1f} s wall, {self.megabytes:.0f} MB"
        )


def compile_in_process(model: Path, folder: Path, *flags: str) -> Cost:
    """A process inherits its parent's peak memory, so a small one starts and measures `sluice`."""
    measure = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "usage = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)"
    )
    command = [sys.executable, "-m", "sluice", "compile", model, "-o", folder, *flags]
    start = time.perf_counter()
    cpu, peak = subprocess.check_output(
        [sys.executable, "-c", measure, *map(os.fspath, command)]
    ).split()
    return Cost(float(cpu), time.perf_counter() - start, float(peak))


def decoder_inputs(model: Path, past: int, tokens: int) -> dict[str, np.ndarray]:
    caches = {
        port.name: np.zeros((1, port.shape[1], past, port.shape[3]), np.float32)
        for port in reference_session(model).get_inputs()
        if port.name.startswith("past")
    }
    return caches | {
        "input_ids": np.zeros((1, tokens), np.int64),
        "attention_mask": np.ones((1, past + tokens), np.int64),
        "position_ids": np.arange(past, past + tokens)[None],
    }


def report(case: str, level: int, figures: dict, bound: Roofline, cost: Cost) -> bool:
    cycles, target = figures["cycles_total"], TARGETS[case]
    ratio = cycles / bound.cycles
    traffic = (figures["dram_bytes_read"] + figures["dram_bytes_write"]) / bound.bytes
    verdict = f"{'meets' if ratio <= target else 'MISSES'} {target:.2f}"
    print(
        f"{case:<19} -O{level} {cycles:>9} cycles {ratio:6.3f} x roofline {verdict:<11}"
        f" (its own: {cycles / figures['roofline_cycles']:.3f}) {traffic:5.2f} x bytes; {cost}",
        flush=True,
    )
    return ratio <= target


def measure_model(name: str, folder: Path, levels: list[int], scratch: Path) -> bool:
    from bench.onnx.models import example_inputs, export

    model, met = export(name, folder), True
    if name.endswith("_past"):
        flags = []
        prefill = roofline(model, decoder_inputs(model, 0, PROMPT_TOKENS))
        decode = roofline(model, decoder_inputs(model, PROMPT_TOKENS, 1))
    else:
        inputs = example_inputs(model)
        flags = [f"--shape={key}={'x'.join(map(str, x.shape))}" for key, x in inputs.items()]
        bound = roofline(model, inputs)
    for level in levels:
        cost = compile_in_process(model, scratch, f"-O{level}", *flags)
        npu = Simulator(scratch)
        if name.endswith("_past"):
            one, two = (npu.figures([0] * PROMPT_TOKENS, tokens) for tokens in (1, 2))
            summed = ("cycles_total", "roofline_cycles", "dram_bytes_read", "dram_bytes_write")
            met &= report(f"{name} prefill", level, one, prefill, cost)
            met &= report(
                f"{name} decode", level, {k: two[k] - one[k] for k in summed}, decode, cost
            )
        else:
            met &= report(name, level, npu.figures(), bound, cost)
    return met


def speed(folder: Path, names: list[str], levels: list[int]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        met = [measure_model(name, folder, levels, Path(scratch)) for name in names or MODELS]
    return all(met)


def scaling() -> bool:
    """Ten times the layers should cost about ten times as much."""
    costs = []
    with tempfile.TemporaryDirectory() as scratch:
        for blocks in (40, 400):
            model = Path(scratch) / "model.onnx"
            onnx.save(encoder(tokens=256, width=128, heads=4, blocks=blocks), model)
            costs.append(compile_in_process(model, Path(scratch) / "out"))
            print(f"{blocks} blocks: {costs[-1]}", flush=True)
    return costs[1].cpu_seconds <= 13 * costs[0].cpu_seconds


def billion() -> bool:
    """1.1 billion random parameters, in the sizes of TinyLlama."""
    sizes = {"layers": 22, "heads": 32, "kv_heads": 4, "size": 64, "inner": 5632}
    with tempfile.TemporaryDirectory() as scratch:
        model, out = Path(scratch) / "model.onnx", Path(scratch) / "out"
        onnx.save(llama(**sizes, vocabulary=32000, weights_file=model.with_suffix(".data")), model)
        cost = compile_in_process(model, out, "--context=2048")
        figures = Simulator(out).figures([0] * 2000, 2)
    ratio = figures["cycles_total"] / figures["roofline_cycles"]
    print(f"1.1 B parameters, 2,048 tokens: {cost}; 2,000 tokens take {ratio:.3f} x roofline")
    return cost.wall_seconds <= 60 and cost.megabytes <= 8192
