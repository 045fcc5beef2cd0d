"""After a deliberate change, `python -m examples.npu.golden` rewrites the expected files."""

import json
from unittest.mock import ANY

import pytest

from bench.npu.networks import cosine, reference_outputs
from examples.npu import golden
from sluice.npu import Simulator


def read(path):
    # Scales come from float arithmetic, whose last bits differ between processors.
    return json.loads(path.read_text(), parse_float=lambda text: pytest.approx(float(text), 1e-3))


@pytest.mark.parametrize("name", golden.BLOCKS)
def test_every_stage_is_as_recorded(tmp_path, name):
    golden.compile_block(name, tmp_path)
    for stage in golden.STAGES:
        made = json.loads((tmp_path / f"{stage}.json").read_text())
        recorded = read(golden.HERE / name / f"{stage}.json")
        if stage == "cmdq":
            recorded["metadata"]["stamp"] = ANY  # It follows every bit of every scale.
        assert made == recorded, stage

    npu, inputs = Simulator(tmp_path), {"x": golden.samples()[0]}
    assert (
        cosine(npu.run(inputs)["y"], reference_outputs(golden.BLOCKS[name](), inputs)["y"]) > 0.999
    )
    assert npu.figures()["cycles_total"] == read(tmp_path / "schedule.json")["expected_cycles"]
