"""Long kernels take a detour through part of the SMs."""

import pytest

MIXED = "launch 3000 1; launch 1 2;" * 5 + "sync"


def confined_of_mixed(stage, company="high", prelude="sync", **settings):
    stage.client(company, **settings)
    job = stage.client("low", **{"confine": "50%", **settings})
    job.do(f"{prelude}; {MIXED}; confined")
    count = job.do(f"{MIXED}; confined")
    assert job.do("disorders") == job.do("unfinished") == 0
    return count


@pytest.mark.parametrize("prelude", ["sync", "stream", f"{MIXED}; reset"])
def test_long_kernels_are_confined_and_stay_in_order(stage, mps, prelude):
    # One may run as given, to be timed.
    assert confined_of_mixed(stage, prelude=prelude, **mps) in (4, 5)


@pytest.mark.parametrize(
    "change",
    [
        {"confine": "100%"},
        {"company": "low"},
        {"prelude": "blocks 16"},  # One wave, whose blocks may wait for each other.
        {"FAKE_CUDA_FAIL": "cuGreenCtxCreate=801"},
    ],
)
def test_they_run_as_given_where_that_would_be_useless_or_unsafe(stage, mps, change):
    assert confined_of_mixed(stage, **mps, **change) == 0


def test_nothing_is_confined_without_mps(stage):
    assert confined_of_mixed(stage) == 0


def test_an_enclosure_that_is_not_used_is_closed(stage, mps, capfd):
    stage.client("high", **mps)
    job = stage.client("low", confine="50%", log_level="info", **mps)
    job.do(f"{MIXED}; {MIXED}")
    assert capfd.readouterr().err.count("confined to") == 1
    job.do(f"sleep 1100000; launch 1 1; sync; sleep 20000; {MIXED}")
    assert capfd.readouterr().err.count("confined to") == 1
    assert job.do("disorders") == job.do("unfinished") == 0
