"""One FFN block and one attention block, and what each pass makes of them.

python -m examples.npu.golden    rewrites the folders beside this file
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx

from bench.npu.networks import Network
from sluice.npu import OfflineCompiler

HERE = Path(__file__).parent
TOKENS, WIDTH, HEADS = 16, 64, 2
STAGES = ("ir", "tile_graph", "spm_allocation", "schedule", "cmdq")


def ffn() -> onnx.ModelProto:
    net = Network()
    x = net.input("x", [1, TOKENS, WIDTH])
    hidden = net.Gelu(net.linear(x, WIDTH, 2 * WIDTH, "up"), name="gelu")
    return net.model(y=net.linear(hidden, 2 * WIDTH, WIDTH, "down"))


def attention() -> onnx.ModelProto:
    net, size = Network(), WIDTH // HEADS
    x = net.input("x", [1, TOKENS, WIDTH])
    q, k, v = (net.heads(net.linear(x, WIDTH, WIDTH, name), HEADS, size) for name in "qkv")
    return net.model(y=net.linear(net.attend(q, k, v, size, name="attention"), WIDTH, WIDTH, "out"))


BLOCKS = {"ffn": ffn, "attention": attention}


def samples() -> np.ndarray:
    return np.random.default_rng(1).standard_normal((4, 1, TOKENS, WIDTH), np.float32)


def compile_block(name: str, folder: Path) -> None:
    OfflineCompiler.compile(BLOCKS[name](), calibration={"x": samples()}).save(folder, dump=True)


if __name__ == "__main__":
    for name in BLOCKS:
        (HERE / name).mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            compile_block(name, Path(scratch))
            for stage in STAGES:
                shutil.copyfile(f"{scratch}/{stage}.json", HERE / name / f"{stage}.json")
