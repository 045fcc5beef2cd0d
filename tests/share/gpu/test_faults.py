"""Gates hold real work, and let it go when their closer can't."""

import signal
import time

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
    time.sleep(0.3)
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
