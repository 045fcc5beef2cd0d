"""Swapping, on a fake card of 64 MiB whose memory has real contents. Sizes are in MiB.

A context takes 1. Kernels count in each `buffer`, and `wrong` is the counts that were off.
"""

import json
import random
import resource
import select
import signal
import subprocess
import time

import pytest

OUT_OF_MEMORY = -2
CHECK = "touch 0; sync; wrong"


@pytest.fixture
def card(stage, tmp_path):
    stage.environment |= {"FAKE_CUDA_MEMORY": str(tmp_path / "memory"), "FAKE_CUDA_TOTAL": "64"}
    return stage


def holder(card, *sizes, way="plain", priority="low", name="job", **settings):
    client = card.client(priority, name=name, **(settings or {"swap": 1}))
    client.buffers = [client.do(f"buffer {way} {size}") for size in sizes]
    assert min(client.buffers) > 0
    assert client.do("touch 0; sync; sleep 30000; wrong") == 0
    return client


def waits(client, line):
    client.ask(line)
    return not select.select([client.process.stdout], [], [], 0.5)[0]


def mebibytes(card, name, measure="swapped"):
    return card.top()[name][f"{measure}_bytes"] >> 20


@pytest.mark.parametrize("way", ["plain", "mapped", "handled"])
def test_a_job_makes_room_for_a_server_and_goes_on_afterwards(card, way):
    job, server = holder(card, 16, 16, 16, way=way), card.client("high")
    assert card.eventually(lambda: server.do("free-memory") == 62)
    job.do("loop touch 200")
    taken = server.do("allocate plain 24")
    assert taken > 0
    assert card.eventually(lambda: card.top()["job"]["state"] == "waiting")
    assert mebibytes(card, "job") == (16 if way == "plain" else 12)
    server.do(f"free {taken}")
    assert job.do(f"stop; {CHECK}") == 0
    report = card.top()["job"]
    assert [report[key] for key in ("swaps_out_total", "swaps_in_total", "swapped_bytes")] == [
        1,
        1,
        0,
    ]


def test_a_held_job_is_drained_first(card):
    job, server = holder(card, 24, 24), card.client("high")
    job.do("launch 300 400; sync")
    server.do("loop launch 2000 1")
    job.do("loop touch 300; launch 300 1")
    assert job.comes_to_a_stop()
    assert server.do("allocate plain 60") > 0
    server.finish()
    assert job.do(f"stop; {CHECK}") == 0


def test_a_server_gets_its_context_on_a_full_card(card):
    job = holder(card, 30, 30, 2)
    job.do("allocate plain 1")
    assert card.start("high").do("allocate plain 8") > 0
    assert job.process.poll() is None


def test_a_jobs_allocation_waits_unless_it_could_never_fit(card):
    job, server = holder(card, 8), card.client("high")
    taken = server.do("allocate plain 40")
    assert job.do("allocate plain 60") == OUT_OF_MEMORY
    assert waits(job, "buffer plain 40")
    server.do(f"free {taken}")
    assert job.answer() > 0


def test_jobs_that_dont_fit_together_both_get_through(card):
    jobs = [holder(card, 24, name=name) for name in "ab"]
    for job in jobs:
        job.ask(f"buffer plain 24; {CHECK}")
    first = select.select([job.process.stdout for job in jobs], [], [], 10)[0][0]
    for job in sorted(jobs, key=lambda job: job.process.stdout is not first):
        assert job.answer() == 0
        job.finish()


def test_a_job_doesnt_wait_for_the_end_of_one_that_waits_for_it(card):
    lower = holder(card, 40, name="lower")
    lower.do("allocate plain 1; loop touch 200")
    higher = holder(card, 40, priority="3", name="higher")
    assert card.eventually(lambda: card.top()["lower"]["state"] == "waiting")
    assert higher.do("allocate plain 22") == OUT_OF_MEMORY


def test_pytorchs_allocator_empties_its_cache_before_it_waits(card, tmp_path):
    source, library = tmp_path / "allocator.c", tmp_path / "libc10_cuda.so"
    source.write_text("int call(int (*f)(void*, long), long size) { long p; return f(&p, size); }")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    server = card.client("high")
    taken = server.do("allocate plain 40")
    script = f"""
for _ in range(2):
    print(ctypes.CDLL("{library}").call(cu.cuMemAlloc_v2, ctypes.c_long(40 << 20)), flush=True)
"""
    job = card.python(script, "--swap", "--name", "job")
    assert job.answer() == -OUT_OF_MEMORY
    assert card.eventually(lambda: card.top()["job"]["state"] == "waiting")
    server.do(f"free {taken}")
    assert job.answer() == 0


def test_memory_that_is_yet_to_be_mapped_moves_too(card):
    holder(card, 2).do("allocate virtual 40")
    assert card.client("high").do("allocate plain 40") > 0


def test_a_wait_in_a_capture_gives_way_to_a_claim(card):
    job, server = holder(card, 20), card.client("high")
    server.do("allocate plain 30")
    job.do("stream; begin-capture")
    assert waits(job, "allocate plain 20; end-capture")
    assert server.do("allocate plain 20") > 0


def test_a_stream_that_waits_for_later_work_refuses_the_swap(card):
    job, server = holder(card, 40), card.client("high")
    job.do("stream; wait-for-word")
    assert server.do("allocate plain 40") == OUT_OF_MEMORY
    assert job.do(f"write-word; {CHECK}") == 0


def test_what_is_freed_during_a_capture_goes_when_it_ends(card):
    job = holder(card, 40)
    assert job.do(f"stream; begin-capture; free {job.buffers[0]}; end-capture; free-memory") == 63


def test_a_server_doesnt_wait_for_what_idleness_wont_free(card):
    holder(card, 40, priority="high", swap_idle="1ms").do("allocate plain 1")
    server = holder(card, 40, priority="high", name="server", swap_idle="1h")
    assert server.do("allocate plain 22") == OUT_OF_MEMORY


def test_idle_servers_leave_least_recently_used_first(card):
    servers = {}
    for name in "abc":
        servers[name] = holder(card, 24, priority="high", name=name, swap_idle="200ms")
        time.sleep(0.3)  # Or the first to say that it is idle leaves, whichever that is.

    def swapped_out():
        return [name for name, report in card.top().items() if report["swapped_bytes"]]

    assert swapped_out() == ["a"]
    for asked, leaving in ("ab", "bc", "ca"):
        assert servers[asked].do(CHECK) == 0
        assert swapped_out() == [leaving]
        time.sleep(0.3)


def test_a_server_keeps_its_memory_until_it_has_been_idle(card):
    holder(card, 40, priority="high", swap_idle="1h")
    assert card.client("high").do("allocate plain 40") == OUT_OF_MEMORY


def test_a_request_takes_an_idle_servers_memory_back_from_a_job(card):
    server = holder(card, 40, priority="high", name="server", swap_idle="300ms")
    job = holder(card, 40)
    job.do("loop touch 200")
    for _ in range(2):
        assert card.eventually(lambda: mebibytes(card, "server") == 40)
        assert server.do(CHECK) == 0
    assert job.do(f"stop; {CHECK}") == 0


def test_pause_empties_and_resume_refills(card):
    job = holder(card, 16, 16)
    job.do("loop touch 200; launch 1 1")
    assert card.run("pause", "job").stdout == "'job' is paused, with 32M on the host\n"
    assert card.start().do("free-memory") == 62
    assert job.progress() == 0 and card.top()["job"]["state"] == "paused"
    assert "0M resident, 32M swapped" in card.run("top").stdout
    assert card.run("resume", job.process.pid).returncode == 0
    assert mebibytes(card, "job", "resident") == 32
    assert job.goes_on() and job.do(f"stop; {CHECK}") == 0


def test_any_client_can_be_paused_with_its_later_processes(card):
    job = card.client("high", name="job", client="one")
    job.do("loop launch 300 1")
    assert card.run("pause", "job").stdout == "'job' is paused\n"
    later = card.start("high", name="job", client="one")
    assert job.progress() == 0 and waits(later, "launch 1 1")
    assert card.eventually(lambda: len(card.top()["job"]["pids"]) == 2)
    card.run("resume", "job")
    assert job.goes_on() and later.answer() == 0


@pytest.mark.parametrize("command", ["pause", "resume"])
def test_a_name_must_be_one_clients(card, command):
    for _ in range(2):
        card.client("low", name="twin")
    for name, complaint in (("twin", "2 clients are called"), ("nobody", "no client is called")):
        result = card.run(command, name)
        assert result.returncode == 2 and complaint in result.stderr


def test_memory_can_be_freed_and_remapped_while_it_is_out(card):
    job = holder(card, 4, way="handled", swap_idle="1ms")
    spare = job.do("allocate plain 40")
    server = card.client("high")
    assert card.eventually(lambda: server.do("free-memory") == 62)
    taken = server.do("allocate plain 62")
    assert job.do(f"size-at {spare + 4096}") == 40
    assert job.do(f"free {spare}") == 0
    server.do(f"free {taken}")
    assert job.do(f"remap {job.buffers[0]}") == job.do(CHECK) == 0
    assert mebibytes(card, "job", "memory") == 4


def test_a_reset_frees_movable_memory(card):
    assert holder(card, 40).do("reset; free-memory") == 63


def test_a_capture_ends_before_memory_moves(card):
    job, server = holder(card, 40), card.client("high")
    job.do("stream; begin-capture")
    assert waits(server, "allocate plain 40")
    assert job.do("launch 1 1") == job.do("end-capture") == 0
    assert server.answer() > 0


def test_pools_are_trimmed(card):
    job = holder(card, 2)
    job.do(f"free-async {job.do('allocate pooled 40')}; sleep 300000")
    assert card.client("high").do("allocate plain 40") > 0


@pytest.mark.parametrize(
    ("way", "then", "reason"),
    [
        ("pooled", "sync", "pools can only be trimmed"),
        ("handled", "export", "shared with other processes"),
    ],
)
def test_memory_that_cant_move_stays_and_is_named(card, capfd, way, then, reason):
    job = holder(card, 4, way=way)
    assert job.do(f"{then}; sleep 30000; {CHECK}") == 0
    assert card.client("high", name="server").do("allocate plain 60") == OUT_OF_MEMORY
    message = capfd.readouterr().err
    assert "'server' can't have 60M of GPU memory; 'job' keeps 4M" in message and reason in message
    assert mebibytes(card, "job", "fixed") == 4 and reason in card.run("top").stdout


def test_a_job_without_swap_is_named(card, capfd):
    holder(card, 40, memory="1G")
    assert card.client("high").do("allocate plain 40") == OUT_OF_MEMORY
    assert "'job' keeps 40M (it has no --swap)" in capfd.readouterr().err


def test_legacy_ipc_works_and_fixes_the_memory(card, tmp_path):
    job, reader, handle = holder(card, 8, 8), card.client("low"), tmp_path / "handle"
    assert job.do(f"touch 0; sync; share {job.buffers[0]} {handle}") == 0
    card.run("pause", "job")
    assert mebibytes(card, "job") == mebibytes(card, "job", "fixed") == 8
    assert reader.do(f"read-shared {handle}") == 2
    job.do(f"free {job.buffers[0]}")
    assert reader.do(f"read-shared {handle}") < 0


def test_with_too_little_host_memory_nothing_moves(card):
    if "sanitize" in str(card.build):
        pytest.skip("a sanitizer needs its address space")
    job, server = card.client("low", name="job", swap=1), card.client("high")
    job.do("allocate plain 1; sleep 30000")
    with open(f"/proc/{job.process.pid}/statm") as sizes:
        limit = int(sizes.read().split()[0]) * resource.getpagesize() + (56 << 20)
    resource.prlimit(job.process.pid, resource.RLIMIT_AS, (limit, limit))
    assert job.do(f"buffer plain 40; {CHECK}") == 0
    assert server.do("allocate plain 40") == OUT_OF_MEMORY
    paused = card.run("pause", "job")
    assert paused.returncode == 1 and "the host has too little memory" in paused.stderr
    card.run("resume", "job")
    assert job.do(CHECK) == card.top()["job"]["swaps_out_total"] == 0


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_job_that_is_killed_or_stopped_in_mid_swap_holds_nobody(card, blow):
    job, server = holder(card, 40), card.client("high")
    job.do("launch 3000000 1")
    assert waits(server, "allocate plain 40")
    job.process.send_signal(blow)
    assert (server.answer() > 0) == (blow == signal.SIGKILL)


def test_a_swapped_out_job_answers_ctrl_c(card):
    script = """
pointer = ctypes.c_uint64()
assert cu.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(40 << 20)) == 0
print(0, flush=True)
while True:
    step()
"""
    job = card.python(script, "--swap", "--name", "job")
    job.answer()
    server = card.client("high")
    assert card.eventually(lambda: server.do("allocate plain 40") > 0)
    assert card.eventually(lambda: card.top()["job"]["state"] == "waiting")
    job.process.send_signal(signal.SIGINT)
    assert job.process.wait(10) == -signal.SIGINT


def test_the_trace_shows_each_swap(card, tmp_path):
    trace = tmp_path / "trace.json"
    job = holder(card, 16, swap=1, trace=trace)
    card.run("pause", "job")
    assert mebibytes(card, "job") == 16
    card.run("resume", "job")
    job.finish()
    events = json.loads(trace.read_text())["traceEvents"]
    swaps = [
        (event["name"], event["args"]["bytes"]) for event in events if event.get("cat") == "swap"
    ]
    assert swaps == [("swap out", 16 << 20), ("swap in", 16 << 20)]
    assert {"resident bytes": 0, "swapped bytes": 16 << 20} in [event["args"] for event in events]


def test_a_storm_of_a_thousand_faults_loses_nothing(card):
    """The driver fails at random, and both sides are stopped and killed at random moments."""
    luck, faults = random.Random(0), 0
    card.environment["FAKE_CUDA_TOTAL"] = "32"

    def new_job():
        job = card.client("low", swap=1, FAKE_CUDA_FLAKY=luck.randrange(1, 1 << 30))
        for _ in range(8):
            job.do("buffer plain 2")
        job.do("loop touch 50; sync")
        return job

    job, server = new_job(), card.client("high")
    while faults + job.do("faults") < 1000:
        server.ask(f"allocate plain {luck.randrange(20, 27)}")
        time.sleep(luck.uniform(0, 0.01))
        blow, victim = luck.random(), luck.choice([job, server])
        if blow < 0.02:
            faults += job.do("faults") + 1
            assert job.do("wrong") == 0
            job.process.kill()
        elif blow < 0.3:
            faults += 1
            victim.process.send_signal(signal.SIGSTOP)
            time.sleep(luck.choice([0.002, 0.06]))
            victim.process.send_signal(signal.SIGCONT)
        if (taken := server.answer()) > 0:
            server.do(f"free {taken}")
        if blow < 0.02:
            job.process.wait()
            job = new_job()
        time.sleep(0.02)
    assert job.do(f"stop; {CHECK}") == 0
