"""Jobs and servers of several ranks, each on a GPU of its own. Collectives wait for each other."""

import signal
import time

import pytest

OCCUPY = "loop launch 2000 1"
# A job that is starved in its start-up would be let through now and then.
START_UP = "launch 5000 30; sync"
GROUPED = "group; all-reduce; end-group"


@pytest.fixture
def start(stage, tmp_path):
    """Starts a program's processes on the first GPUs. With `ranks`, they make a communicator."""
    stage.environment["FAKE_CUDA_COUNT"] = "4"

    def start(priority, count=2, ranks=True, **settings):
        name = f"{priority}{len(stage.actors)}"
        group = [stage.start(priority, client=name, name=name, **settings) for _ in range(count)]
        together(group, lambda i: f"device {i}; launch 1 1; sync")
        stage.settle()
        if ranks:
            together(group, lambda i: f"join {tmp_path / name} {count} {i}; all-reduce; sync")
            together(group, lambda i: START_UP)
        return group

    return start


def together(group, line):
    for index, actor in enumerate(group):
        actor.ask(line(index) if callable(line) else line)
    return [actor.answer() for actor in group]


def hold(server, rank):
    """With more work than a hiccup of the server's would let through."""
    server.do(OCCUPY)
    assert server.goes_on()
    rank.do("launch 5000 40")


@pytest.mark.parametrize("step", ["all-reduce", GROUPED])
def test_a_held_rank_leaves_no_peer_spinning(stage, start, step):
    servers, job = start("high", ranks=False), start("low")
    together(job, f"{step}; sync; {START_UP}")
    hold(servers[1], job[1])
    together(job, f"{step}; {step}")
    time.sleep(1.5)  # Longer than it would wait for a rank that is merely late.
    assert together(job, "spinning") == [0, 0] and together(job, "collectives") == [2, 2]
    servers[1].do("stop")
    assert together(job, "sync; collectives") == [4, 4]
    assert not list(stage.state.glob("*.ranks*"))


def test_peers_do_spin_for_a_rank_that_they_dont_know_of(stage, start, tmp_path):
    server = stage.client("high")
    job = [stage.client("low"), stage.client("low", state_dir=tmp_path / "another node")]
    together(job, lambda i: f"join {tmp_path / 'job'} 2 {i}; {START_UP}")
    hold(server, job[0])
    together(job, "all-reduce")
    assert stage.eventually(lambda: together(job, "spinning") == [0, 1])
    server.do("stop")
    assert together(job, "sync; collectives") == [1, 1]


def test_nor_do_the_peers_of_its_peers_spin(stage, start):
    servers, job = start("high", 4, ranks=False), start("low", 4)
    together(job, lambda i: f"split {i // 2} {i % 2}; split {i % 2} {i // 2}; sleep 30000")
    hold(servers[3], job[3])
    together(job, "all-reduce 1; all-reduce 2")
    time.sleep(1.5)
    assert together(job, "spinning") == [0] * 4
    assert stage.eventually(lambda: together(job, "collectives") == [2, 2, 1, 1])
    servers[3].do("stop")
    assert together(job, "sync; collectives") == [3] * 4


def test_one_thread_may_drive_several_ranks(stage, start):
    servers, job = start("high", ranks=False), stage.client("low")
    job.do(f"device 1; {START_UP}; join-all; sleep 30000")
    hold(servers[1], job)
    job.do("group; device 0; stream; all-reduce 0; device 1; stream; all-reduce 1; end-group")
    time.sleep(0.3)
    assert job.do("spinning") == 0
    servers[1].do("stop")
    assert stage.eventually(lambda: job.do("collectives") == 2)


def test_jobs_finish_between_a_parallel_servers_requests(stage, start):
    server, jobs = start("high"), [start("low"), start("low")]
    together(server, "loop launch 500 2; all-reduce; sync; sleep 3000")
    steps = "launch 200 3; all-reduce;" * 100 + "sync; collectives"
    assert together([*jobs[0], *jobs[1]], steps) == [101] * 4
    assert all(rank.goes_on() for rank in server)
    report = stage.run("top", "--prometheus").stdout
    assert report.count("\nsluice_priority{") == 6  # Three clients on each of two GPUs.


def test_a_program_that_counts_on_an_early_broadcast_goes_on(start):
    start("high", ranks=False)
    root, other = start("low")
    for rank in [root, other] * 12:
        assert rank.do("broadcast; sync") == 0


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_that_is_gone_is_left_to_nccl(stage, start, ending):
    servers, job = start("high", ranks=False), start("low")
    hold(servers[1], job[1])
    together(job, "all-reduce")
    job[1].process.send_signal(ending)
    assert stage.eventually(lambda: job[0].do("spinning") == 1)


def test_an_abort_ends_the_wait(start):
    servers, job = start("high", ranks=False), start("low")
    hold(servers[1], job[1])
    assert job[0].do("all-reduce; all-reduce; abort-ranks; sync; collectives") == 3


@pytest.mark.parametrize("missing", ["cuMemHostRegister", "cuStreamWaitValue32"])
def test_ranks_finish_on_a_driver_that_cant_make_them_wait(start, missing):
    start("high", ranks=False)
    job = start("low", FAKE_CUDA_FAIL=f"{missing}=801")
    assert together(job, "launch 200 1; all-reduce;" * 20 + "sync; collectives") == [21, 21]
