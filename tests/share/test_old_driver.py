"""On a driver of CUDA 12.0, what needs a later one is switched off, and the rest works."""

import pytest


@pytest.fixture(autouse=True)
def old_driver(stage):
    stage.environment["LD_LIBRARY_PATH"] = f"{stage.build}/fake/old:{stage.build}/fake"


def test_a_job_is_held_and_its_kernels_have_no_names(stage):
    server, job = stage.held_pair(name="either")
    server.do("stop")
    assert job.goes_on()
    assert stage.top()["either"]["longest_kernels"][0]["name"].startswith("kernel_")


def test_a_graph_is_held_in_front(stage):
    server, job = stage.client("high"), stage.client("low")
    assert job.do("graph 300 3; replay; sync; tally") == 3
    server.do("loop launch 2000 1")
    job.do("loop replay")
    assert job.comes_to_a_stop()


def test_long_kernels_run_unconfined(stage, mps):
    stage.client("high", **mps)
    job = stage.client("low", confine="50%", **mps)
    assert job.do("launch 3000 1; sync;" * 10 + "confined") == job.do("unfinished") == 0


def test_the_doctor_names_what_is_off(stage):
    report = stage.run("doctor").stdout
    assert all(loss in report for loss in ("no names", "one gate in front", "--confine"))
    stage.environment["LD_LIBRARY_PATH"] = f"{stage.build}/fake"
    assert "features" not in stage.run("doctor").stdout
