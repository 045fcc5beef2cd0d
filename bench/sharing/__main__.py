"""python -m bench.sharing [SERVER[@LOAD[xBURST]]:JOB[:MODE,...]]..."""

import argparse
import json
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from bench.sharing import costs, report
from bench.sharing.engines import ENGINES
from bench.sharing.modes import BASE_MODES
from bench.sharing.suite import Case, Pair, Suite, gpu_name, started

JOBS = ("resnet50-train", "gpt2-train", "lora-train", "gemm8k", "gemm8k-graph")
INSTALLED = [name for name, engine in ENGINES.items() if shutil.which(engine.program)]
CASES = [
    *(f"{server}:{job}" for server in ("bert-graph", "llm") for job in JOBS),
    *(f"bert-graph:{job}" for job in ("gpt2-inductor", "llama-train", "llama-graph", "copies")),
    *(["bert-graph:jax-train"] if find_spec("jax") else []),
    "bert-graph@20x8:gpt2-train",
    "bert-graph:resnet50-compiled:sluice-mps",
    "bert-graph:gpt2-compiled:sluice-mps",
    "bert-graph@50:resnet50-train",
    "bert-eager:resnet50-train",
    "bert-eager:resnet50-train:sluice-mps+server-code=private",
    "llm-serve@50:lora-train",
    "llm-serve@90:lora-train",
    "bert-graph:resnet50-train:streams,sluice-threads",
    *(f"{server}:{job}" for server in INSTALLED for job in ("gpt2-train", "llama-train")),
    *(["bert-graph:llama-cpp"] if "llama-cpp" in INSTALLED else []),
]


def parse_case(text: str, modes: str) -> Case:
    served, job, *own_modes = text.split(":")
    server, _, load = served.partition("@")
    load, _, burst = load.partition("x")
    pair = Pair(server, job, float(load or 20) / 100, int(burst or 1))
    return pair, (own_modes or [modes])[0].split(",")


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--modes", default=",".join(BASE_MODES[:4]), help="%(default)s")
    parser.add_argument("--seconds", type=float, default=3, help="of requests, at the least")
    parser.add_argument("--requests", type=int, help="at the least; by default enough for the tail")
    for name in ENGINES:
        parser.add_argument(f"--{name}-model", dest=name, type=Path, help="or random weights, 1 B")
    parser.add_argument("--first", choices=["job", "server"], default="job", help="to start")
    parser.add_argument("--together", action="store_true", help="all jobs at once, if they fit")
    parser.add_argument("--overhead", action="store_true", help="alone, and in idle company")
    parser.add_argument("--kernels", metavar="MODE", help="list each job's longest under it")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    return parser.parse_args(arguments)


def models_for(cases: list[Case], options: argparse.Namespace) -> dict[str, Path]:
    wanted = ENGINES.keys() & {program for pair, _ in cases for _, program in pair.sides}
    for name in wanted:
        if not shutil.which(ENGINES[name].program):
            sys.exit(f"{name} needs {ENGINES[name].program} on the PATH")
    given = vars(options)
    return {name: given[name] or ENGINES[name].random_model(options.output) for name in wanted}


def measure(cases: list[Case], options: argparse.Namespace) -> Iterator[dict]:
    """Each mode's processes hold all of these cases' programs at once."""
    needs = cases + [
        (pair, costs.MODES) for pair, _ in cases if options.overhead and costs.covers(pair)
    ]
    with started(
        [name for _, names in needs for name in names], models_for(cases, options)
    ) as modes:
        suite = Suite(modes, options.seconds, options.requests)
        suite.build(needs, options.first)
        for pair, names in cases:
            yield from suite.run(pair, names)
        if options.overhead:
            costs.print_overheads(suite)
        if options.kernels:
            costs.print_longest_kernels(suite, options.kernels)


def main(arguments: list[str] | None = None) -> None:
    options = parse_arguments(arguments)
    groups: dict[str, list[Case]] = defaultdict(list)
    for pair, names in (parse_case(case, options.modes) for case in options.cases):
        groups["" if options.together else pair.job].append((pair, names))
    options.output.mkdir(parents=True, exist_ok=True)

    gpu, results = gpu_name(), []
    print(f"{gpu}, {options.first} first\n\n{report.HEADER}")
    for cases in groups.values():
        for result in measure(cases, options):
            results.append(result)
            print(report.row(result), flush=True)
            (options.output / "sharing.json").write_text(json.dumps(results))
    report.plot(results, gpu, options.output / "sharing.png")
    print(f"\nThe samples and a plot are in {options.output}")
    if not all(all(result["same"]) for result in results):
        sys.exit("Some replies differ from the first that their prompts got")


if __name__ == "__main__":
    main()
