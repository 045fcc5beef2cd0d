"""Programs whose memory is moved, shared or capped."""

import ctypes
import sys

import torch
import torch.nn.functional as F

from tests.share.gpu.programs import say, told_to_stop, train


def train_captured():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(4))).cuda()
    x, optimiser = torch.randn(512, 2048, device="cuda"), torch.optim.SGD(model.parameters(), 0.1)

    def step():
        loss = F.mse_loss(model(x), x)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step()
    return [graph.replay() or loss.item() for _ in range(100)]


def pytorch():
    return [*train(20), *train_captured()]


def jax():
    import jax

    step = jax.jit(lambda x: jax.numpy.tanh(x.T * 1.5 + x) + 0.1)
    x = jax.random.uniform(jax.random.key(0), (4096, 4096))
    return [float((x := step(x))[7, 11]) for _ in range(100)]


def repeat(name):
    """The different results of that function, run until a line of input comes."""
    results = {tuple(globals()[name]())}
    say("working")
    while not told_to_stop():
        results.add(tuple(globals()[name]()))
    return list(results)


def add_one(tensor):
    tensor.add_(1)
    torch.cuda.synchronize()


def share_with_a_child():
    x = torch.zeros(150 << 20, device="cuda")
    child = torch.multiprocessing.get_context("spawn").Process(target=add_one, args=(x,))
    child.start()
    child.join()
    return [child.exitcode, x.min().item(), x.max().item()]


def sizes():
    """What PyTorch and NVML say of the GPU's size, and NVML of what is used."""
    held = torch.empty(512 << 20, dtype=torch.uint8, device="cuda")
    nvml, device, info = (
        ctypes.CDLL("libnvidia-ml.so.1"),
        ctypes.c_void_p(),
        (ctypes.c_uint64 * 3)(),
    )
    properties = torch.cuda.get_device_properties(held.device)
    nvml.nvmlInit_v2()
    nvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}".encode(), ctypes.byref(device))
    nvml.nvmlDeviceGetMemoryInfo(device, info)
    return [size >> 20 for size in (properties.total_memory, info[0], info[2])]


if __name__ == "__main__":
    say(globals()[sys.argv[1]](*sys.argv[2:]))
