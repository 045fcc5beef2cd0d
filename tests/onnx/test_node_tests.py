"""The node tests of the onnx package. bench/onnx/node_tests.py runs all of them compiled."""

import random
from pathlib import Path

from bench.onnx import node_tests, op_table

REFUSED = set(Path(__file__).with_name("refused.txt").read_text().split())


def surprises(names, device):
    """The tests that don't pass though refused.txt lacks them, and those in it that do."""
    endings = {name: node_tests.run_case(device, name) for name in names}
    return {
        name: ending
        for name, ending in endings.items()
        if ending[0] not in (["refused"] if name in REFUSED else node_tests.ACCEPTED)
    }


def test_all_pass_in_the_interpreter_but_the_listed_refusals():
    assert node_tests.all_cases().keys() >= REFUSED
    assert surprises(node_tests.all_cases(), "INTERPRETER") == {}


def test_a_sample_ends_alike_compiled(device):
    assert surprises(random.Random(0).sample(sorted(node_tests.all_cases()), 30), device) == {}


def test_the_manual_lists_the_ops_of_the_code():
    manual = Path(__file__).parents[2] / "docs" / "onnx-ops.md"
    assert manual.read_text() == op_table.markdown()
