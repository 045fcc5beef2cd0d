"""The agent, several ranks, and a program of CUDA 12, on a real GPU."""

import os
import re
import shutil
import statistics
import subprocess
import time
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.share.conftest import eventually
from tests.share.gpu.test_programs import operations

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(60)]
MPS_CONTROL = shutil.which("nvidia-cuda-mps-control")
CUDA_12 = os.environ.get("SLUICE_TEST_CUDART_12")
CUBLAS_12 = os.environ.get("SLUICE_TEST_CUBLAS_12")


def start_agent(programs):
    command = [*programs.sluice, "agent", "--mps", "--listen", "127.0.0.1:0"]
    agent = subprocess.Popen(command, env=programs.environment, stdout=subprocess.PIPE, text=True)
    programs.started.append(agent)
    agent.address = [agent.stdout.readline() for _ in range(2)][1].split()[-1]
    return agent


def samples(agent, name):
    connection = HTTPConnection(agent.address, timeout=10)
    connection.request("GET", "/metrics")
    text = connection.getresponse().read().decode()
    return sorted(map(float, re.findall(rf"^sluice_{name}{{.*}} (\S+)$", text, re.MULTILINE)))


@pytest.mark.skipif(not MPS_CONTROL, reason="needs MPS")
def test_two_clients_share_the_agents_daemon_through_its_restart(programs, capfd):
    agent = start_agent(programs)
    flags = ["--mps", "--name", "job"]
    job = programs.start("serve", flags=flags, SLUICE_LOG_LEVEL="info")
    server = programs.serving("--mps")
    programs.read(job)
    state = Path(programs.environment["SLUICE_STATE_DIR"])
    assert "under MPS" in capfd.readouterr().err and not (state / "mps").exists()

    agent.terminate()
    assert agent.wait(10) == 0
    time.sleep(1)
    agent = start_agent(programs)
    before = samples(agent, "kernels_total")
    time.sleep(2.5)
    assert samples(agent, "priority") == [0, 7] and set(samples(agent, "gpu_healthy")) == {1}
    assert all(a < b for a, b in zip(before, samples(agent, "kernels_total"), strict=True))
    print(re.search("VmRSS.*", Path(f"/proc/{agent.pid}/status").read_text())[0])
    for client in (job, server):
        print(file=client.stdin, flush=True)
        assert programs.finish(client) > 0

    agent.terminate()
    assert agent.wait(10) == 0
    at_daemon = os.environ | {"CUDA_MPS_PIPE_DIRECTORY": str(state / "mps-node")}
    ask = {"input": b"get_server_list\n", "capture_output": True, "timeout": 10, "env": at_daemon}
    assert eventually(lambda: subprocess.run([MPS_CONTROL], **ask).returncode != 0)


def test_a_rank_waits_for_a_late_one_outside_the_collective(programs, tmp_path, capfd):
    settings = {"SLUICE_CLIENT": "job", "SLUICE_LOG_LEVEL": "info"}
    traces = [tmp_path / f"{rank}.json" for rank in (0, 1)]
    ranks = [
        programs.start("ranks:train", rank, tmp_path, flags=["--trace", trace], **settings)
        for rank, trace in enumerate(traces)
    ]
    programs.serving()
    time.sleep(0.1)
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    results = [programs.finish(rank, timeout=40) for rank in ranks]
    assert results == [[3 * step for step in range(20)]] * 2

    spans = [each["dur"] / 1000 for each in operations(traces[0]) if each["cat"] == "collective"]
    late = capfd.readouterr().err.count("a rank is late")
    print("Rank 0's collectives, in ms:", [round(span, 1) for span in spans], "given up:", late)
    # While one starts up, the other may give up on it.
    assert len(spans) >= 20 and statistics.median(spans) < 25 and late <= 2


@pytest.mark.skipif(not CUDA_12, reason="SLUICE_TEST_CUDART_12 names no libcudart.so.12")
def test_a_program_of_cuda_12_is_scheduled_and_capped(programs, tmp_path):
    programs.serving()
    trace = tmp_path / "trace.json"
    result = programs.run("cuda12:count", CUDA_12, flags=["--trace", trace, "--memory", "1G"])
    assert result == {"release": 12, "threads": 11 * 128, "is_capped": True}
    kinds = [event["cat"] for event in operations(trace)]
    assert (kinds.count("kernel"), kinds.count("graph")) == (5, 3)


@pytest.mark.skipif(not (CUDA_12 and CUBLAS_12), reason="needs SLUICE_TEST_CUBLAS_12 too")
@pytest.mark.parametrize("slicing", ["exact", "always"])
def test_a_matmul_of_cublas_12_is_seen_and_cut(programs, tmp_path, slicing):
    programs.serving()
    trace, times = tmp_path / "trace.json", 8
    program = ["cuda12:multiply", CUDA_12, CUBLAS_12, times]
    plain = programs.start(*program)
    result = programs.run(*program, flags=["--trace", trace, "--slice", slicing])
    calls = [event for event in operations(trace) if event["name"].startswith("cublasDgemm")]
    print(f"{times} matmuls came as {len(calls)} calls")
    assert result["release"] == 12 and len(calls) >= times
    assert result == programs.finish(plain) if slicing == "exact" else len(calls) > 2 * times
