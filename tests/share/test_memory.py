"""The memory cap, on the fake driver. Sizes are in MiB."""

import pytest

OUT_OF_MEMORY = -2


@pytest.mark.parametrize(
    ("way", "free"), [("plain", "free"), ("pooled", "free-async"), ("virtual", "release")]
)
def test_past_the_cap_comes_out_of_memory(stage, way, free):
    job = stage.client("low", memory="1G")
    first = job.do(f"allocate {way} 600")
    assert first > 0
    assert (job.do("free-memory"), job.do("total-memory")) == (424, 1024)
    assert job.do(f"allocate {way} 600") == job.do("allocate plain 600") == OUT_OF_MEMORY
    job.do(f"{free} {first}")
    assert job.do(f"allocate {way} 1024") > 0


def test_released_memory_counts_while_it_is_mapped(stage):
    job = stage.client("low", memory="1G")
    handle = job.do("allocate virtual 600")
    assert job.do(f"map {handle}; release {handle}; free-memory") == 424
    assert job.do("unmap; free-memory") == 1024


def test_a_clients_processes_share_its_cap_on_each_gpu(stage):
    first, second = (stage.client("low", memory="1G", client="one") for _ in range(2))
    first.do("allocate plain 600")
    assert second.do("allocate plain 600") == OUT_OF_MEMORY
    assert second.do("device 1; allocate plain 600") > 0
    first.process.kill()
    first.process.wait()
    assert second.do("device 0; allocate plain 600") > 0


def test_a_reset_gives_memory_back(stage):
    assert stage.client("low", memory="1G").do("allocate plain 600; reset; free-memory") == 1024


def test_with_no_cap_the_driver_decides(stage):
    job = stage.client("low", name="job")
    assert job.do("allocate plain 20000") == OUT_OF_MEMORY
    assert job.do("allocate plain 100; total-memory") == 16384
    assert stage.top()["job"]["memory_bytes"] == 100 << 20
