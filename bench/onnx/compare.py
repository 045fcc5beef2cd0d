"""Sluice beside onnxruntime on the CPU: error, latency, cold start and peak memory.

python -m bench.onnx [NAME...] [--exporter dynamo|torchscript] [--device CUDA] [--threads N]
"""

import argparse
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import sluice
from bench.onnx import deployed, engines

EXPORTED = ["resnet18", "resnet50", "mobilenet_v2", "vit", "bert", "gpt2", "gpt2_past"]
NAMES = [*EXPORTED, *deployed.CASES]


def cases(args: argparse.Namespace):
    for name in args.names:
        if name in deployed.CASES:
            yield name, *deployed.CASES[name](args.folder)
            continue
        from bench.onnx import models

        for exporter in [args.exporter] if args.exporter else models.EXPORTERS:
            path = models.export(name, args.folder, exporter)
            yield f"{name} ({exporter})", path, models.example_inputs(path)


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def largest_error(ours: list, theirs: list) -> float:
    """Over the largest element of its output."""
    return max(np.abs(a - b).max() / np.abs(b).max() for a, b in zip(ours, theirs, strict=True))


def error_and_latencies(path: Path, inputs: dict, args: argparse.Namespace) -> list[float]:
    """The largest error, and each engine's median seconds."""
    runs = [engines.load(engine, path, args.device) for engine in engines.NAMES]
    error = largest_error(*(run(inputs) for run in runs))

    samples: list[list[float]] = [[], []]
    for _ in range(args.rounds):
        for run, times in zip(runs, samples, strict=True):
            time.sleep(0.1)  # The other engine's idle threads spin for a while.
            run(inputs)
            times += [engines.seconds(run, inputs) for _ in range(3)]
    return [error, *map(statistics.median, samples)]


def row(label: str, path: Path, inputs: dict, args: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as os.environ["SLUICE_CACHE_DIR"]:
        folder = Path(os.environ["SLUICE_CACHE_DIR"], "compiled")
        runs = [("sluice", path), ("sluice", path), ("onnxruntime", path)]
        if args.compiled:
            sluice.onnx.compile(path, folder, args.device)
            runs[1] = "sluice", folder
        starts = [
            in_fresh_process(engines.start, engine, source, args.device, inputs)
            for engine, source in runs
        ]
        error, ours, theirs = in_fresh_process(error_and_latencies, path, inputs, args)
    weights = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
    cells = [
        label,
        f"{error:.0e}",
        f"{ours * 1e3:.1f} / {theirs * 1e3:.1f} = {ours / theirs:.2f}",
        " / ".join(f"{seconds:.2f}" for seconds, _ in starts),
        f"{weights / 1e6:.0f}",
        " / ".join(f"{peak / weights:.2f}" for _, peak in starts[1:]),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--exporter", choices=["dynamo", "torchscript"])
    parser.add_argument("--device", default="CPU", help="for Sluice; onnxruntime stays on the CPU")
    parser.add_argument("--threads", type=int, help="with 1, times are CPU time, not wall time")
    parser.add_argument("--compiled", action="store_true", help="start from a compiled folder too")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="for exports")
    args = parser.parse_args()
    if args.threads:
        os.environ["OMP_NUM_THREADS"] = str(args.threads)

    print(
        "| Model | Error | Latency, ms: Sluice / onnxruntime"
        f" | First result, s: no cache / {'compiled' if args.compiled else 'cached'} / onnxruntime"
        " | Weights, MB | Peak memory over weights: Sluice / onnxruntime |"
    )
    print("|---" * 6 + "|")
    for label, path, inputs in cases(args):
        print(row(label, path, inputs, args), flush=True)
