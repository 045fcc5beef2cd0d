"""The ways of sharing a GPU, each as the server's processes and the job's."""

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
PATIENCE_SECONDS = 400
# A CMake build can stand in for the installed package.
BUILD = os.environ.get("SLUICE_BENCH_BUILD")
SLUICE = [f"{BUILD}/bin/sluice"] if BUILD else [sys.executable, "-m", "sluice"]
PYTORCH = ("bench.sharing.worker",)


def answer_calls(worker: object) -> None:
    """The other end of a Remote."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print.
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(**arguments)), file=answers, flush=True)


class Remote:
    """A worker process. `ask` doesn't wait, so that several can work at once."""

    def __init__(
        self, prefix: list[str], environment: dict[str, str], module: tuple[str, ...] = PYTORCH
    ) -> None:
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", *module],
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

    def run_main_thread_on(self, cores: set[int]) -> None:
        os.sched_setaffinity(self.process.pid, cores)


class Mode:
    """A base mode, then any of the job's flags, as in sluice-mps+gate-interval=50us.

    `+sms=75` confines the job to that percentage of the SMs under MPS, and `+first=server`
    starts that side first. A name in capitals is a variable of the job's environment, and
    `+server-code=private` gives the server a flag.
    """

    def __init__(self, name: str, state: Path, models: dict[str, Path]) -> None:
        """`models` has one for each real LLM server that is to run."""
        self.name, self.models = name, models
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
        # Each side is one client, so that the programs which other cases need have no say.
        self.launchers = {
            "job": (self._prefix("low", job_flags), job_environment | {"SLUICE_CLIENT": "job"}),
            "server": (
                self._prefix("high", server_flags),
                environment | {"SLUICE_CLIENT": "server"},
            ),
        }
        self.workers: dict[tuple[str, tuple[str, ...]], Remote] = {}

    def _prefix(self, priority: str, flags: list[str]) -> list[str]:
        if not self.uses_sluice and not self.under_mps:
            return []
        run = [*SLUICE, "run", "--priority", priority, *flags]
        # Plain MPS borrows the daemon and the client priority, without the scheduler.
        command = [] if self.uses_sluice else ["env", "-u", "LD_PRELOAD"]
        return [*run, *(["--mps"] if self.under_mps else []), "--", *command]

    def worker(self, side: str, program: str | None = None) -> Remote:
        """Starts it if need be. All of a side's PyTorch programs share one."""
        module = PYTORCH
        if program in self.models:
            if self.threads:
                raise ValueError(f"{program} is a program of its own, so {self.name} can't run it")
            module = ("bench.sharing.streaming", program, str(self.models[program]))
        key = ("job" if self.threads else side, module)
        if key not in self.workers:
            self.workers[key] = Remote(*self.launchers[key[0]], module)
        return self.workers[key]

    def starting(self, is_first: bool, first: str) -> list[Remote]:
        """The workers of the side that starts first, or else of the other."""
        first = self.first or first
        return [one for (side, _), one in self.workers.items() if (side == first) == is_first]
