import fcntl
import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

# A sanitizer's build can stand in, with its own fake driver and library.
BUILD = Path(os.environ.get("SLUICE_TEST_BUILD", Path(__file__).parents[2] / "build")).resolve()
# What starts the programs of that build: an older loader, or an emulator.
LOADER = os.environ.get("SLUICE_TEST_LOADER", "").split()
START_CUDA = """
import ctypes, os, signal, sys, time
cu, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
cu.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cu.cuCtxSetCurrent(context)
def step():
    cu.cuMemsetD8_v2(ctypes.c_uint64(0), 0, ctypes.c_size_t(64))
    cu.cuCtxSynchronize()
"""


@pytest.fixture(autouse=True)
def interruptible_children():
    """A shell's background job ignores these two, and its children would inherit that."""
    signals = (signal.SIGINT, signal.SIGQUIT)
    inherited = [signal.signal(one, signal.default_int_handler) for one in signals]
    yield
    for one, handler in zip(signals, inherited, strict=True):
        signal.signal(one, handler)


@pytest.fixture(scope="session")
def installation():
    named = os.environ.get("SLUICE_TEST_INSTALLATION")
    return Path(named).resolve() if named else Path(find_spec("sluice._native").origin).parent


@pytest.fixture(scope="session")
def preload_library(installation):
    return installation / "lib" / "libsluice.so"


def needs_plain_build():
    if "sanitize" in BUILD.name:
        pytest.skip("a sanitizer's libraries load only into programs that were built with it")


def eventually(condition):
    """How soon things happen is tested on virtual time, in `engine/`."""
    deadline = time.monotonic() + 10
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def heartbeats(table):
    """Of the places that are taken, in nanoseconds. `ipc/slot.h` has the layout."""
    places, heartbeat_offset, lock, beats = 288, 88, struct.Struct("hhqqi4x"), []
    with suppress(FileNotFoundError), open(table, "rb") as file:
        page = os.fstat(file.fileno()).st_size // (1 + places)
        for place in range(places):
            asked = lock.pack(fcntl.F_WRLCK, os.SEEK_SET, place, 1, 0)
            if lock.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, asked))[0] != fcntl.F_UNLCK:
                beat = os.pread(file.fileno(), 8, (1 + place) * page + heartbeat_offset)
                beats.append(int.from_bytes(beat, "little"))
    return beats


class Actor:
    """A running `programs/actor.cpp`."""

    def __init__(self, command, environment):
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )

    def ask(self, line):
        print(line, file=self.process.stdin, flush=True)

    def answer(self):
        return int(self.process.stdout.readline())

    def do(self, line):
        self.ask(line)
        return self.answer()

    def progress(self, seconds=0.2):
        """The kernels that finish in that time."""
        before = self.do("finished")
        time.sleep(seconds)
        return self.do("finished") - before

    def comes_to_a_stop(self):
        return eventually(lambda: self.progress() == 0)

    def goes_on(self):
        goal = self.do("finished") + 100
        return eventually(lambda: self.do("finished") >= goal)

    def finish(self):
        self.process.communicate(timeout=30)
        assert self.process.returncode == 0


class Stage:
    """A state folder and a fake driver, and the programs that run on them."""

    eventually = staticmethod(eventually)

    def __init__(self, installation, folder):
        self.build = BUILD
        self.state = folder / "state"
        self.sluice = installation / "bin" / "sluice"
        self.environment = {
            **os.environ,
            "LD_LIBRARY_PATH": str(BUILD / "fake"),
            "SLUICE_STATE_DIR": str(self.state),
            "TSAN_OPTIONS": (
                "halt_on_error=1 die_after_fork=0 report_signal_unsafe=0 handle_sigbus=0"
            ),
            "ASAN_OPTIONS": "verify_asan_link_order=0 detect_leaks=0",
        }
        self.actors = []

    def start(self, priority=None, wrapper=(), **settings):
        """A client with those of `sluice run`'s settings, or with no priority a plain program.

        Settings in capitals are other environment variables.
        """
        if wrapper:
            needs_plain_build()
        if priority is not None:
            settings |= {"priority": priority, "LD_PRELOAD": BUILD / "lib" / "libsluice.so"}
        variables = {
            name if name.isupper() else f"SLUICE_{name.upper()}": str(value)
            for name, value in settings.items()
        }
        actor = Actor([*wrapper, *LOADER, BUILD / "fake" / "actor"], self.environment | variables)
        self.actors.append(actor)
        return actor

    def client(self, priority, **settings):
        """A client that has used the GPU, and that the others have heard of."""
        actor = self.start(priority, **settings)
        actor.do("launch 1 1; sync")
        self.settle()
        return actor

    def settle(self):
        """Until each watchdog has told and heard all that was so at the call, or seems stopped."""
        for _ in range(2):
            now = time.monotonic_ns()
            while any(
                time.monotonic_ns() - 2e9 < beat < now
                for table in self.state.glob("*.roster1")
                for beat in heartbeats(table)
            ):
                time.sleep(0.005)

    def held_pair(self, **settings):
        """A server that is never idle, and a job that is past its start-up and has stopped."""
        server, job = self.client("high", **settings), self.client("low", **settings)
        job.do("launch 300 400; sync")
        server.do("loop launch 2000 1")
        job.do("loop launch 300 1")
        assert job.comes_to_a_stop()
        return server, job

    def in_namespaces(self, *options):
        wrapper = ["unshare", "--map-root-user", "--mount", *options]
        if not shutil.which("unshare") or subprocess.run([*wrapper, "true"]).returncode:
            pytest.skip("needs to make namespaces")
        return wrapper

    def run(self, *arguments, **options):
        options.setdefault("env", self.environment)
        command = [self.sluice, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)

    def python(self, script, *flags, **variables):
        """A script under `sluice run`, in which `cu` is the driver and `step()` waits for work."""
        needs_plain_build()
        command = [self.sluice, "run", *flags, "--", sys.executable, "-c", START_CUDA + script]
        self.actors.append(Actor(command, self.environment | variables))
        return self.actors[-1]

    def agent(self, *flags, **variables):
        """A `sluice agent` that is serving, at its `address`."""
        flags = flags if "--listen" in flags else [*flags, "--listen", "127.0.0.1:0"]
        agent = Actor([self.sluice, "agent", *flags], self.environment | variables)
        self.actors.append(agent)
        host, port = [agent.process.stdout.readline() for _ in range(2)][1].split()[-1].split(":")
        agent.address = (host, int(port))
        return agent

    def top(self):
        self.settle()
        clients = json.loads(self.run("top", "--json").stdout)["clients"]
        return {client["name"]: client for client in clients}


@pytest.fixture
def stage(installation, tmp_path):
    if not (BUILD / "fake" / "actor").exists():
        pytest.skip("needs the fake driver, which `make build` makes")
    stage = Stage(installation, tmp_path)
    yield stage
    sanitizer_reports = [actor for actor in stage.actors if actor.process.poll() == 66]
    for actor in stage.actors:
        actor.process.kill()
        actor.process.wait()
    assert not sanitizer_reports


@pytest.fixture
def mps(tmp_path):
    """The settings that put a client under the fake driver's MPS."""
    return {"FAKE_CUDA_MPS": tmp_path / "mps"}
