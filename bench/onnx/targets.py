"""The files that people deploy, beside onnxruntime on one and two threads.

python -m bench.onnx.targets [NAME...] [--threads N...]
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import sluice
from bench.onnx import deployed, engines
from bench.onnx.compare import error_and_latencies, in_fresh_process, largest_error
from bench.onnx.deployed import Inputs

# How well the engines agree, and each one's seconds.
Result = tuple[str, float, float]


def load_both(path: Path) -> list[Callable]:
    return [engines.load(engine, path, "CPU") for engine in engines.NAMES]


def in_turns(runs: list[Callable], calls: list) -> list[float]:
    """Each engine's median seconds."""
    samples: list[list[float]] = [[] for _ in runs]
    for call in calls:
        for run, times in zip(runs, samples, strict=True):
            time.sleep(0.1)  # The other engine's idle threads spin for a while.
            times.append(engines.seconds(run, call))
    return [statistics.median(times) for times in samples]


def agreement(error: float, reference: Callable, inputs: Inputs) -> str:
    """With how far onnxruntime moves when each float input moves by its last bit."""
    floats = {name: x for name, x in inputs.items() if x.dtype == np.float32}
    if error < 1e-3 or not floats:
        return f"error {error:.0e}"
    nudged = inputs | {name: np.nextafter(x, np.float32(np.inf)) for name, x in floats.items()}
    return f"error {error:.0e}, its own {largest_error(reference(nudged), reference(inputs)):.0e}"


def one_input(path: Path, inputs: Inputs) -> Result:
    settings = argparse.Namespace(device="CPU", rounds=10)
    error, ours, theirs = error_and_latencies(path, inputs, settings)
    return agreement(error, engines.load("onnxruntime", path, "CPU"), inputs), ours, theirs


def new_sentences(path: Path, inputs: Inputs) -> Result:
    """Each timed sentence has a length that neither engine has met."""
    sentence = deployed.kokoro_sentence if "style" in inputs else deployed.piper_sentence
    length = next(iter(inputs.values())).shape[1]
    runs = load_both(path)
    error = largest_error(*(run(inputs) for run in runs))
    in_turns(runs, [sentence(length - 4), sentence(length - 3)])
    ours, theirs = in_turns(runs, [sentence(length + more) for more in range(1, 8)])
    return agreement(error, runs[1], inputs), ours, theirs


def generate(run: Callable, example: Inputs, seed: int, count: int = 32) -> list[int]:
    """Greedy decoding, from a random prompt and an empty cache."""
    past = {name: x[:, :, :0] for name, x in example.items() if name.startswith("past")}
    tokens, seen = np.random.default_rng(seed).integers(0, 1000, 8).tolist(), 0
    for _ in range(count):
        step = {
            "input_ids": np.array([tokens[seen:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(seen, len(tokens))[None],
        }
        logits, *present = run(step | past)
        past, seen = dict(zip(past, present, strict=True)), len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[-count:]


def decoding(path: Path, inputs: Inputs) -> Result:
    runs = [lambda seed, run=run: generate(run, inputs, seed) for run in load_both(path)]
    same = np.equal(*([run(seed) for seed in range(3)] for run in runs))
    ours, theirs = in_turns(runs, list(range(7)))
    return f"{same.sum()} of {same.size} tokens", ours, theirs


def first_result(path: Path, inputs: Inputs) -> Result:
    """From a compiled folder, in a new process each time."""
    with tempfile.TemporaryDirectory() as folder:
        sluice.onnx.compile(path, folder, "cpu")
        sources = list(zip(engines.NAMES, (Path(folder), path), strict=True))
        starts = [
            [in_fresh_process(engines.start, *source, "CPU", inputs)[0] for source in sources]
            for _ in range(5)
        ]
    ours, theirs = np.median(starts, axis=0)
    return "", ours, theirs


def bert(folder: Path) -> deployed.Case:
    from bench.onnx import models

    path = models.export("bert", folder, "torchscript")
    return path, models.example_inputs(path)


CASES = deployed.CASES | {"bert": bert}
MEASURES = {
    "all-MiniLM-L6-v2-int8": one_input,
    "resnet50-qdq": one_input,
    "piper": new_sentences,
    "kokoro": new_sentences,
    "ssdlite": one_input,
    "llama_past-4bit": decoding,
    "bert": first_result,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MEASURES), help=", ".join(MEASURES))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="for exports")
    args = parser.parse_args()

    columns = "".join(f" {count} thread{'s' * (count > 1)}, ms |" for count in args.threads)
    print(f"| Model | Timed | Agreement |{columns}\n{'|---' * (3 + len(args.threads))}|")
    for name in args.names:
        case, measure = CASES[name](args.folder), MEASURES[name]
        cells = []
        for count in args.threads:
            os.environ["OMP_NUM_THREADS"] = str(count)
            agrees, ours, theirs = in_fresh_process(measure, *case)
            cells.append(f"{ours * 1e3:.1f} / {theirs * 1e3:.1f} = {ours / theirs:.2f}")
        timed = measure.__name__.replace("_", " ")
        print(f"| `{name}` | {timed} | {agrees} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
