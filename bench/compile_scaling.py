"""Compile time against graph size, from the ATen graph on and with a cold cache.

python -m bench.compile_scaling [--device cuda]
"""

import argparse
import os
import tempfile
import time

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from sluice.backend.options import Options
from sluice.backend.program import build_program


def reused_chain(x, nodes):
    for _ in range(nodes // 4):
        x = x * x.sin() + x.cos()
    return [x]


def recurrence(x, nodes):
    a, b = x, x + 1
    for _ in range(nodes // 2):
        a, b = b, (a + b) * 0.5
    return [b]


def layers(x, nodes):
    for i in range(nodes // 5):
        x = (x + (x @ x).softmax(-1) * (1 + i % 3)).t()
    return [x]


def cpu_seconds():
    """Of this process and the compilers that it has run."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def compile_seconds(program, nodes, device):
    x = torch.rand(32, 32, device=device)
    graph = make_fx(lambda x: program(x, nodes), tracing_mode="fake")(x)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SLUICE_CACHE_DIR"] = cache
        start = cpu_seconds()
        build_program(graph, Options())([x])
        return cpu_seconds() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print(f"{'CPU seconds':14}{'500 nodes':>12}{'5,000 nodes':>12}")
    for program in (reused_chain, recurrence, layers):
        small, large = (compile_seconds(program, nodes, device) for nodes in (500, 5000))
        print(f"{program.__name__:14}{small:12.2f}{large:12.2f}")


if __name__ == "__main__":
    main()
