"""Runs the node tests that the onnx package generates, and counts how they end.

python -m bench.onnx.node_tests [--device CPU|CUDA|INTERPRETER] [--match REGEX] [--jobs N]
"""

import argparse
import collections
import functools
import multiprocessing
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.runner import Runner

import sluice

# These expect 1.9e-7, the rounding of NumPy's float32 FFT, where the true value is 0. Their
# tolerance is 1e-7, so the exact answer fails them.
EXPECT_ROUNDING = {"test_dft_inverse", "test_dft_inverse_opset19"}
ACCEPTED = ("passed", "random", "inexact")


@functools.cache
def all_cases() -> dict[str, TestCase]:
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in collect_testcases(None)}


def as_array(value) -> np.ndarray:
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def is_random(case: TestCase) -> bool:
    """Whether it expects the very numbers that NumPy drew, which no runner can give."""
    return any(node.op_type in ("Bernoulli", "RandomUniformLike") for node in case.model.graph.node)


def run_case(device: str, name: str) -> tuple[str, str]:
    """Gives "passed", "random", "inexact", "refused", "wrong" or "failed", and the reason."""
    case = all_cases()[name]
    try:
        model = sluice.onnx.Backend.prepare(case.model, device)
        for inputs, expected in case.data_sets:
            outputs = model.run([as_array(x) for x in inputs])
            expected = [as_array(x) for x in expected]
            if is_random(case):
                assert [(x.dtype, x.shape) for x in outputs] == [
                    (x.dtype, x.shape) for x in expected
                ]
                return "random", ""
            if name in EXPECT_ROUNDING:
                exact = np.fft.ifft(np.float64(inputs[0]) @ [1, 1j], axis=1)
                wanted = np.float32(np.stack([exact.real, exact.imag], -1))
                Runner.assert_similar_outputs([wanted], outputs, rtol=case.rtol, atol=case.atol)
                return "inexact", ""
            Runner.assert_similar_outputs(expected, outputs, rtol=case.rtol, atol=case.atol)
    except sluice.UnsupportedError as error:
        return "refused", str(error)
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())
    except sluice.Error as error:
        return "failed", str(error)
    return "passed", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="CPU")
    parser.add_argument("--match", default="", help="only the tests whose names match")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--refusals", action="store_true", help="print each refusal too")
    parser.add_argument("--record", type=Path, help="write the refused tests' names to this file")
    args = parser.parse_args()

    names = [name for name in all_cases() if re.search(args.match, name)]
    counts: collections.Counter[str] = collections.Counter()
    refused = []
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork")) as pool:
        endings = pool.map(functools.partial(run_case, args.device), names)
        for name, (ending, reason) in zip(names, endings, strict=True):
            counts[ending] += 1
            if ending == "refused":
                refused.append(f"{name}\n")
            if ending not in ACCEPTED and (ending != "refused" or args.refusals):
                print(f"{ending}: {name}: {reason[:300]}", flush=True)
    if args.record:
        args.record.write_text("".join(sorted(refused)))
    print(f"onnx {onnx.__version__} on {args.device}, {len(names)} tests: {dict(counts)}")
    sys.exit(counts["wrong"] + counts["failed"] > 0)


if __name__ == "__main__":
    main()
