"""The ways of sharing a GPU, each as a server's process and a job's."""

import json
import os
import select
import subprocess
import sys
from pathlib import Path
from typing import Any

BASE_MODES = ("time-slicing", "mps", "sluice", "sluice-mps", "streams", "sluice-threads")
PLAIN = BASE_MODES[0]
APART = "sluice-apart"  # Each side has a state folder of its own, and so is alone.
PATIENCE_SECONDS = 180
# A CMake build can stand in for the installed package.
BUILD = os.environ.get("SLUICE_BENCH_BUILD")
SLUICE = [f"{BUILD}/bin/sluice"] if BUILD else [sys.executable, "-m", "sluice"]


class Remote:
    """A worker process. `ask` doesn't wait, so that several can work at once."""

    def __init__(self, prefix: list[str], environment: dict[str, str]) -> None:
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "bench.sharing.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **environment},
        )
        self.programs: dict[str, None] = {}  # Those that it is to build, in order.

    def ask(self, method: str, **arguments: Any) -> "Remote":
        print(json.dumps([method, arguments]), file=self.process.stdin, flush=True)
        return self

    def answer(self) -> Any:
        ready, _, _ = select.select([self.process.stdout], [], [], PATIENCE_SECONDS)
        line = self.process.stdout.readline() if ready else ""
        if not line:
            raise RuntimeError(f"a worker gave no answer: {self.process.args}")
        return json.loads(line)

    def call(self, method: str, **arguments: Any) -> Any:
        return self.ask(method, **arguments).answer()

    def run_on(self, cores: set[int]) -> None:
        for thread in Path(f"/proc/{self.process.pid}/task").iterdir():
            os.sched_setaffinity(int(thread.name), cores)


class Mode:
    """A base mode, then any of the job's flags, as in sluice-mps+gate-interval=50us.

    `+sms=75` confines the job to that percentage of the SMs under MPS, and `+first=server`
    starts that side first. A name in capitals is a variable of the job's environment, and
    `+server-code=private` gives the server a flag.
    """

    def __init__(self, name: str, state: Path) -> None:
        self.name = name
        base, *changes = name.split("+")
        if base not in (*BASE_MODES, APART):
            raise ValueError(f"no mode {base}: there are {', '.join(BASE_MODES)}")
        self.under_mps = base.endswith("mps")
        self.threads = {"streams": "streams", "sluice-threads": "sluice"}.get(base)
        self.uses_sluice = base.startswith("sluice")

        environment = {"SLUICE_STATE_DIR": str(state)}
        job_environment = {"SLUICE_STATE_DIR": str(state / "job" if base == APART else state)}
        server_flags, job_flags, self.first = [], [], None
        for change in changes:
            if change.startswith("sms="):
                job_environment["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = change.removeprefix("sms=")
            elif change.startswith("first="):
                self.first = change.removeprefix("first=")
            elif change.startswith("server-"):
                server_flags.append(f"--{change.removeprefix('server-')}")
            elif change[0].isupper():
                job_environment.update([change.split("=", 1)])
            else:
                job_flags.append(f"--{change}")
        self.job = Remote(self._prefix("low", job_flags), job_environment)
        server_prefix = self._prefix("high", server_flags)
        self.server = self.job if self.threads else Remote(server_prefix, environment)

    def _prefix(self, priority: str, flags: list[str]) -> list[str]:
        if not self.uses_sluice and not self.under_mps:
            return []
        run = [*SLUICE, "run", "--priority", priority, *flags]
        # Plain MPS borrows the daemon and the client priority, without the scheduler.
        command = [] if self.uses_sluice else ["env", "-u", "LD_PRELOAD"]
        return [*run, *(["--mps"] if self.under_mps else []), "--", *command]

    @property
    def workers(self) -> list[Remote]:
        return [self.job] if self.threads else [self.job, self.server]

    def in_order(self, first: str) -> list[Remote]:
        return self.workers[:: -1 if (self.first or first) == "server" else 1]
