"""`sluice.client` and the Orion interface, which must work with no GPU at all."""

import os
import subprocess
import sys

import pytest

import sluice

ORION = """
import ctypes, os, threading
orion = ctypes.CDLL(os.environ["LD_PRELOAD"])
assert orion.orion_get_client_idx() == -1
assert orion.orion_start_scheduler(0) != 0
for _ in range(2):
    assert orion.orion_start_scheduler(2) == 0
    assert orion.orion_start_scheduler(2) != 0
    assert orion.orion_set_client_idx(1) == 0
    assert orion.orion_set_client_idx(2) != 0
    seen = []
    other = threading.Thread(target=lambda: seen.append(orion.orion_get_client_idx()))
    other.start()
    other.join()
    assert (orion.orion_get_client_idx(), seen) == (1, [-1])
    orion.orion_set_client_idx(-1)
    orion.orion_stop_scheduler()
    orion.orion_stop_scheduler()
"""


@pytest.mark.parametrize(("level", "is_chatty"), [("2", False), ("3", True)])
def test_the_orion_interface(stage, level, is_chatty):
    library = stage.build / "libgpu_scheduler.so"
    environment = os.environ | {"LD_PRELOAD": str(library), "ORION_LOG_LEVEL": level}
    result = subprocess.run([sys.executable, "-c", ORION], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert (b"intercepted" in result.stderr) == is_chatty
    assert b"already started" in result.stderr


def test_a_client_needs_the_library_preloaded(cli):
    with pytest.raises(sluice.Error, match="sluice run"), sluice.client(priority="high"):
        pass
    with pytest.raises(sluice.InputError, match="urgent"), sluice.client(priority="urgent"):
        pass
    script = "import sluice\nwith sluice.client('high'), sluice.client(3, name='x'): print('in')"
    assert cli("run", "--", sys.executable, "-c", script).stdout == "in\n"


def test_thread_clients_with_ever_new_names_leave_places_and_threads_for_others(stage):
    script = """
import sluice
for trial in range(300):
    with sluice.client("low", name=f"trial {trial}"):
        step()
print(len(os.listdir("/proc/self/task")), flush=True)
input()
"""
    assert stage.python(script).answer() < 30
    assert stage.eventually(lambda: not [name for name in stage.top() if name.startswith("trial")])
