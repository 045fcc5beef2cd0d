"""The agent, and several ranks, on a real GPU."""

import re
import shutil
import subprocess
import time
from http.client import HTTPConnection
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timeout(90),
    pytest.mark.skipif(not shutil.which("nvidia-cuda-mps-control"), reason="needs MPS"),
]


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


def test_two_ranks_sum_rightly_beside_a_server(programs, tmp_path, capfd):
    programs.serving("--mps")
    settings = {"SLUICE_CLIENT": "job", "SLUICE_LOG_LEVEL": "debug"}
    ranks = [
        programs.start("ranks:train", i, tmp_path, flags=["--mps"], **settings) for i in (0, 1)
    ]
    results = [programs.finish(rank, timeout=60) for rank in ranks]
    assert [each["sums"] for each in results] == [[3 * step for step in range(100)]] * 2
    log = capfd.readouterr().err
    print([each["seconds"] for each in results], log.count("a rank is late"), "timeouts")
    assert log.count("intercepted ncclCommInitRank") == 2
    # While one starts up, the other may give up on it.
    assert log.count("a rank is late") < 5
