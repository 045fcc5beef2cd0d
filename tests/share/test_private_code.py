"""`--code private` gives a client its own copy of the code that it runs."""

import re
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not Path("/proc/self/pagemap").exists(), reason="needs the kernel's page map"
)


def code_sizes(actor, file):
    """The kilobytes of that file's code that are in memory, and how many of them are copies."""
    maps = Path(f"/proc/{actor.process.pid}/smaps").read_text()
    pattern = rf" r-xp [^\n]*/{file}[^\n]*\n.*?Rss: +(\d+).*?Anonymous: +(\d+)"
    return tuple(map(int, re.search(pattern, maps, re.DOTALL).groups()))


@pytest.mark.parametrize("file", ["actor", "libcuda.so"])
def test_code_becomes_private_on_request_and_still_runs(stage, file):
    plain, private = stage.client("high"), stage.client("high", code="private")
    private.do("loop launch 10 5; sync")
    while len(set(code_sizes(private, file))) > 1:
        time.sleep(0.05)
    assert code_sizes(private, file)[1] > code_sizes(plain, file)[1] == 0
    assert private.do("stop; multiply NN 100 200 1") == plain.do("multiply NN 100 200 1")
    private.finish()
