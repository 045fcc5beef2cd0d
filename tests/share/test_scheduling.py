"""Real processes reach the scheduler through its hooks. `engine/` tests what it then decides."""

import pytest

# One long queue, so that the client is busy without pause.
OCCUPY = "loop launch 2000 1"
WORK = "loop launch 300 1"


@pytest.mark.parametrize("way", ["", "via dlsym", "via resolver", "via per-thread", "stream"])
def test_a_job_stops_while_a_higher_client_is_busy(stage, way):
    server, job = stage.client("high"), stage.client("low")
    job.do(f"loop {way or 'sync'} | launch 300 1")
    assert job.goes_on()
    server.do(OCCUPY)
    assert job.comes_to_a_stop()
    assert server.goes_on()
    server.do("stop")
    assert job.goes_on()
    assert job.do("stop; disorders") == 0


@pytest.mark.parametrize("way", ["sync", "via per-thread", "stream"])
def test_a_client_is_idle_once_its_streams_drain_with_no_synchronise(stage, way):
    server, job = stage.client("high"), stage.client("low")
    server.do(f"{way}; launch 2000 5; sync")

    def holds_the_job():
        server.do("launch 2000 150")
        return job.do("time launch 10 1, sync") > 40_000

    assert stage.eventually(holds_the_job)
    while server.do("sleep 20000; unfinished"):
        pass
    job.do(WORK)
    assert job.goes_on()


def test_run_makes_clients_of_plain_programs(stage):
    server, job = (
        stage.start(wrapper=[stage.sluice, "run", "--priority", priority, "--"])
        for priority in ("high", "low")
    )
    job.do("launch 300 400; sync")
    server.do(OCCUPY)
    job.do(WORK)
    assert job.comes_to_a_stop()


def test_each_gpu_is_on_its_own(stage):
    server, job = stage.client("high"), stage.client("low")
    server.do("device 1")
    server.do(OCCUPY)
    job.do(WORK)
    assert job.goes_on()
    job.do("stop; device 1; launch 1 1")
    job.do(WORK)
    assert job.comes_to_a_stop()


def test_the_processes_of_one_client_never_hold_each_other(stage):
    first, second = (stage.client(level, client="one", name="both") for level in ("high", "low"))
    first.do(OCCUPY)
    second.do(WORK)
    assert second.goes_on()
    assert len(stage.top()["both"]["pids"]) == 2


def test_alone_there_are_no_gates(stage):
    job = stage.client("low", name="job")
    job.do("launch 10 99; copy; sync")
    report = stage.top()["job"]
    assert (report["kernels_total"], report["operations_total"]) == (100, 102)
    assert report["gates_total"] == 0


# Enough of one kernel for a client that is alone to stop looking at each.
GROW_FAMILIAR = "launch 0 10; sync; launch 0 5000; sync"


def test_alone_and_familiar_all_is_still_counted(stage):
    job = stage.client("low", name="job")
    expected = stage.start().do("multiply NN 100 200 1")
    assert job.do(f"{GROW_FAMILIAR}; launch 0 1000; multiply NN 100 200 1") == expected
    report = stage.top()["job"]
    assert report["kernels_total"] == report["operations_total"] == 6012
    assert stage.eventually(lambda: stage.top()["job"]["state"] == "idle")


def test_a_job_that_was_alone_and_familiar_is_held_once_a_server_comes(stage):
    job = stage.client("low")
    job.do(f"launch 300 5; {GROW_FAMILIAR}")
    job.do(WORK)
    stage.client("high").do(OCCUPY)
    assert job.comes_to_a_stop()


def test_a_capture_survives_when_alone_and_familiar(stage):
    job = stage.client("low")
    assert job.do(f"{GROW_FAMILIAR}; launch 0 100; graph 0 30") == 0
    assert job.do("replay; sync; tally") == 30


@pytest.mark.parametrize(("idle_client", "length"), [("server", 500), ("another", 150)])
def test_a_servers_idle_process_leaves_slices_to_its_busy_one(stage, idle_client, length):
    stage.client("high", client=idle_client)
    worker, job = stage.client("high", client="server"), stage.client("low")
    worker.do("sleep 2000000;" + "launch 45000 1; sync; sleep 10000;" * 4 + "sync")
    stage.settle()
    assert stage.eventually(lambda: job.do("slice-time") == length)


@pytest.mark.parametrize("server_first", [True, False])
def test_a_graph_yields_midway(stage, server_first):
    if server_first:
        server = stage.client("high")
    job = stage.client("low")
    assert job.do("graph 50000 500") == 0
    if not server_first:
        server = stage.client("high")
    job.do("replay")
    assert stage.eventually(lambda: job.do("finished") > 2)
    server.do(OCCUPY)
    assert job.comes_to_a_stop()
    assert (finished := job.do("finished")) < 500
    server.do("stop")
    assert stage.eventually(lambda: job.do("finished") > finished + 2)


def test_the_gated_twin_follows_updates(stage):
    server, job = stage.client("high"), stage.client("low")
    job.do("graph 10 5")
    assert job.do("update-node 100; replay; sync; tally") == 104
    assert job.do("update-graph 7; replay; sync; tally") == 35
    assert job.do("update-node 100; replay; sync; tally") == 128
    server.finish()
    stage.settle()
    assert job.do("replay; sync; tally") == 128


def test_a_graph_that_takes_no_gates_gets_one_in_front(stage):
    server, job = stage.client("high"), stage.client("low", FAKE_CUDA_FAIL="cuGraphClone=801")
    server.do(OCCUPY)
    job.do("graph 300 3; sleep 20000")
    job.do("loop replay")
    assert job.comes_to_a_stop()
    server.do("stop")
    assert job.goes_on()


@pytest.mark.parametrize("priority", ["high", "low"])
def test_a_global_capture_survives_another_threads_work(stage, priority):
    stage.client(4)
    program = stage.client(priority)
    program.do("loop stream | launch 50 3; sleep 300")
    assert [program.do("graph 10 30") for _ in range(20)] == [0] * 20
    assert program.do("stop; disorders") == 0


def test_background_streams_may_wait_for_each_other(stage):
    server, job = stage.client("high"), stage.client("low")
    server.do("loop launch 500 2; sync; sleep 1000")
    assert job.do("stream;" + "cross;" * 20 + "sync; unfinished") == 0
    assert job.do("disorders") == 0


def test_streams_and_contexts_may_end_with_work_queued(stage):
    server, job = stage.client("high"), stage.client("low")
    for program in (server, job):
        program.do("stream; launch 500 20; destroy-stream; sync; launch 500 20; reset")
    job.do(WORK)
    assert job.goes_on()
    server.do(OCCUPY)
    assert job.comes_to_a_stop()


def test_green_contexts_come_and_go(stage):
    server, job = stage.client("high"), stage.client("low")
    for program in (server, job):
        assert program.do("green; sleep 20000;" * 3 + "launch 1 1; sync") == 0
    job.do(WORK)
    assert job.goes_on()
    server.do(OCCUPY)
    assert job.comes_to_a_stop()


def test_a_collective_is_never_held(stage):
    server, job = stage.client("high"), stage.client("low", name="job")
    server.do(OCCUPY)
    assert job.do("all-reduce; sync") == 0
    assert stage.top()["job"]["gates_total"] == 1  # Before the job's first kernel.


def test_threads_as_clients(stage):
    program = stage.client("low", name="process")
    program.do("loop client 7 | launch 300 1")
    assert program.goes_on()
    assert program.do("client 0; stream-priority") == -5

    def slips_through():
        """In 400 ms. A thread is held for 10 ms at most, and could otherwise launch 1,300."""
        before = program.do("launch 2000 5; sync-stream; finished")
        return program.do("launch 2000 200; sync-stream; finished") - before - 200

    assert stage.eventually(lambda: slips_through() < 100)
    assert program.do("unfinished") == 0
    assert program.do("end-client") == 0
    assert program.do("end-client") == -1
    assert program.do("client 8") == -1
    assert program.do("stop; disorders") == 0
    assert stage.top()["process"]["kernels_total"] == 1


def test_a_thread_clients_work_stays_in_order_with_the_default_stream(stage):
    program = stage.client("low")
    script = "launch 1000 5; client 0; launch 10 5; end-client; launch 10 5; sync; disorders"
    assert program.do(script) == 0


def test_kernel_authors_learn_when_to_slice(stage):
    job = stage.client("low")
    assert (job.do("slice-time"), job.do("shortest-slice-time")) == (0, 150)
    server = stage.client("high")
    assert server.do("shortest-slice-time") == 0
    assert (job.do("slice-time"), server.do("slice-time")) == (150, 0)
