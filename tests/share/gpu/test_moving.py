"""Swapping and the cap, with real allocators."""

import json
import random
import subprocess
import time

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(150)]


@pytest.mark.parametrize(
    ("program", "allocator", "swaps"),
    [
        ("pytorch", "", 50),
        ("pytorch", "expandable_segments:True", 50),
        ("pytorch", "backend:cudaMallocAsync", 10),
        ("jax", "", 10),
    ],
)
def test_swaps_at_random_moments_change_no_bit(programs, program, allocator, swaps):
    pytest.importorskip(program.removeprefix("py"))
    programs.environment |= {
        "PYTORCH_ALLOC_CONF": allocator,
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.01",
    }

    def sluice(*arguments):
        return subprocess.check_output([*programs.sluice, *arguments], env=programs.environment)

    plain = programs.start(f"memory:{program}")
    job = programs.start("memory:repeat", program, flags=["--swap", "--name", "job"])
    programs.read(job)
    luck = random.Random(0)
    for _ in range(swaps):
        time.sleep(luck.uniform(0, 0.1))
        sluice("pause", "job")
        sluice("resume", "job")
    (report,) = json.loads(sluice("top", "--json"))["clients"]
    assert programs.finish(job) == [programs.finish(plain)]
    if "Async" not in allocator:
        assert report["swaps_in_total"] >= 0.9 * swaps


def test_a_swappable_tensor_can_go_to_another_process(programs):
    assert programs.run("memory:share_with_a_child", flags=["--swap"]) == [0, 1, 1]


def test_the_properties_and_nvml_report_the_cap(programs):
    assert programs.run("memory:sizes", flags=["--memory", "2G"]) == [2048, 2048, 512]
