"""A held job answers signals, and under MPS none ends a client with work in flight."""

import signal
import struct

import pytest

SIGNALS = "SIGINT SIGTERM SIGHUP SIGQUIT SIGPIPE SIGUSR1 SIGALRM SIGXCPU SIGSEGV SIGRTMIN".split()


def in_flight(counters):
    issued, finished, _ = struct.unpack("qqq", counters.read_bytes())
    return issued - finished


@pytest.mark.parametrize(
    ("prelude", "ending"), [*(("sync", name) for name in SIGNALS), ("handle-interrupts", "SIGINT")]
)
def test_under_mps_a_client_drains_before_a_signal_ends_it(stage, mps, prelude, ending):
    if "sanitize" in stage.build.name and ending == "SIGSEGV":
        pytest.skip("the sanitizer handles it")
    server, job = stage.client("high", **mps), stage.client("low", **mps)
    server.do("loop launch 2000 1")
    job.do(f"{prelude}; launch 1000 100")
    # ThreadSanitizer delivers signals only in calls that it knows, and a handled one ends a sleep.
    job.ask("sleep 20000000; sleep 20000000")
    job.process.send_signal(getattr(signal, ending))
    assert job.process.wait(10) == -getattr(signal, ending)
    server.do("stop; sleep 20000")
    assert in_flight(mps["FAKE_CUDA_MPS"]) == 0


@pytest.mark.parametrize(("ending", "number"), [("abort", signal.SIGABRT), ("raise 15", 15)])
def test_a_client_that_ends_itself_drains_and_goes_no_further(stage, mps, ending, number):
    job = stage.client("low", **mps)
    job.ask(f"launch 2000 100; {ending}; finished")
    assert job.process.communicate(timeout=10)[0] == ""
    assert (job.process.returncode, in_flight(mps["FAKE_CUDA_MPS"])) == (-number, 0)


@pytest.mark.parametrize("under_mps", [False, True])
@pytest.mark.parametrize(
    ("ending", "status"), [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 7)]
)
def test_a_held_job_reaches_a_handler_that_it_set_late(stage, mps, under_mps, ending, status):
    settings = {name: str(value) for name, value in mps.items() if under_mps}
    server = stage.client("high", **settings)
    job = stage.python(
        "end = time.monotonic() + 1\n"
        "while time.monotonic() < end: step()\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))\n"
        "print(0, flush=True)\n"
        "while True: step()",
        "--name=job",
        **settings,
    )
    job.answer()
    server.do("loop launch 2000 1")
    assert stage.eventually(lambda: stage.top()["job"]["held_ratio"] > 0.9)
    job.process.send_signal(ending)
    assert job.process.wait(10) == status


def test_a_program_sees_only_the_actions_that_it_set(stage, mps):
    script = """
import subprocess
libc = ctypes.CDLL(None)
def actions():
    found = [ctypes.create_string_buffer(152) for _ in range(32)]
    for number, action in enumerate(found): libc.sigaction(number, None, action)
    return [action.raw[:8] for action in found]
def ignored_in_a_child():
    return subprocess.check_output(["grep", "SigIgn", "/proc/self/status"])
signal.signal(signal.SIGHUP, signal.SIG_IGN)
before = actions(), ignored_in_a_child()
step()
assert (actions(), ignored_in_a_child()) == before == (actions(), before[1])
seen = []
signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
os.kill(os.getpid(), signal.SIGUSR1)
os.kill(os.getpid(), signal.SIGHUP)
assert seen == [1]
"""
    assert stage.python(script, FAKE_CUDA_MPS=str(mps["FAKE_CUDA_MPS"])).process.wait(30) == 0
