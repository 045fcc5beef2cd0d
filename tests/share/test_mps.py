"""The life of the MPS daemon, with a script in its place."""

import shutil
import subprocess
import tempfile
import time

import pytest

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


@pytest.fixture
def log(stage, tmp_path):
    """Gives what the daemon has done."""
    file, control = tmp_path / "log", tmp_path / "nvidia-cuda-mps-control"
    control.write_text(f"""#!/bin/sh
        cd "$CUDA_MPS_PIPE_DIRECTORY"
        if [ "$1" = -d ]; then
          (trap 'echo quit >>{file}; exit' TERM; for _ in $(seq 600); do sleep 0.1; done) &
          echo $! > nvidia-cuda-mps-control.pid; echo start >>{file}; exit
        fi
        [ -e nvidia-cuda-mps-control.pid ] || exit 1
        if [ "$(cat)" = quit ]; then kill $(cat *.pid); rm *.pid; fi
    """)
    control.chmod(0o755)
    stage.environment["PATH"] = f"{tmp_path}:{stage.environment['PATH']}"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        stage.environment["SLUICE_STATE_DIR"] = short
        yield lambda: file.read_text().split()


def start(stage, script):
    command = [stage.sluice, "run", "--mps", "--", "sh", "-c", script]
    process = subprocess.Popen(command, env=stage.environment, **PIPES)
    process.stdout.readline()
    return process


@pytest.mark.parametrize(
    "script",
    [
        "echo; read line",
        "exec 3<&0; setsid sh -c 'echo; read line' <&3 &",
        "{sluice} run --mps -- true; echo; read line",
    ],
    ids=["command", "worker that outlives it", "nested"],
)
def test_the_daemon_ends_after_its_last_process(stage, log, script):
    first = start(stage, script.format(sluice=stage.sluice))
    start(stage, "echo").communicate()
    time.sleep(0.6)
    assert log() == ["start"]
    first.communicate(b"\n")
    assert stage.eventually(lambda: log() == ["start", "quit"])


def test_the_daemon_ends_even_if_its_folder_is_deleted(stage, log):
    first = start(stage, "echo; read line")
    shutil.rmtree(stage.environment["SLUICE_STATE_DIR"])
    first.communicate(b"\n")
    assert stage.eventually(lambda: log() == ["start", "quit"])


def test_the_agents_daemon_serves_everyone_and_outlives_a_restart(stage, log):
    agent = stage.agent("--mps")
    client = start(stage, "echo; read line")
    agent.process.kill()
    agent.process.wait()
    time.sleep(0.6)
    agent = stage.agent("--mps")
    client.communicate(b"\n")
    time.sleep(0.6)
    assert log() == ["start"]
    agent.process.terminate()
    agent.process.wait()
    assert stage.eventually(lambda: log() == ["start", "quit"])


def test_the_agent_starts_its_daemon_again(stage, log):
    agent = stage.agent("--mps")
    stage.run("run", "--mps", "--", "sh", "-c", "echo quit | nvidia-cuda-mps-control")
    assert stage.eventually(lambda: sorted(log()) == ["quit", "start", "start"])
    agent.process.terminate()
    agent.process.wait()
    assert stage.eventually(lambda: log().count("quit") == 2)


def test_a_mig_instance_is_refused(stage):
    environment = stage.environment | {"FAKE_CUDA_NAME": "Simulated GPU MIG 1g.10gb"}
    result = stage.run("run", "--mps", "--", "echo", "ran", env=environment)
    assert (result.returncode, result.stdout) == (2, "") and "MIG instance" in result.stderr
    assert stage.run("run", "--", "echo", "ran", env=environment).stdout == "ran\n"
