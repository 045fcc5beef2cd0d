"""Every architecture beside eager, in every mode: outputs, running statistics and each gradient.

A GPU runs all of them at full width. The CPU runs narrow ones, each in one mode, or in all if
SLUICE_TEST_ALL_MODES is set.
"""

import copy
import itertools
import os
import shutil
import statistics
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from tests.torch.architectures import ARCHITECTURES
from tests.torch.eager import compiled, tensors_in

FACTOR = 3  # Each tensor's error may be this many times eager's.


class Mode(NamedTuple):
    task: str
    precision: str
    shapes: str

    def __str__(self):
        return "-".join(self)


MODES = [
    Mode(task, precision, shapes)
    for task, shapes, precision in itertools.product(
        ("training", "inference"), ("changing", "fixed"), ("float32", "autocast", "bfloat16")
    )
]


def prepared(architecture, mode, device):
    """Without dropout, and with no weight of zeros or ones that would hide a fault."""
    with torch.device(device):
        model = architecture.build(device == "cuda").to(device).eval()
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.train(mode.task == "training")
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 1.5)
    for weight in model.state_dict().values():
        if weight.is_floating_point() and weight.min() == weight.max():
            weight += torch.randn_like(weight) * (0.1 if weight.squeeze().ndim < 2 else 0.02)
    return model.to(torch.bfloat16) if mode.precision == "bfloat16" else model


def calls(architecture, model, mode, device):
    growths = (0, 0) if mode.shapes == "fixed" else (1, 0, 3)
    for growth in growths:
        with torch.device(device):
            inputs = architecture.inputs(model, device == "cuda", growth)
        yield {name: as_type(x, dtype_of(model)) for name, x in inputs.items()}


def mark_changing_axes(inputs, architecture, model, device):
    """As PyTorch would once it had seen them change, which costs another compile."""
    first, second = (architecture.inputs(model, device == "cuda", growth) for growth in (0, 1))
    for name, x in inputs.items():
        axes = [axis for axis in range(x.ndim) if first[name].size(axis) != second[name].size(axis)]
        torch._dynamo.maybe_mark_dynamic(x, axes)


def dtype_of(model):
    return next(model.parameters()).dtype


def as_type(x, dtype):
    return x.to(dtype) if x.is_floating_point() else x


def step(model, inputs, mode, run=None):
    """All that one call computes, by name."""
    device = next(model.parameters()).device.type
    inputs = {name: as_type(x, dtype_of(model)) for name, x in inputs.items()}
    model.zero_grad()
    with (
        torch.set_grad_enabled(mode.task == "training"),
        torch.autocast(device, torch.bfloat16, enabled=mode.precision == "autocast"),
    ):
        output = (model if run is None else run)(**inputs)
    outputs = tensors_in(output)
    results = {f"output {index}": x.detach() for index, x in enumerate(outputs)}
    if mode.task == "training":
        first = outputs[0]  # A model that is given labels returns its loss first.
        pattern = torch.arange(first.numel(), device=device).view(first.shape) % 7 - 2
        (first * pattern).sum().backward()
        results |= {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
        results |= {name: x.clone() for name, x in model.named_buffers() if "running" in name}
    return results


def warm_up(model, inputs, mode, run):
    """So that the next call replays a recording."""
    buffers = [buffer.clone() for buffer in model.buffers()]
    for _ in range(3):
        step(model, inputs, mode, run)
    for buffer, before in zip(model.buffers(), buffers, strict=True):
        buffer.copy_(before)


def more_precise(model, mode):
    model = copy.deepcopy(model).to(torch.float64 if mode.precision == "float32" else torch.float32)
    if hasattr(getattr(model, "config", None), "num_local_experts"):
        model.set_experts_implementation("eager")  # Grouped matmuls have no float64.
    return model


def nudged(model, mode):
    """A copy whose weights are off by a few roundings, so that some values cross a kink."""
    model = copy.deepcopy(model)
    with torch.no_grad():
        for weight in model.parameters():
            size = 2**-15 if mode.precision == "float32" else 2**-8
            weight.copy_(weight * (1 + size * torch.randn_like(weight, dtype=torch.float32)))
    return model


def rms(x):
    return x.norm().item() / max(x.numel(), 1) ** 0.5


def errors_of(results, exact):
    return {name: rms(results[name].to(x.dtype) - x) for name, x in exact.items()}


def allowances(model, inputs, mode, exact, has_kinks):
    """Eager's own error in each result, and a rounding more."""
    eager = step(copy.deepcopy(model), inputs, mode)
    kinds = {name: (x.dtype, x.shape) for name, x in eager.items()}
    errors = errors_of(eager, exact)
    del eager
    if has_kinks and mode.task == "training":
        # Where eager crosses no kink by luck, another order of sums may.
        other = errors_of(step(nudged(model, mode), inputs, mode), exact)
        errors = {name: max(error, other[name]) for name, error in errors.items()}
    rounding = torch.finfo(torch.float32 if mode.precision == "float32" else torch.bfloat16).eps
    sizes = {name: rms(x) for name, x in exact.items()}
    # Some gradients are zero but for rounding, as is that of a bias before a norm.
    typical = statistics.median(sizes.values())
    sizes = {name: typical if size < errors[name] else size for name, size in sizes.items()}
    return kinds, {name: errors[name] + rounding * sizes[name] for name in exact}


def cases():
    for index, name in enumerate(ARCHITECTURES):
        for mode in MODES:
            yield pytest.param("cuda", name, mode, marks=pytest.mark.gpu)
            if mode == MODES[5 * index % len(MODES)] or os.environ.get("SLUICE_TEST_ALL_MODES"):
                yield "cpu", name, mode


@pytest.fixture(autouse=True)
def room_for_other_tests():
    yield
    torch._dynamo.reset()
    torch.cuda.empty_cache()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("device", "name", "mode"), list(cases()), ids=str)
def test_as_accurate_as_eager(device, name, mode, record_property):
    architecture = ARCHITECTURES[name]
    model = prepared(architecture, mode, device)
    fast = compiled(model)
    counters.clear()
    for number, inputs in enumerate(calls(architecture, model, mode, device)):
        exact = step(more_precise(model, mode), inputs, mode._replace(precision="exact"))
        kinds, allowed = allowances(model, inputs, mode, exact, architecture.has_kinks)
        if mode.shapes == "changing":
            mark_changing_axes(inputs, architecture, model, device)
        if number and device == "cuda":
            warm_up(model, inputs, mode, fast)
        actual = step(model, inputs, mode, fast)

        assert {name: (x.dtype, x.shape) for name, x in actual.items()} == kinds
        errors = errors_of(actual, exact)
        ratios = {name: error and error / allowed[name] for name, error in errors.items()}
        worst = max(ratios, key=ratios.get)
        record_property(f"call {number}", f"{ratios[worst]:.2f} times eager's error in {worst}")
        assert {name: ratio for name, ratio in ratios.items() if not ratio <= FACTOR} == {}
        del exact, actual
        model.zero_grad()
    record_property("graphs", counters["stats"]["unique_graphs"])
    assert counters["stats"]["unique_graphs"] > 0


# Each tensor gets an allocation of its own, so that the sanitizer knows where it ends. That is at
# the end of a 16-byte word, since kernels read whole ones.
ALLOCATOR = """
#include <cuda_runtime.h>
extern "C" void* allocate(size_t bytes, int, cudaStream_t) {
  void* memory = nullptr;
  cudaMalloc(&memory, (bytes + 15) / 16 * 16);
  return memory;
}
extern "C" void release(void* memory, size_t, int, cudaStream_t) { cudaFree(memory); }
"""


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize(
    "case",
    [
        "llama training autocast fixed",
        "gpt2 training bfloat16 changing",
        "bert training autocast fixed",
        "t5 inference float32 changing",
        "resnet training autocast fixed",
        "swin training bfloat16 fixed",
        "poolformer training float32 changing",
        "shufflenet inference autocast changing",
    ],
)
def test_kernels_stay_inside_their_memory(case, tmp_path):
    source, allocator = tmp_path / "allocator.cpp", tmp_path / "allocator.so"
    source.write_text(ALLOCATOR)
    subprocess.run(["nvcc", "--shared", "-Xcompiler=-fPIC", source, "-o", allocator], check=True)
    options = (
        "--error-exitcode=1 --report-api-errors=no --show-backtrace=no --kernel-name kns=sluice_"
    )
    program = [sys.executable, "-m", __name__, allocator, *case.split()]
    result = subprocess.run(
        ["compute-sanitizer", *options.split(), *program], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[:2000] + result.stderr[-4000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout


def run_without_references(allocator, name, mode):
    memory = torch.cuda.memory
    memory.change_current_allocator(memory.CUDAPluggableAllocator(allocator, "allocate", "release"))
    architecture = ARCHITECTURES[name]
    model = prepared(architecture, mode, "cuda")
    fast = compiled(model, options={"cuda_graphs": False})
    for inputs in itertools.islice(calls(architecture, model, mode, "cuda"), 2):
        if mode.shapes == "changing":
            mark_changing_axes(inputs, architecture, model, "cuda")
        assert all(x.isfinite().all() for x in step(model, inputs, mode, fast).values())


if __name__ == "__main__":
    run_without_references(*sys.argv[1:3], Mode(*sys.argv[3:]))
