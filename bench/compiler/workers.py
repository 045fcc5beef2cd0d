"""Runs cases in processes of their own."""

import json
import multiprocessing
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from typing import Any

import torch

from bench.compiler.cases import GROUPS
from bench.compiler.measure import Result, prepared


def run_share(names: list[str], options: Any, all_compiled: Any, turn: Any) -> dict[str, Result]:
    """Workers compile side by side, and then take turns on a quiet machine."""
    results = {}
    waited = False
    try:
        with prepared(names, options) as cases:
            waited = True
            all_compiled.wait()
            for case in cases:
                with turn:
                    result = results[case.name] = case.measure(options.seconds, options.profile)
                    if options.device == "cuda":
                        torch.cuda.empty_cache()
                    if options.json:
                        with options.json.open("a") as file:
                            print(json.dumps({"case": case.name, **asdict(result)}), file=file)
    except Exception:
        print(f"{', '.join(names)} failed:\n{traceback.format_exc()}", file=sys.stderr)
        if not waited:
            all_compiled.wait()
    return results


def run_all(names: list[str], options: Any) -> dict[str, Result]:
    # A model has a process to itself, so that its compile is cold and its memory its own.
    small = [name for name in names if name in GROUPS["kernels"] or name in GROUPS["call"]]
    shares = [small[i : i + 5] for i in range(0, len(small), 5)]
    shares += [[name] for name in names if name not in small]
    context = multiprocessing.get_context("spawn")
    results: dict[str, Result] = {}
    with context.Manager() as manager:
        for first in range(0, len(shares), options.jobs):
            batch = shares[first : first + options.jobs]
            shared = (options, manager.Barrier(len(batch)), manager.Lock())
            with ProcessPoolExecutor(len(batch), context, max_tasks_per_child=1) as pool:
                for job in [pool.submit(run_share, share, *shared) for share in batch]:
                    results |= job.result()
    return results
