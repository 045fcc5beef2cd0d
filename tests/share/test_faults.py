"""Clients that die, stop or misbehave, and state that is damaged."""

import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

TABLE = "GPU-f0f0f0f0-f0f0-f0f0-f0f0-f0f0f0f0f0f0.roster1"


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM, None])
def test_the_others_go_on_when_a_client_ends_or_stops(stage, fault):
    server, job = stage.held_pair()
    server.process.send_signal(fault) if fault else server.process.stdin.close()
    assert job.goes_on()


def test_a_forked_child_does_not_keep_its_parents_place(stage):
    server = stage.client("high", name="server")
    child = server.do("fork")
    try:
        server.process.kill()
        server.process.wait()
        assert stage.top() == {}
    finally:
        os.kill(child, signal.SIGKILL)


def test_under_mps_the_server_can_free_while_gates_are_closed(stage, mps):
    server, _ = stage.held_pair(**mps)
    assert server.do("free 0; launch 1 1") == 0  # Or else it hangs.


@pytest.mark.parametrize("size", [0, 100, 1 << 20, 3 << 20])
def test_a_damaged_or_outdated_state_file_does_no_harm(stage, size):
    stage.state.mkdir()
    for name in (TABLE, TABLE.replace("roster1", "roster0")):
        (stage.state / name).write_bytes(random.Random(size).randbytes(size))
    server, job = stage.held_pair()
    assert job.comes_to_a_stop()
    server.do("stop")
    assert job.goes_on()
    assert len(stage.top()) == 1  # Both have the same name.


def test_state_that_is_overwritten_while_in_use_heals(stage):
    server, job = stage.held_pair()
    with open(stage.state / TABLE, "r+b") as roster:
        roster.write(random.Random(0).randbytes(1 << 20))
    time.sleep(0.2)
    assert job.comes_to_a_stop()
    server.do("stop")
    assert job.goes_on()
    assert job.do("stop; disorders") == 0


def test_a_memory_cap_outlasts_damage_to_the_state(stage):
    job = stage.client("low", memory="1G")
    address = job.do("allocate plain 600")
    with open(stage.state / TABLE, "r+b") as roster:
        roster.write(random.Random(0).randbytes(1 << 20))
    assert job.do("sleep 100000; free-memory") == 1024 - 600
    assert job.do(f"free {address}; allocate plain 1000") > 0


def holdings(actor):
    folder = Path(f"/proc/{actor.process.pid}")
    tables = [line for line in (folder / "maps").read_text().splitlines() if " rw-s " in line]
    return len(tables), len(list((folder / "fd").iterdir())), actor.do("resources")


@pytest.mark.parametrize("prelude", ["sync", "bus-errors handle", "bus-errors block"])
@pytest.mark.parametrize("damage", ["truncate", "delete"])
def test_state_that_is_lost_while_in_use_heals_and_leaks_nothing(stage, damage, prelude):
    server, job = stage.start("high", name="server"), stage.start("low", name="job")
    blocks = "block" in prelude
    for program in (server, job):
        program.do(f"{prelude}; launch 1 1; sync" if blocks else f"launch 1 1; sync; {prelude}")
    stage.settle()
    job.do("launch 300 400; sync")
    before = holdings(job)
    server.do("loop launch 2000 1")
    for _ in range(3):
        job.do("launch 300 20")
        os.truncate(stage.state / TABLE, 0) if damage == "truncate" else shutil.rmtree(stage.state)
        job.do("launch 300 20")
        assert stage.eventually(lambda: len(stage.top()) == 2), (stage.top(), server.process.poll())
    job.do("loop launch 300 1")
    assert job.comes_to_a_stop()
    server.do("stop")
    assert job.do("stop; disorders") == 0
    assert stage.eventually(lambda: holdings(job) == before)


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


def test_clients_that_share_only_the_state_folder(stage):
    wrapper = stage.in_namespaces("--pid", "--fork", "--kill-child", "--ipc", "--mount-proc")
    server, job = stage.held_pair(wrapper=wrapper)
    assert job.comes_to_a_stop()
    assert stage.top()["actor"]["pids"] == [1]
    server.process.kill()
    assert job.goes_on()


def test_a_full_folder_stops_nobody_is_reported_and_heals(stage):
    stage.state.mkdir()
    script = f"""
        mount -t tmpfs -o size=2m none {stage.state} && cd {stage.state} || exit
        head -c 1500k /dev/zero > ballast
        sluice={stage.sluice}
        $sluice run --strict -- echo ran; echo strict $?
        show() {{ $sluice top --prometheus | grep ^sluice_scheduled; }}
        {{ echo "launch 1 1; sync"; until show | grep '0$' >&2; do :; done
           rm ballast; until show | grep '1$' >&2; do :; done
        }} | $sluice run --priority high --name 'a/b c' -- {stage.build}/fake/actor && ls
    """
    command = [*stage.in_namespaces(), "sh", "-c", script]
    result = subprocess.run(
        command, env=stage.environment, capture_output=True, text=True, timeout=60
    )
    assert result.stdout.splitlines() == ["strict 2", "0", TABLE]
    assert "runs unscheduled" in result.stderr and "is now scheduled" in result.stderr
    assert 'client="a_b c"' in result.stderr


@pytest.mark.skipif(not os.path.exists("/proc/self/pagemap"), reason="needs the kernel's page map")
def test_a_system_that_forbids_private_code_costs_only_that(stage, capfd):
    mount = 'mount --bind /dev/full /proc/$$/mem && exec "$@"'
    server = stage.start(
        "high", code="private", wrapper=[*stage.in_namespaces(), "sh", "-c", mount, "sh"]
    )
    assert server.do("launch 100 50; sync; finished") == 50
    assert stage.eventually(lambda: "code stays shared" in capfd.readouterr().err)
    assert server.do("launch 100 50; sync; finished") == 100
    server.finish()
    assert not capfd.readouterr().err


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
    assert stage.client("low").do("launch 100 5; sync; unfinished") == 0
