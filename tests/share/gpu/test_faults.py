"""Gates hold real work, and let it go when their closer can't."""

import os
import random
import signal
import time
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120)]


def tell(programs, process, line=""):
    print(line, file=process.stdin, flush=True)
    return programs.read(process)


def start_held_job(programs, way="eager", flags=()):
    job = programs.start("count_steps", way, flags=flags)
    server = programs.start("occupy", flags=["--priority", "high", "--slowdown", "0%", *flags])
    programs.read(job)
    programs.read(server)
    while steps_in(programs, job, 0.5):  # Its start-up may take a share.
        pass
    return server, job


def steps_in(programs, job, seconds):
    tell(programs, job)
    time.sleep(seconds)
    return tell(programs, job)


@pytest.mark.parametrize("way", ["eager", "graph"])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_job_goes_on_when_its_server_is_killed_or_stopped(programs, way, fault):
    server, job = start_held_job(programs, way)
    held = steps_in(programs, job, 0.5)
    server.send_signal(fault)
    try:
        # Other tests may be taking most of the GPU.
        assert len(steps_in(programs, job, 0.5)) > 3 * (len(held) + 1)
    finally:
        server.kill()


@pytest.mark.parametrize("way", ["eager", "graph"])
@pytest.mark.parametrize(
    "damage", [lambda file: os.truncate(file, 0), os.unlink], ids=["cut", "gone"]
)
def test_a_held_job_survives_the_loss_of_the_state_file(programs, way, damage):
    server, job = start_held_job(programs, way)
    for file in Path(programs.environment["SLUICE_STATE_DIR"]).glob("*.roster*"):
        damage(file)
    time.sleep(1)
    held = steps_in(programs, job, 0.5)
    server.terminate()
    assert any(len(steps_in(programs, job, 1)) > 3 * (len(held) + 1) for _ in range(10))


def test_a_job_starts_beside_a_server_that_is_never_idle_and_answers_ctrl_c(programs):
    programs.read(programs.start("occupy", flags=["--priority", "high"]))
    job = programs.start("count_steps", flags=[])
    programs.read(job)
    while steps_in(programs, job, 1):
        pass
    job.send_signal(signal.SIGINT)
    assert job.wait(20) == -signal.SIGINT


def kill_twenty_times(programs, victims):
    """Yields the time of each kill, at a random point of the victim's work."""
    draw = random.Random(0)
    for _ in range(20):
        victim = tell(programs, victims)
        time.sleep(0.1 + 0.1 * draw.random())
        os.kill(victim, signal.SIGKILL)
        yield time.monotonic()


@pytest.mark.timeout(200)
@pytest.mark.parametrize(
    ("victim", "priority", "survivor"), [("occupy", "high", "low"), ("count_steps", "low", "high")]
)
def test_either_side_survives_twenty_kills_of_the_other(programs, victim, priority, survivor):
    # The survivor is never idle, and each victim would otherwise wait a second to start.
    flags = ["--priority", priority, "--min-share", "10%"]
    victims = programs.start("respawn", victim, flags=flags)
    worker = programs.start("count_steps", flags=["--priority", survivor])
    programs.read(worker)
    waits = []
    for killed in kill_twenty_times(programs, victims):
        ends = []
        while sum(end > killed for end in ends) < 3:
            time.sleep(0.1)
            ends += tell(programs, worker)
        waits.append([end for end in ends if end > killed][2] - killed)
    print(f"three steps after each kill, in ms: {sorted(round(1000 * wait) for wait in waits)}")
    assert len(waits) == 20 and worker.poll() is None


@pytest.mark.timeout(300)
def test_a_soak_of_three_minutes_keeps_memory_flat_and_losses_unchanged(programs):
    plain = programs.start("train", 60)
    programs.serving()
    soaked = programs.finish(programs.start("soak", 180, flags=[]), timeout=240)
    assert soaked["outcomes"] == [programs.finish(plain)]

    rounds = soaked["memory"]
    half = len(rounds) // 2
    growth = [max(sizes[half:]) - max(sizes[:half]) for sizes in zip(*rounds, strict=True)]
    print(f"{len(rounds)} rounds; growth on the host and the GPU, server then job: {growth}")
    assert len(growth) == 4 and max(growth) < 32 << 20


def test_under_mps_the_server_can_allocate_and_load_and_the_job_can_be_interrupted(programs):
    server, job = start_held_job(programs, flags=["--mps"])
    for action in [
        "torch.empty(1 << 30, device='cuda'); torch.cuda.empty_cache()",
        "torch.ones(64, device='cuda').erfinv().sort().values.cpu()",
    ]:
        assert tell(programs, server, action) < 20

    job.send_signal(signal.SIGINT)
    assert job.wait(20) == -signal.SIGINT
    assert tell(programs, server, "assert torch.ones(4, device='cuda').sum().item() == 4") < 20
    server.terminate()
    assert server.wait(20) == -signal.SIGTERM
