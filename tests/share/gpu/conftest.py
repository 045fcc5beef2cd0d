import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


class Programs:
    """Starts the functions of `programs.py`, each in a process, with one state folder for all."""

    def __init__(self, sluice_command, state):
        self.sluice = sluice_command
        self.environment = {
            **os.environ,
            "SLUICE_STATE_DIR": state,
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        }
        self.started = []

    def start(self, name, *arguments, flags=None, **environment):
        """With `flags`, under `sluice run`. `name` may also be MODULE:NAME, or a program's path."""
        prefix = [] if flags is None else [*self.sluice, "run", *map(str, flags), "--"]
        module, _, function = str(name).rpartition(":")
        program = [sys.executable, "-m", f"tests.share.gpu.{module or 'programs'}", function]
        process = subprocess.Popen(
            [*prefix, *(program if isinstance(name, str) else [name]), *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env={**self.environment, **environment},
        )
        self.started.append(process)
        return process

    def run(self, name, *arguments, **options):
        return self.finish(self.start(name, *arguments, **options))

    def serving(self, *flags):
        """A high client that is busy a third of the time, until the test ends."""
        server = self.start("serve", flags=["--priority", "high", "--name", "server", *flags])
        self.read(server)
        return server

    @staticmethod
    def read(process):
        return json.loads(process.stdout.readline())

    @staticmethod
    def finish(process, timeout=100):
        output, _ = process.communicate(timeout=timeout)
        assert process.returncode == 0
        return json.loads(output.splitlines()[-1])


@pytest.fixture
def programs(sluice_command):
    with tempfile.TemporaryDirectory(dir="/dev/shm", ignore_cleanup_errors=True) as state:
        programs = Programs(sluice_command, state)
        yield programs
        for process in programs.started:
            process.terminate()
        for process in programs.started:
            process.wait(40)
        # An MPS daemon is told to quit through this folder.
        for users in Path(state).glob("mps*/users.lock"):
            subprocess.run(["flock", users, "true"], timeout=30)
