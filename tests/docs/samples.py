"""Small stand-ins for the files and variables that the manual's examples take for granted."""

import importlib
from pathlib import Path

import numpy as np
import onnx

from bench.npu.networks import Network, encoder, llama
from sluice.npu import OfflineCompiler


def features(*count):
    return np.random.default_rng(len(count)).standard_normal((*count, 1, 16, 32), np.float32)


def tokens(rows=1):
    return np.random.default_rng(0).integers(0, 50, (rows, 8))


def decoder():
    model = llama(vocabulary=8000)
    first, *_, last = (node for node in model.graph.node if node.op_type == "MatMul")
    first.name, last.name = "/model/layers.0/mlp/down_proj/MatMul", "/lm_head/MatMul"
    [attention] = (node for node in model.graph.node if node.name == "attention1")
    attention.name = "/model/layers.1/self_attn/MatMul"
    return model


def text_model(masked):
    net = Network()
    hidden = net.Gather(net.weights(50, 16), net.input("input_ids", ["batch", 8], np.int64))
    if masked:
        mask = net.input("attention_mask", ["batch", 8], np.int64)
        hidden = net.Mul(hidden, net.Unsqueeze(net.Cast(mask, to=onnx.TensorProto.FLOAT), [2]))
    return net.model(last_hidden_state=net.linear(hidden, 16, 16))


def module():
    import torch

    return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU())


def example_inputs():
    import torch

    return (torch.from_numpy(features()),)


def custom_ops():
    import torch

    if not hasattr(torch.ops.mylib, "row_sum"):
        for name in ("shifted_relu", "row_sum"):
            torch.library.define(f"mylib::{name}", "(Tensor x) -> Tensor")


FILES = {
    "model.onnx": lambda: encoder(tokens=16, width=32, heads=2),
    "decoder.onnx": decoder,
    "x.npy": features,
    "samples.npy": lambda: features(4),
    "tests.npy": lambda: features(2),
    "tokens.npy": lambda: tokens(4),
    "ids.npy": tokens,
    "mask.npy": lambda: np.ones((1, 8), np.int64),
}
VARIABLES = {
    **{
        name: lambda name=name: importlib.import_module(name) for name in ("jax", "sluice", "torch")
    },
    "Path": lambda: Path,
    "x": features,
    "samples": lambda: features(4),
    "weights": lambda: np.eye(32, dtype=np.float32),
    "ids": FILES["ids.npy"],
    "mask": FILES["mask.npy"],
    "model": module,
    "module": module,
    "inputs": example_inputs,
    "mylib": custom_ops,
}


def save(name, value):
    np.save(name, value) if name.endswith(".npy") else onnx.save(value, name)


def compiled_folder():
    OfflineCompiler.compile(FILES["model.onnx"](), calibration={"x": features(4)}).save("out")


# What a page needs besides, or in their place.
PREPARATIONS = {
    "deploying.md": lambda: save("model.onnx", text_model(masked=False)),
    "onnx.md": lambda: save("model.onnx", text_model(masked=True)),
    "simulator.md": compiled_folder,
    "slow.md": compiled_folder,
}
