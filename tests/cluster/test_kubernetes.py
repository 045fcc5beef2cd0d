"""The chart on a node with two simulated GPUs."""

import json
from pathlib import Path

import pytest

from tests.cluster.kubernetes import Kubernetes, Pod, get, kubectl
from tests.cluster.node import JOB, ROOT, SERVER, run, scrape, wait_for

CHART = ROOT / "deploy/helm/sluice"
LOST = Path("/run/sluice/lost")
SHOW_GPUS = "echo $NVIDIA_VISIBLE_DEVICES"


def install(*settings):
    values = {
        "image": {"repository": "localhost/agent", "tag": "1", "pullPolicy": "Never"},
        "jobsPerGpu": 3,
        "extraEnv": [{"name": "FAKE_NVML_LOST", "value": str(LOST)}],
        "metrics": {"dashboard": True},
    }
    command = ["helm", "upgrade", "--install", "sluice", CHART, "-n", "kube-system", "-f", "-"]
    run(*command, *settings, input=json.dumps(values))


def offers(high, low):
    def offered():
        resources = get("node", "node1")["status"]["allocatable"]
        return int(resources["sluice.gpu/high"]), int(resources["sluice.gpu/low"])

    return wait_for(lambda: offered() == (high, low))


def agent():
    (pod,) = get("-n", "kube-system", "pods", "-l", "app.kubernetes.io/component=agent")["items"]
    return pod


def clients(metric):
    return {each["pod"]: each for each in scrape(agent()["status"]["podIP"], metric)}


@pytest.fixture(scope="module")
def node():
    node = Kubernetes()
    kubectl("label", "node", "node1", "sluice.gpu/enabled=true")
    kubectl("create", "namespace", "team")
    kubectl("label", "namespace", "team", "pod-security.kubernetes.io/enforce=restricted")
    install()
    assert offers(2, 6)
    yield node
    node.stop()


@pytest.fixture(autouse=True)
def no_pods_left(node):
    yield
    kubectl("delete", "-n", "team", "pods", "--all")


def test_jobs_go_to_the_least_busy_gpu():
    Pod("server", "high", SERVER)
    wait_for(lambda: clients("sluice_busy_seconds_total")["server"]["value"] > 3)
    assert Pod("job", "low", SHOW_GPUS).result() != [clients("sluice_priority")["server"]["gpu"]]


def test_a_job_yields_to_a_server_through_restarts_and_deletions(node):
    LOST.touch()  # So both land on the other GPU.
    assert offers(1, 3)
    # A pod's own variables set its cap, but neither its priority nor whether it is scheduled.
    job = Pod("job", "low", JOB, SLUICE_PRIORITY="high", SLUICE_MEMORY="2G", LD_PRELOAD="")
    assert job.goes_on()
    server = Pod("server", "high", SERVER, user=2000)
    assert server.goes_on() and job.stops()

    assert wait_for(lambda: clients("sluice_held_ratio")["job"]["value"] > 0.5)
    told = clients("sluice_memory_cap_bytes")["job"]
    assert (told["namespace"], told["container"], told["client"]) == ("team", "main", "team/job")
    assert told["value"] == 2 << 30

    old = agent()["metadata"]["name"]
    kubectl("delete", "-n", "kube-system", "pod", old)
    assert job.stops()
    assert wait_for(lambda: set(clients("sluice_priority")) == {"job", "server"})
    assert offers(1, 3)

    socket = Path("/var/lib/kubelet/device-plugins/sluice-low.sock")
    made = socket.stat().st_ctime_ns
    node.restart_kubelet()
    wait_for(lambda: socket.stat().st_ctime_ns != made)
    LOST.unlink()  # A change shows that the new kubelet is listening.
    assert offers(2, 6)
    assert Pod("later", "high", SHOW_GPUS).result() != [told["gpu"]]
    assert server.goes_on() and job.stops()

    server.delete()
    assert job.goes_on()
    job.delete()
    assert wait_for(lambda: clients("sluice_priority") == {})


def test_each_share_is_a_gpu():
    (gpus,) = Pod("two", "low", SHOW_GPUS, 2).result()
    assert len(set(gpus.split(","))) == 2
    three = Pod("three", "low", SHOW_GPUS, 3)
    assert "asks for that many GPUs" in wait_for(lambda: three.status()["message"])


def test_a_quota_governs_priority():
    kubectl("create", "quota", "-n", "team", "servers", "--hard=requests.sluice.gpu/high=0")
    wait_for(lambda: get("-n", "team", "quota", "servers")["status"]["used"])
    with pytest.raises(AssertionError, match="exceeded quota"):
        Pod("server", "high", SERVER)
    kubectl("delete", "quota", "-n", "team", "servers")


def test_the_dashboard_is_installed_whole():
    installed = get("-n", "kube-system", "configmap", "sluice-dashboard")["data"]["sluice.json"]
    assert json.loads(installed) == json.loads((CHART / "dashboards/sluice.json").read_text())


def test_pods_are_pointed_at_the_nodes_mps_daemon():
    install("--set", "mps=true")
    wait_for(Path("/run/sluice/state/mps-node/started").exists)
    Path("/dev/shm/of-the-node").write_text("shared")
    script = (
        "cat $CUDA_MPS_PIPE_DIRECTORY/started; echo $CUDA_MPS_CLIENT_PRIORITY; cat /dev/shm/of*"
    )
    assert Pod("job", "low", script).result() == ["-d", "-multiuser-server", "1", "shared"]
