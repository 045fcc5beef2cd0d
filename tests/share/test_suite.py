"""The sharing suite drives real LLM servers. Here a mock stands in for both."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from bench.sharing.streaming import Reply

ROOT = Path(__file__).parents[2]


@pytest.fixture
def suite(stage, tmp_path):
    for name in ("vllm", "llama-server"):
        mock = Path(__file__).parent / "programs" / "llm_server.py"
        (tmp_path / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" "{mock}" "$@"')
        (tmp_path / name).chmod(0o755)

    def run(fault, modes):
        (model := tmp_path / "model").write_text(fault)
        command = [sys.executable, "-m", "bench.sharing", f"vllm:llama-cpp:{modes}"]
        command += ["--vllm-model", model, "--llama-cpp-model", model, "--output", tmp_path]
        environment = stage.environment | {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "SLUICE_BENCH_BUILD": str(stage.sluice.parents[1]),
        }
        command += ["--seconds", "0", "--requests", "10"]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    return run


def test_tokens_are_timed_and_a_mode_that_changes_them_is_caught(suite, tmp_path):
    result = suite("drifts", "time-slicing,sluice")
    assert result.returncode == 1 and "replies differ" in result.stderr
    plain, under_sluice = json.loads((tmp_path / "sharing.json").read_text())
    for samples in (plain["alone"], plain["served"], under_sluice["served"]):
        assert (len(samples["from arrival"]), len(samples["latency"])) == (10, 160)
        assert min(samples["from arrival"]) > 0
    assert set(plain["same"]) == {True} and set(under_sluice["same"]) == {False}


@pytest.mark.parametrize(
    ("fault", "cause"), [("dies", "no such architecture"), ("fails", "out of blocks")]
)
def test_a_servers_failure_is_named(suite, fault, cause):
    result = suite(fault, "time-slicing")
    assert result.returncode == 1 and cause in result.stderr


def test_replies_overlap_from_their_sending_to_their_last_token():
    first, second, third = (Reply("", "", sent, [sent + 1, sent + 2]) for sent in (0, 1.5, 3.6))
    assert first.overlaps(second) and second.overlaps(first)
    assert not (first.overlaps(first) or second.overlaps(third) or third.overlaps(second))
