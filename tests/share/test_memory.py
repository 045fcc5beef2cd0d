"""The memory cap, on the fake driver. Sizes are in MiB."""

import pytest

OUT_OF_MEMORY = -2


@pytest.mark.parametrize(
    ("way", "free"),
    [
        ("plain", "free"),
        ("pooled", "free-async"),
        ("own-pool", "free-async"),
        ("virtual", "release"),
        ("array", "destroy-array"),
    ],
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


def test_the_device_is_as_large_as_the_cap(stage):
    assert stage.start("low", memory="1G").do("device-memory") == 1024
    assert stage.start("low").do("device-memory") == 16384


def test_what_a_pool_keeps_counts_until_it_is_needed(stage, tmp_path):
    card = {"FAKE_CUDA_MEMORY": tmp_path / "memory"}
    job, outsider = stage.client("low", memory="1G", **card), stage.start(**card)
    job.do(f"free-async {job.do('allocate own-pool 800')}")
    assert job.do("free-memory") == 224
    assert job.do("allocate plain 800") > 0
    assert outsider.do("free-memory") == 16384 - 800


def test_a_pool_on_the_host_is_not_charged(stage):
    assert stage.client("low", memory="1G").do("allocate host-pool 2000; free-memory") == 1024


def test_a_graphs_allocations_count_when_it_runs(stage):
    job = stage.client("low", memory="1G")
    held = job.do("graph-allocate 600; allocate plain 600")
    assert job.do("replay") == -OUT_OF_MEMORY
    assert job.do(f"free {held}; replay") == 0
    assert job.do("sync; free-memory") == 424


def test_nvml_reports_the_cap_and_the_clients_own_use(stage):
    script = """
pointer, device, info = ctypes.c_uint64(), ctypes.c_void_p(), (ctypes.c_uint64 * 3)()
assert cu.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(100 << 20)) == 0
nvml = ctypes.CDLL("libnvidia-ml.so.1")
nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(device))
assert nvml.nvmlDeviceGetMemoryInfo(device, info) == 0
assert [size >> 20 for size in info] == [1024, 924, 100]
"""
    stage.python(script, "--memory", "1G").finish()


def test_a_reset_gives_memory_back(stage):
    assert stage.client("low", memory="1G").do("allocate plain 600; reset; free-memory") == 1024


def test_with_no_cap_the_driver_decides(stage):
    job = stage.client("low", name="job")
    assert job.do("allocate plain 20000") == OUT_OF_MEMORY
    assert job.do("allocate plain 100; total-memory") == 16384
    assert stage.top()["job"]["memory_bytes"] == 100 << 20
