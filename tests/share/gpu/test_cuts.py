"""Kernels that are cut by rewriting, and attention that is cut through cuDNN, keep their bits."""

import re

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(150)]
FINELY = {"flags": ["--gate-interval", "20us"], "SLUICE_LOG_LEVEL": "debug"}


@pytest.fixture(autouse=True)
def server(programs):
    programs.environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    programs.read(programs.start("wait", flags=["--priority", "high"]))


def rewritten(capfd):
    log = capfd.readouterr().err
    assert "sluice: warning" not in log
    return {name: int(took) for name, took in re.findall(r"rewrote (\S+) in (\d+) ms", log)}


def test_two_hundred_of_pytorchs_kernels(programs, capfd):
    types = ["float32", "float16", "bfloat16"]
    pairs = [
        [programs.start("kernels:pytorch", one, **how) for how in ({}, FINELY)] for one in types
    ]
    for plain, cut in pairs:
        assert programs.finish(cut, timeout=140) == programs.finish(plain)
    kernels = rewritten(capfd)
    print(f"{len(kernels)} kernels were rewritten, in {sum(kernels.values())} ms")
    assert len(kernels) >= 200


@pytest.mark.parametrize(
    ("maker", "mark"), [("inductor", "triton_"), ("jax", "fusion"), ("cupy", "places")]
)
def test_kernels_that_are_made_at_run_time(programs, capfd, maker, mark):
    pytest.importorskip({"inductor": "triton"}.get(maker, maker))
    plain, cut = (programs.start(f"kernels:{maker}", **how) for how in ({}, FINELY))
    assert programs.finish(cut) == programs.finish(plain)
    names = list(rewritten(capfd))
    assert any(mark in name for name in names), names


def test_xlas_graphs_stay_cut_through_their_updates(programs, capfd):
    pytest.importorskip("jax")
    programs.environment["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"  # Or two runs may differ.
    plain, cut = (programs.start("kernels:jax_training", **how) for how in ({}, FINELY))
    assert programs.finish(cut) == programs.finish(plain)
    log = capfd.readouterr().err
    assert "rewrote" in log and "a graph gets" not in log and "can't follow" not in log, log


def test_two_hundred_steps_give_the_same_losses(programs, capfd):
    plain, cut = (programs.start("train", 200, **how) for how in ({}, FINELY))
    assert programs.finish(cut) == programs.finish(plain)
    assert rewritten(capfd)


def test_attention(programs, capfd):
    plain = programs.start("kernels:attention")
    cut = programs.run("kernels:attention", flags=[], SLUICE_LOG_LEVEL="debug")
    log = capfd.readouterr().err
    print(*re.findall(".*(?:attention in|runs whole).*", log), sep="\n")
    for name, (bits, of_queries) in programs.finish(plain).items():
        assert cut[name][0] == bits, name
        assert cut[name][1] == pytest.approx(of_queries, rel=1e-3), name
    assert log.count("slices is cut") == 2 * len(cut)
