"""`sluice agent` by itself. `tests/cluster/` has it under a kubelet and Slurm."""

import json
import re
import shutil
import signal
import socket
import subprocess
from http.client import HTTPConnection
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

DASHBOARD = Path(__file__).parents[2] / "deploy/helm/sluice/dashboards/sluice.json"


def get(agent, path):
    connection = HTTPConnection(*agent.address, timeout=10)
    connection.request("GET", path)
    response = connection.getresponse()
    return response.status, response.read().decode()


def scrape(agent):
    families = text_string_to_metric_families(get(agent, "/metrics")[1])
    return [sample for family in families for sample in family.samples]


def values(agent, name, label):
    return {each.labels[label]: each.value for each in scrape(agent) if each.name == name}


def test_metrics_tell_who_is_held(stage):
    agent = stage.agent()
    stage.held_pair(name="either")
    expected = {(0, False), (7, True)}

    def states():
        priority, held = (values(agent, f"sluice_{x}", "id") for x in ("priority", "held_ratio"))
        return {(priority[id], held.get(id, 0) > 0.5) for id in priority}

    assert stage.eventually(lambda: states() == expected)
    assert get(agent, "/healthz") == (200, "ok\n")
    queried = set(re.findall(r"sluice_\w+", json.dumps(json.loads(DASHBOARD.read_text()))))
    assert queried and stage.eventually(lambda: queried <= {each.name for each in scrape(agent)})


def test_names_and_labels_stay_text(stage):
    agent = stage.agent()
    name = 'a"} 1\nsluice_clients{x="\\'
    labels = 'pod=p"\\\n\udcff,gpu=mine,__name__=x,9=y,no key,a b=c,=,pod=again,team=a=b'
    stage.client("low", name=name, labels=labels)
    assert stage.eventually(lambda: values(agent, "sluice_priority", "client"))
    (sample,) = [each for each in scrape(agent) if each.name == "sluice_priority"]
    assert sample.labels.pop("gpu").startswith("GPU-") and sample.labels.pop("id")
    assert sample.labels == {"client": name.replace("\n", " "), "pod": 'p"\\ \ufffd', "team": "a=b"}


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"GET /metrics?x=1 HTTP/1.0\n\n", 200),
        (b"HEAD /healthz HTTP/1.1\r\n\r\n", 200),
        (b"GET /other HTTP/1.1\r\n", 404),
        (b"POST /metrics HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 405),
        (b"GET\r\n", 400),
        (b"\x16\x03\x01\x02\x00", 400),
        (b"GET /" + b"a" * 100_000, 431),
    ],
    ids=lambda value: str(value)[:24],
)
def test_each_request_gets_its_status_while_others_stall(stage, sent, status):
    agent = stage.agent()
    stalled = [socket.create_connection(agent.address) for _ in range(100)]
    stalled[-1].sendall(b"GET /met")
    with socket.create_connection(agent.address, timeout=10) as peer:
        peer.sendall(sent)
        assert int(peer.makefile("rb").readline().split()[1]) == status


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_clients_dont_notice_a_restart(stage, ending):
    agent = stage.agent()
    server, job = stage.held_pair()
    agent.process.send_signal(ending)
    assert agent.process.wait() == (0 if ending == signal.SIGTERM else -ending)
    assert job.comes_to_a_stop()
    agent = stage.agent("--listen", "{}:{}".format(*agent.address))
    assert sorted(values(agent, "sluice_priority", "id").values()) == [0, 7]
    server.do("stop")
    assert job.goes_on()


def test_it_opens_a_new_folder_to_all_and_puts_it_back(stage):
    agent = stage.agent()
    assert stage.state.stat().st_mode & 0o7777 == 0o1777
    stage.state.rename(stage.state.with_name("gone"))
    assert stage.eventually(lambda: len(list(stage.state.glob("*"))) == 2)
    assert stage.state.stat().st_mode & 0o7777 == 0o1777

    shutil.rmtree(stage.state)
    stage.state.touch()
    assert stage.eventually(lambda: get(agent, "/healthz")[0] == 503)
    assert str(stage.state) in get(agent, "/healthz")[1]


def test_it_leaves_the_mode_of_a_folder_that_was_there(stage):
    stage.state.mkdir(0o750)
    stage.agent()
    assert stage.state.stat().st_mode & 0o7777 == 0o750


def test_a_gpu_is_lost_and_comes_back(stage, tmp_path):
    lost = tmp_path / "lost"
    agent = stage.agent(FAKE_NVML_LOST=str(lost))
    for change, health in [(lost.touch, [1, 0]), (lost.unlink, [1, 1])]:
        change()
        assert stage.eventually(
            lambda goal=health: list(values(agent, "sluice_gpu_healthy", "gpu").values()) == goal
        )


def test_a_gpu_that_mig_splits_is_left_out(stage):
    assert len(values(stage.agent(FAKE_NVML_MIG="1"), "sluice_gpu_healthy", "gpu")) == 1


def test_bad_flags_are_refused(stage):
    taken = "{}:{}".format(*stage.agent().address)
    for flags, cause in [
        (["--listen", taken], "Address already in use"),
        (["--listen", "9410"], "expected HOST:PORT"),
        (["--listen", "127.0.0.1:99999"], "expected HOST:PORT"),
        (["--listen", "none", "--jobs-per-gpu", "0"], "expected 1 to 32"),
        (["--listen", "none", "--kubernetes", "--kubelet-dir", stage.state], "--kubernetes: "),
    ]:
        result = stage.run("agent", *flags)
        assert result.returncode == 2 and cause in result.stderr


def test_the_device_plugin_refuses_bad_calls_and_goes_on(stage, tmp_path_factory):
    if not (stage.sluice.parents[1] / "libexec").exists() or not shutil.which("curl"):
        pytest.skip("needs a build with gRPC, and curl")
    kubelet = tmp_path_factory.mktemp("k")  # A socket's path has to be short.
    (kubelet / "device-plugins").mkdir()
    agent = stage.agent("--kubernetes", "--kubelet-dir", kubelet, "--install-dir", kubelet / "lib")

    def status(method, message):
        command = ["curl", "-s", "--noproxy", "*", "--http2-prior-knowledge", "-m", "10"]
        command += ["--unix-socket", kubelet / "device-plugins/sluice-low.sock", "-D", "-"]
        command += ["-H", "content-type: application/grpc", "-H", "te: trailers", "-o", "/dev/null"]
        command += ["--data-binary", "@-", f"http://localhost/v1beta1.DevicePlugin/{method}"]
        frame = b"\0" + len(message).to_bytes(4) + message
        headers = subprocess.run(command, input=frame, capture_output=True).stdout
        return int(re.search(rb"grpc-status: (\d+)", headers)[1])

    def first_field(value):
        return b"\n" + bytes([len(value)]) + value

    ok, invalid_argument = 0, 3
    share = f"{min(values(agent, 'sluice_gpu_healthy', 'gpu'))}.low0".encode()
    assert status("PreStartContainer", first_field(b"../outside")) == invalid_argument
    assert status("PreStartContainer", b"") == invalid_argument
    assert status("Allocate", first_field(first_field(share) * 2)) == invalid_argument
    assert status("Allocate", b"\xff" * 100) != ok
    assert status("Allocate", first_field(first_field(share))) == ok
    assert not list(kubelet.rglob("*.env"))


def test_it_listens_on_loopback_unless_told_otherwise(stage):
    command = [*stage.in_namespaces("--net"), stage.sluice, "agent"]
    with subprocess.Popen(command, env=stage.environment, stdout=subprocess.PIPE) as agent:
        lines = [agent.stdout.readline() for _ in range(2)]
        agent.kill()
    assert lines[1] == b"Listening on: 127.0.0.1:9410\n"
