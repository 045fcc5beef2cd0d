"""vLLM, where it is installed, beside training: as the manual has it, and with no room for both."""

import json
import shutil
import subprocess
import time

import pytest

from bench.sharing.engines import ENGINES
from bench.sharing.modes import PYTORCH, Remote
from tests.share.gpu.conftest import ROOT

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timeout(500),
    pytest.mark.skipif(not shutil.which("vllm"), reason="needs vLLM"),
]


@pytest.fixture
def client(programs):
    """Starts one of the suite's workers under `sluice run`."""
    workers = []

    def start(flags, module=PYTORCH):
        environment = programs.environment | {"VLLM_SERVER_DEV_MODE": "1"}  # For sleep mode.
        workers.append(Remote([*programs.sluice, "run", *flags.split(), "--"], environment, module))
        return workers[-1]

    yield start
    for worker in workers:
        worker.process.stdin.close()
    assert [worker.process.wait(60) for worker in workers] == [0] * len(workers)


@pytest.fixture
def server(client):
    (folder := ROOT / "build/bench").mkdir(parents=True, exist_ok=True)  # vLLM caches by its path.
    module = ("bench.sharing.streaming", "vllm", str(ENGINES["vllm"].random_model(folder)))
    return client("--priority high --name llm", module)


def test_the_manuals_recipe(client, server):
    job = client("--priority low --name train --memory 32G --min-share 2%").ask("ready")
    server.call("start", flags=ENGINES["vllm"].flags_to_leave_room)
    alone = server.call("answer_prompts")
    job.answer()
    job.call("build", names=["gpt2-train"])
    job.call("start_job", name="gpt2-train")
    assert server.call("answer_prompts") == alone
    served = time.monotonic()
    time.sleep(0.5)
    assert sum(end > served for end in job.call("stop_job")) > 3


def test_its_default_fraction_and_its_sleep_move_a_job_out_and_in(programs, client, server):
    def swapped_gibibytes():
        top = [*programs.sluice, "top", "--json"]
        clients = json.loads(subprocess.check_output(top, env=programs.environment))["clients"]
        return sum(one["swapped_bytes"] for one in clients) / 2**30

    job = client("--swap")
    job.call("hold", gibibytes=40)
    job.call("build", names=["gemm8k"])
    job.call("start_job", name="gemm8k")
    server.call("start", flags=["--enable-sleep-mode"])
    replies = server.call("answer_prompts")
    assert swapped_gibibytes() > 20

    assert server.call("status_of", verb="POST", path="/sleep") == 200
    job.call("check_held")
    assert swapped_gibibytes() == 0
    assert server.call("status_of", verb="POST", path="/wake_up") == 200
    assert server.call("answer_prompts") == replies and swapped_gibibytes() > 20

    server.call("close")
    stopped = time.monotonic()
    job.call("check_held")
    time.sleep(0.2)
    assert max(job.call("stop_job")) > stopped
