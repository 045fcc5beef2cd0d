"""Real programs behave under Sluice as they do without it."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120)]


def operations(trace):
    return [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]


def calls_in(trace, category="library"):
    """The function of each call, and its FLOPs and bytes."""
    events = [event for event in operations(trace) if event["cat"] == category]
    return [(event["name"].split("(")[0], event["args"]) for event in events]


def test_the_doctor_finds_nothing_wrong(cli):
    result = cli("doctor")
    assert result.returncode == 0, result.stdout + result.stderr


def test_hooks_see_every_kernel_that_the_profiler_does(programs):
    counts = programs.run("profile_a_step", flags=[])
    assert counts["hooked"] == counts["profiled"] > 100


def test_training_gives_the_same_losses(programs):
    plain, threaded = programs.start("train"), programs.start("train_in_a_thread", flags=[])
    programs.serving()
    losses = programs.run("train", flags=[])
    assert losses == programs.finish(plain)
    assert losses[-1] < losses[0]

    threads = programs.finish(threaded)
    assert threads["losses"] == losses
    assert threads["streams"][0] < threads["streams"][1] and threads["restored"]
    # The forward passes alone are under a hundred kernels a step.
    assert threads["kernels"]["job"] > 12 * 200


def test_triton_kernels_are_seen(programs):
    assert programs.run("use_triton", flags=[]) == {"kernels": 7, "value": 7}


@pytest.mark.parametrize("default_stream", ["legacy", "per-thread"])
def test_a_static_runtime_started_by_a_shell_script(programs, tmp_path, default_stream):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    program, script, trace = tmp_path / "program", tmp_path / "start.sh", tmp_path / "trace.json"
    source = Path(__file__).with_name("static_runtime.cu")
    subprocess.run(
        ["nvcc", f"--default-stream={default_stream}", source, "-o", program], check=True
    )
    script.write_text(f"#!/bin/sh\n{program}\nexit $?\n")
    script.chmod(0o755)

    programs.serving()
    assert programs.run(script, flags=["--trace", trace]) == [1115, 0]
    kinds = [event["cat"] for event in operations(trace)]
    assert (kinds.count("kernel"), kinds.count("graph")) == (6, 3)


def test_a_global_capture_survives_another_threads_work(programs):
    programs.serving()
    assert programs.run("capture_beside_a_thread", flags=[]) == [200, 0]


@pytest.mark.parametrize("code", ["shared", "private"])
def test_forked_loader_workers(programs, code):
    assert programs.run("load_with_forked_workers", flags=["--code", code]) == [9900, 1]


def test_background_streams_that_wait_for_each_other(programs):
    programs.serving()
    assert programs.run("wait_across_streams", flags=[]) == 599


LONG_CALLS = {
    "product": {
        "cublasGemmEx",
        "cublasGemmStridedBatchedEx",
        "cublasLtMatmul",
        "cublasSgemm_v2",
        "cublasSgemmStridedBatched",
    },
    "convolution": {"cudnnBackendExecute"},
}


@pytest.mark.parametrize("way", ["eager", "graph"])
@pytest.mark.parametrize(("kind", "least_slices"), [("product", 5), ("convolution", 2)])
def test_sliced_calls_keep_their_bits(programs, tmp_path, kind, least_slices, way):
    plain = programs.start("run_long_calls", kind, way)
    programs.serving()
    trace = tmp_path / "trace.json"
    sliced = programs.run("run_long_calls", kind, way, flags=["--trace", trace])
    assert sliced == programs.finish(plain)
    functions = [function for function, _ in calls_in(trace)]
    assert set(functions) == LONG_CALLS[kind]
    assert len(functions) > least_slices * 6 * len(sliced)


def test_the_rest_of_cublas_with_scalars_on_the_device(programs, tmp_path):
    plain = programs.start("call_cublas")
    programs.serving()
    trace = tmp_path / "trace.json"
    results = programs.run("call_cublas", flags=["--trace", trace])
    assert results == programs.finish(plain)
    assert {status for status, _ in results} == {0}
    functions = [function for function, _ in calls_in(trace)]
    assert len(set(functions)) == len(results) < len(functions)


def test_confined_kernels_stay_in_order(programs, capfd):
    programs.serving("--mps", "--slowdown", "0%")
    flags = ["--mps", "--confine", "50%", "--rewrite", "off"]
    result = programs.run("chain_long_kernels", flags=flags, SLUICE_LOG_LEVEL="info")
    assert result == [20, 2**21 - 2, 22]
    # A pause closes the first partition, and the context's release the second.
    assert capfd.readouterr().err.count("long kernels are confined to") == 3


def test_compiled_kernels_come_in_slices(programs):
    plain = programs.start("run_compiled")
    programs.serving()
    sliced = programs.run("run_compiled", flags=[])
    assert sliced["results"] == programs.finish(plain)["results"]
    assert sliced["kernels"] > 8


@pytest.mark.parametrize("legacy", [False, True])
def test_convolutions_are_recorded_with_their_flops(programs, tmp_path, legacy):
    trace = tmp_path / "trace.json"
    api = {"TORCH_CUDNN_V8_API_DISABLED": str(int(legacy))}
    programs.run("convolve_both_ways", flags=["--trace", trace], **api)
    calls = calls_in(trace)
    assert [cost["flops"] for _, cost in calls] == [2 * 8 * 24 * 30 * 30 * 16 * 9] * 3
    assert all(function.startswith("cudnnConv" if legacy else "cudnnBack") for function, _ in calls)


def test_batch_norm_is_recorded_with_its_bytes(programs, tmp_path):
    trace = tmp_path / "trace.json"
    assert programs.run("normalise_batch", flags=["--trace", trace]) == [0, True]
    assert [(function, cost["bytes"]) for function, cost in calls_in(trace)] == [
        (f"cudnnBatchNormalizationForwardTraining{suffix}", 3 * 4 * 8 * 16 * 32 * 32)
        for suffix in ("", "Ex")
    ]


def test_pytorchs_collectives_are_recorded(programs, tmp_path):
    trace = tmp_path / "trace.json"
    programs.serving()
    assert programs.run("all_reduce", tmp_path, flags=["--trace", trace]) == [1, 2]
    assert calls_in(trace, "collective")


def test_each_collective_and_group_is_recorded_with_its_bytes(programs, tmp_path):
    trace = tmp_path / "trace.json"
    programs.serving()
    results = programs.run("call_nccl", flags=["--trace", trace])
    assert all(results.values())
    recorded = {function: cost["bytes"] for function, cost in calls_in(trace, "collective")}
    assert recorded == dict.fromkeys(results, 1 << 20) | {"ncclGroupEnd": 2 << 20}


@pytest.mark.parametrize("allocator", ["", "backend:cudaMallocAsync", "expandable_segments:True"])
def test_the_memory_cap(programs, allocator):
    result = programs.run("fill_memory", flags=["--memory", "2G"], PYTORCH_ALLOC_CONF=allocator)
    assert result["capacity"] == 2 << 30
    assert 7 <= result["blocks"] <= 8


def test_orion_threads_calling_mm(programs, preload_library):
    result = programs.run("orion_threads", LD_PRELOAD=str(preload_library))
    assert result["results"] == {"0": [0, True], "1": [1, True]} and result["after"]
    assert min(result["kernels"]["0"], result["kernels"]["7"]) >= 50
