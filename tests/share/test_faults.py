"""Clients that die, stop or misbehave, and state that is damaged."""

import os
import random
import shutil
import signal
import struct
import subprocess
import time

import pytest

OCCUPY = "loop launch 2000 1"
WORK = "loop launch 300 1"
ROSTER = "GPU-f0f0f0f0-f0f0-f0f0-f0f0-f0f0f0f0f0f0.roster1"
PROMISE = 0.1


def held_pair(stage, **settings):
    server, job = stage.client("high", **settings), stage.client("low", **settings)
    server.do(OCCUPY)
    job.do(WORK)
    time.sleep(0.1)
    return server, job


def seconds_to_resume(job, action):
    before, start = job.do("finished"), time.monotonic()
    action()
    while job.do("finished") < before + 3 and time.monotonic() < start + 5:
        time.sleep(0.002)
    return time.monotonic() - start


def in_time(trial):
    """The best of three, since the machine may be busy with something else."""
    return any(trial() < PROMISE for _ in range(3))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM, None])
def test_the_others_go_on_when_a_client_ends_or_stops(stage, fault):
    def trial():
        server, job = held_pair(stage)
        if fault:
            return seconds_to_resume(job, lambda: server.process.send_signal(fault))
        server.do("launch 2000 100")
        return seconds_to_resume(job, server.process.stdin.close) - 0.05  # Its loop ends first.

    assert in_time(trial)


def test_a_stopped_server_holds_again_when_it_continues(stage):
    server, job = held_pair(stage)
    server.process.send_signal(signal.SIGSTOP)
    assert job.progress(0.3) > 20
    server.process.send_signal(signal.SIGCONT)
    time.sleep(0.1)
    assert any(job.progress() == 0 for _ in range(3))


def test_a_forked_child_does_not_keep_its_parents_place(stage):
    server = stage.client("high", name="server")
    child = server.do("fork")
    try:
        server.process.kill()
        server.process.wait()
        assert stage.top() == {}
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_server_that_makes_no_progress_lets_the_job_through(stage):
    server, job = stage.client("high"), stage.client("low")
    server.do("launch 2000000 1")
    job.do(WORK)
    assert job.progress(0.5) > 20


def test_under_mps_the_server_can_free_while_gates_are_closed(stage, mps):
    server, _ = held_pair(stage, **mps)
    assert server.do("time free 0") < 3_000_000


@pytest.mark.parametrize(
    ("prelude", "ending"),
    [("sync", signal.SIGINT), ("sync", signal.SIGTERM), ("handle-interrupts", signal.SIGINT)],
)
def test_under_mps_a_client_drains_before_it_ends(stage, tmp_path, prelude, ending):
    mps = tmp_path / "mps"
    server, job = stage.client("high", FAKE_CUDA_MPS=mps), stage.start("low", FAKE_CUDA_MPS=mps)
    job.do(f"{prelude}; launch 1 1; sync; sleep 30000")
    server.do(OCCUPY)
    job.do("launch 1000 100")
    job.ask("sleep 20000000")  # ThreadSanitizer delivers signals only in calls that it knows.
    job.process.send_signal(ending)
    assert job.process.wait(10) == -ending
    server.do("stop; sleep 20000")
    issued, finished, _ = struct.unpack("qqq", mps.read_bytes())
    assert issued == finished


@pytest.mark.parametrize("size", [0, 100, 1 << 20, 3 << 20])
def test_a_damaged_or_outdated_state_file_does_no_harm(stage, size):
    stage.state.mkdir()
    for name in (ROSTER, ROSTER.replace("roster1", "roster0")):
        (stage.state / name).write_bytes(random.Random(size).randbytes(size))
    server, job = held_pair(stage)
    assert any(job.progress() == 0 for _ in range(3))
    server.do("stop")
    assert job.progress() > 20
    assert len(stage.top()) == 1  # Both have the same name.


def test_state_that_is_overwritten_while_in_use_heals(stage):
    server, job = held_pair(stage)
    with open(stage.state / ROSTER, "r+b") as roster:
        roster.write(random.Random(0).randbytes(1 << 20))
    time.sleep(0.2)
    assert any(job.progress() == 0 for _ in range(3))
    server.do("stop")
    assert job.progress() > 20
    assert job.do("stop; disorders") == 0


def test_a_memory_cap_outlasts_damage_to_the_state(stage):
    job = stage.client("low", memory="1G")
    address = job.do("allocate plain 600")
    with open(stage.state / ROSTER, "r+b") as roster:
        roster.write(random.Random(0).randbytes(1 << 20))
    assert job.do("sleep 100000; free-memory") == 1024 - 600
    assert job.do(f"free {address}; allocate plain 1000") > 0


def test_state_that_is_truncated_while_in_use_grows_back(stage):
    server, job = held_pair(stage)
    os.truncate(stage.state / ROSTER, 0)
    time.sleep(0.2)
    assert any(job.progress() == 0 for _ in range(3))
    assert list(stage.top()) == ["actor"]
    server.do("stop")
    assert job.progress() > 20
    assert job.do("stop; disorders") == 0


@pytest.mark.parametrize("prelude", ["sync", "report-crashes"])
def test_a_programs_own_bus_error_still_ends_it(stage, prelude):
    program = stage.start("low")
    program.do(f"{prelude}; launch 1 1; sync")
    program.ask("sleep 20000000")
    program.process.send_signal(signal.SIGBUS)
    assert program.process.wait(10) != 0


@pytest.mark.parametrize(
    "failure", ["cuDeviceGetUuid_v2=999", "cuEventCreate=2", "cuEventQuery=700"]
)
def test_a_failure_of_sluices_own_calls_leaves_the_program_running(stage, failure):
    server, job = (stage.start(level, FAKE_CUDA_FAIL=failure) for level in ("high", "low"))
    assert server.do("launch 100 300; sync; finished") == 300
    assert job.do("launch 100 300; sync; finished") == 300
    server.finish()
    job.finish()


def in_namespaces(*options):
    wrapper = ["unshare", "--map-root-user", "--mount", *options]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip("needs to make namespaces")
    return wrapper


def test_clients_that_share_only_the_state_folder(stage):
    wrapper = in_namespaces("--pid", "--fork", "--kill-child", "--ipc", "--mount-proc")
    server, job = held_pair(stage, wrapper=wrapper)
    assert any(job.progress() == 0 for _ in range(3))
    assert stage.top()["actor"]["pids"] == [1]
    assert seconds_to_resume(job, server.process.kill) < 1


def test_a_full_disk_costs_only_the_scheduling(stage):
    stage.state.mkdir()
    mount = f'mount -t tmpfs -o size=4k none {stage.state} && exec "$@"'
    job = stage.start("low", wrapper=[*in_namespaces(), "sh", "-c", mount, "sh"])
    assert job.do("launch 100 50; sync; finished") == 50
    job.finish()


@pytest.mark.skipif(not os.path.exists("/proc/self/pagemap"), reason="needs the kernel's page map")
def test_a_system_that_forbids_private_code_costs_only_that(stage, capfd):
    mount = 'mount --bind /dev/full /proc/$$/mem && exec "$@"'
    server = stage.start(
        "high", code="private", wrapper=[*in_namespaces(), "sh", "-c", mount, "sh"]
    )
    assert server.do("launch 100 50; sync; sleep 300000; finished") == 50
    server.finish()
    assert capfd.readouterr().err.count("code stays shared") == 1


def test_a_storm_of_faults(stage):
    """SLUICE_FAULTS sets how many; 1,000 take a minute or so."""
    draw = random.Random(0)

    def recruit():
        actor = stage.start(draw.randrange(8))
        kernels = f"launch {draw.choice([100, 500, 2000])} {draw.randint(1, 4)}"
        actor.do(f"loop {kernels}; sync; sleep {draw.randint(10_000, 200_000)}")
        return actor

    actors, stopped = [recruit() for _ in range(32)], set()
    for _ in range(int(os.environ.get("SLUICE_FAULTS", "150"))):
        time.sleep(draw.random() * 0.02)
        index = draw.randrange(len(actors))
        victim = actors[index]
        if victim in stopped:
            victim.process.send_signal(signal.SIGCONT)
            stopped.remove(victim)
        elif draw.random() < 0.4:
            victim.process.send_signal(signal.SIGSTOP)
            stopped.add(victim)
        else:
            assert victim.do("disorders") == 0
            victim.process.kill()
            victim.process.communicate()
            actors[index] = recruit()

    # The stopped stay stopped, whatever they were holding.
    for survivor in (actor for actor in actors if actor not in stopped):
        assert survivor.do("stop; launch 100 5; sync; unfinished") == 0
        assert survivor.do("disorders") == 0
    last = stage.client("low")
    assert in_time(lambda: last.do("time launch 100 1, sync") / 1e6)
