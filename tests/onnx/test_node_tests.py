"""The node tests of the onnx package. bench/onnx/node_tests.py runs all of them compiled."""

import random
from pathlib import Path

from bench.onnx import node_tests, op_table


def passed_of(names, device):
    endings = {name: node_tests.run_case(device, name) for name in names}
    assert {name: end for name, end in endings.items() if end[0] not in ("passed", "refused")} == {}
    return sum(ending == "passed" for ending, _ in endings.values())


def test_each_passes_or_is_refused_in_the_interpreter():
    names = list(node_tests.all_cases())
    assert passed_of(names, "INTERPRETER") >= 0.75 * len(names)


def test_a_sample_passes_compiled(device):
    assert passed_of(random.Random(0).sample(sorted(node_tests.all_cases()), 30), device) >= 15


def test_the_manual_lists_the_ops_of_the_code():
    manual = Path(__file__).parents[2] / "docs" / "onnx-ops.md"
    assert manual.read_text() == op_table.markdown()
