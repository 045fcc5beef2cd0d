"""Times Sluice beside eager PyTorch and TorchInductor, in turns, and prints Markdown tables."""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

from bench.compiler.cases import CASES, GROUPS
from bench.compiler.measure import BACKENDS, Result
from bench.compiler.workers import run_all


def print_table(title: str, rows: dict[str, dict[str, float]]) -> None:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    if not columns:
        return
    if len(rows) > 1:
        values = {c: [row.get(c, 0) for row in rows.values()] for c in columns}
        means = {c: statistics.geometric_mean(v) for c, v in values.items() if min(v) > 0}
        rows = {**rows, "geometric mean": means}
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{row[c]:.3g}' if c in row else '' for c in columns)} |")


def report(group: str, results: dict[str, Result], on_gpu: bool) -> None:
    def table(title: str, row_of: Any) -> None:
        print_table(f"{group}: {title}", {name: row_of(r) for name, r in results.items()})

    def compile_seconds(r: Result) -> dict[str, float]:
        times = r.first_call_seconds
        timed = [b for b in ("sluice", "inductor") if b in times and "tracing" in times]
        return {b: times[b] - times["tracing"] for b in timed}

    def over_sluice(r: Result) -> dict[str, float]:
        others = r.seconds.keys() - {"sluice"} if "sluice" in r.seconds else ()
        return {b: t / r.seconds["sluice"] for b, t in r.seconds.items() if b in others}

    table(
        "share of copy bandwidth",
        lambda r: {b: r.copy_seconds / t for b, t in r.seconds.items() if r.copy_seconds},
    )
    if group != "kernels" or not on_gpu:
        table("ms a call", lambda r: {b: 1e3 * t for b, t in r.seconds.items()})
    table("time over Sluice's", over_sluice)
    table("seconds of the first call", lambda r: r.first_call_seconds)
    table("back-end compile seconds", compile_seconds)
    table("peak GB", lambda r: {b: n / 1e9 for b, n in r.peak_bytes.items()})
    table("error against eager", lambda r: {b: e for b, e in r.error.items() if b != "eager"})
    for name, result in results.items():
        if result.profile:
            print(f"\n{name}:\n{result.profile}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.compiler", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of: {', '.join([*GROUPS, *CASES])}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, help="by default, all that suit")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="of inference")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--caches", type=Path, help="a folder to reuse, so compiles are not cold")
    parser.add_argument("--jobs", type=int, default=1, help="cases that compile at the same time")
    parser.add_argument("--seconds", type=float, default=1, help="of timing, for each case")
    parser.add_argument("--profile", action="store_true", help="list Sluice's kernels on a GPU")
    parser.add_argument("--json", type=Path, help="a file that gains a line for each case")
    options = parser.parse_args()

    on_gpu = options.device == "cuda"
    usual = [group for group in GROUPS if group != "smoke"]
    chosen = options.cases or (usual if on_gpu else ["kernels", "call", "bert-1", "resnet50-1"])
    names = [name for choice in chosen for name in GROUPS.get(choice, [choice])]
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"no such case: {', '.join(unknown)}")
    for_gpus = () if on_gpu else ("max-autotune", "sluice-timed")
    options.backends = options.backends or [b for b in BACKENDS if b not in for_gpus]
    if not on_gpu:
        options.backends = [backend for backend in options.backends if backend != "reduce-overhead"]

    results = run_all(names, options)
    machine = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{machine}, PyTorch {torch.__version__}")
    for group, cases in GROUPS.items():
        report(group, {name: results[name] for name in cases if name in results}, on_gpu)
    return 0 if len(results) == len(names) else 1


if __name__ == "__main__":
    sys.exit(main())
