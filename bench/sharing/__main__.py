"""python -m bench.sharing [SERVER[@LOAD]:JOB[:MODE,...]]..."""

import argparse
import json
from pathlib import Path

from bench.sharing import costs, report
from bench.sharing.modes import BASE_MODES
from bench.sharing.suite import Pair, Suite, started

JOBS = ("resnet50-train", "gpt2-train", "lora-train", "gemm8k", "gemm8k-graph")
CASES = [
    *(f"{server}:{job}" for server in ("bert-graph", "llm") for job in JOBS),
    "bert-graph:resnet50-compiled",
    "bert-graph:gpt2-compiled",
    "bert-graph@50:resnet50-train",
    "bert-eager:resnet50-train",
    "llm-serve@50:lora-train",
    "llm-serve@90:lora-train",
    "bert-graph:resnet50-train:streams,sluice-threads",
]


def parse_case(text: str, modes: str) -> tuple[Pair, list[str]]:
    served, job, *own_modes = text.split(":")
    server, _, load = served.partition("@")
    return Pair(server, job, float(load or 20) / 100), (own_modes or [modes])[0].split(",")


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--modes", default=",".join(BASE_MODES[:4]), help="%(default)s")
    parser.add_argument("--seconds", type=float, default=3, help="of requests, at the least")
    parser.add_argument("--first", choices=["job", "server"], default="job", help="to start")
    parser.add_argument("--overhead", action="store_true", help="of running alone, and of a hook")
    parser.add_argument("--kernels", metavar="MODE", help="list each job's longest under it")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    options = parse_arguments(arguments)
    cases = [parse_case(case, options.modes) for case in options.cases]
    pairs = [pair for pair, _ in cases]
    names = [name for _, names in cases for name in names] + [*costs.MODES] * options.overhead
    options.output.mkdir(parents=True, exist_ok=True)

    results = []
    with started(names) as modes:
        suite = Suite(modes, pairs, options.seconds)
        gpu = suite.build(options.first)
        suite.build("server" if options.first == "job" else "job")
        if options.overhead:
            costs.print_overheads(suite)

        print(f"{gpu}, {options.first} first\n\n{report.HEADER}")
        for pair, names in cases:
            for name in names:
                results.append(suite.run(pair, name))
                print(report.row(results[-1]), flush=True)
                (options.output / "sharing.json").write_text(json.dumps(results))
        if options.kernels:
            costs.print_longest_kernels(suite, options.kernels)
    report.plot(results, gpu, options.output / "sharing.png")
    print(f"\nThe samples and a plot are in {options.output}")


if __name__ == "__main__":
    main()
