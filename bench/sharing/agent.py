"""What `sluice agent` costs with 64 clients on 8 simulated GPUs, scraped every second.

python -m bench.sharing.agent [--kubernetes]
"""

import argparse
import os
import re
import subprocess
import tempfile
import time
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path

BUILD = Path(__file__).parents[2] / "build"
GPUS, CLIENTS, SECONDS = 8, 64, 30
MOST_MEGABYTES, MOST_OF_A_CORE = 50, 0.02


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024e-6


def count_clients(address: str) -> int:
    connection = HTTPConnection(address, timeout=10)
    connection.request("GET", "/metrics")
    return connection.getresponse().read().count(b"\nsluice_priority{")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--kubernetes", action="store_true", help="as a device plugin that waits for its kubelet"
    )
    is_plugin = parser.parse_args().kubernetes
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        environment = os.environ | {
            "LD_LIBRARY_PATH": str(BUILD / "fake"),
            "FAKE_CUDA_COUNT": str(GPUS),
            "SLUICE_STATE_DIR": str(folder / "state"),
        }

        def start(*arguments: str) -> subprocess.Popen[str]:
            command, pipe = [str(BUILD / "bin/sluice"), *arguments], subprocess.PIPE
            process = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        (folder / "device-plugins").mkdir()
        plugin = ["--kubernetes", f"--kubelet-dir={folder}", f"--install-dir={folder}"]
        agent = start("agent", "--listen=127.0.0.1:0", *(plugin if is_plugin else []))
        address = [agent.stdout.readline() for _ in range(2)][1].split()[-1]
        for index in range(CLIENTS):
            priority = "high" if index < GPUS else "low"
            client = start("run", "--priority", priority, "--", str(BUILD / "fake/actor"))
            script = f"device {index % GPUS}\nloop launch 200 1; sync; sleep 200000"
            print(script, file=client.stdin, flush=True)
        while count_clients(address) < CLIENTS:
            time.sleep(1)

        used, began = cpu_seconds(agent.pid), time.monotonic()
        for _ in range(SECONDS):
            time.sleep(1)
            assert count_clients(address) == CLIENTS
        share = (cpu_seconds(agent.pid) - used) / (time.monotonic() - began)
        megabytes = peak_megabytes(agent.pid)
    print(f"{megabytes:.0f} MB at most (target {MOST_MEGABYTES})")
    print(f"{share:.1%} of a core (target {MOST_OF_A_CORE:.0%})")
    return int(megabytes > MOST_MEGABYTES or share > MOST_OF_A_CORE)


if __name__ == "__main__":
    raise SystemExit(main())
