"""What the tests of both kinds of cluster need."""

import os
import shutil
import subprocess
import time
from http.client import HTTPConnection
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
# By default the main build. `scripts/test-archive.sh` names the archive's, and its glibc.
BUILD = Path(os.environ.get("SLUICE_TEST_BUILD", ROOT / "build"))
INSTALLATION = Path(os.environ.get("SLUICE_TEST_INSTALLATION", BUILD))
SYSROOT = os.environ.get("SLUICE_TEST_SYSROOT")
WORK = Path("/run/test")

# Shell commands that keep a GPU busy, and print how many kernels have finished so far.
REPORT = "while sleep 0.1; do echo finished; done"
SERVER = f"(echo 'loop launch 2000 1'; {REPORT}) | actor"
JOB = f"(echo 'launch 300 400; sync'; echo 'loop launch 300 1'; {REPORT}) | actor"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def start(*command, **options):
    WORK.mkdir(exist_ok=True)
    with (WORK / f"{Path(command[0]).name}.log").open("a") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, cwd=WORK, **options)


def copy(files, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copy(file, folder)


def install(prefix):
    copy([INSTALLATION / "bin/sluice"], prefix / "bin")
    copy([INSTALLATION / "lib/libsluice.so"], prefix / "lib")


def wait_for(condition, seconds=45):
    """Gives the first true value of `condition`, which may fail until then."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            value = condition()
            assert value, "it never came true"
            return value
        except (AssertionError, OSError, LookupError, ValueError):
            if time.monotonic() > deadline:
                raise
        time.sleep(0.2)


def scrape(host, name):
    """The labels and the value of each of that metric's samples."""
    connection = HTTPConnection(host, 9410, timeout=10)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    samples = [sample for family in families for sample in family.samples]
    return [sample.labels | {"value": sample.value} for sample in samples if sample.name == name]


class Progress:
    """Follows a program that runs SERVER or JOB, by the file that has its output."""

    def __init__(self, output):
        self.output = output

    def reports(self):
        return [int(line.split()[-1]) for line in self.output.read_text().split("\n")[:-1]]

    def is_held(self):
        """Whether it goes on reporting, and finishes nothing, for longer than a start-up waits."""
        seen = len(self.reports())
        wait_for(lambda: len(self.reports()) > seen + 12)
        return len(set(self.reports()[seen:])) == 1

    def stops(self):
        return wait_for(self.is_held, 30)

    def goes_on(self):
        goal = wait_for(lambda: self.reports()[-1]) + 500
        return wait_for(lambda: self.reports()[-1] > goal, 30)
