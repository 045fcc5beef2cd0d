import os
import subprocess
from pathlib import Path

import pytest

# These take over the machine that they see, so only `scripts/test-cluster.sh` runs them.
if "SLUICE_TEST_ISOLATED" not in os.environ:
    collect_ignore_glob = ["*.py"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed:
        for log in [*Path("/run/test").glob("*.log"), *Path("/var/log/pods").glob("*/*/*.log")]:
            report.sections.append((str(log), subprocess.getoutput(f"tail -n 12 {log}")))
    return report
