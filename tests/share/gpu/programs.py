"""Programs that the GPU tests run with and without Sluice. Each prints its result as JSON."""

import ctypes
import hashlib
import itertools
import json
import os
import select
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.nn.functional as F


def say(result):
    print(json.dumps(result), flush=True)


def reports():
    top = subprocess.check_output([sys.executable, "-m", "sluice", "top", "--json"])
    return json.loads(top)["clients"]


def own_report():
    return [client for client in reports() if os.getpid() in client["pids"]]


def total(counter):
    return sum(client[f"{counter}_total"] for client in own_report())


def digest(tensor):
    return hashlib.sha1(tensor.flatten().view(torch.uint8).cpu().numpy()).hexdigest()


def address(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def told_to_stop():
    return bool(select.select([sys.stdin], [], [], 0)[0])


def serve():
    torch.cuda._sleep(1)
    say("serving")
    while not told_to_stop():
        torch.cuda._sleep(2_000_000)
        torch.cuda.synchronize()
        time.sleep(0.002)
    return total("kernels")


def wait():
    torch.cuda._sleep(1)
    say("waiting")
    sys.stdin.read()


def occupy(greeting="busy"):
    """Busy from now on, and does what each line of input says, printing the seconds it took."""
    stream = torch.cuda.Stream()
    torch.cuda._sleep(1)

    def keep_busy():
        with torch.cuda.stream(stream):
            while True:
                torch.cuda._sleep(2_000_000)
                previous = stream.record_event()
                torch.cuda._sleep(2_000_000)
                previous.synchronize()

    threading.Thread(target=keep_busy, daemon=True).start()
    say(greeting)
    for line in sys.stdin:
        start = time.monotonic()
        exec(line)
        say(time.monotonic() - start)


def count_steps(way="eager", greeting="working"):
    """Works on. For each line of input, prints when its kernels finished since the last."""
    x = torch.randn(2048, 2048, device="cuda")

    def step():
        for _ in range(10):
            x.mul_(1.0)

    if way == "graph":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        step = graph.replay
    ends = []

    def answer():
        for _ in sys.stdin:
            say(ends[:])
            ends.clear()

    threading.Thread(target=answer, daemon=True).start()
    step()
    say(greeting)
    while True:
        step()
        torch.cuda.synchronize()
        ends.append(time.monotonic())


def respawn(name):
    """For each line of input, runs that program in a child, and says its pid once it has begun."""
    for _ in sys.stdin:
        if os.fork() == 0:
            sys.stdin = os.fdopen(os.pipe()[0])
            globals()[name](greeting=os.getpid())
        os.wait()


def trainer():
    from torchvision.models import resnet18

    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    wide = [torch.nn.Linear(1000, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 4096)]
    model = torch.nn.Sequential(resnet18(), *wide).cuda()
    images, targets = torch.randn(1024, 3, 32, 32).cuda(), torch.randn(1024, 4096).cuda()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    def step():
        optimiser.zero_grad()
        loss = F.mse_loss(model(images), targets)
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


def train(steps=12):
    step = trainer()
    return [step() for _ in range(int(steps))]


def memory_of(client):
    pages = Path(f"/proc/{client['pids'][0]}/statm").read_text().split()[1]
    return int(pages) * os.sysconf("SC_PAGE_SIZE"), client["memory_bytes"]


def soak(seconds):
    """The different losses of one training, repeated, and everyone's memory after each round."""
    outcomes, memory, end = set(), [], time.monotonic() + float(seconds)
    while time.monotonic() < end:
        outcomes.add(tuple(train(60)))
        memory.append([size for client in reports() for size in memory_of(client)])
    return {"outcomes": list(outcomes), "memory": memory}


def train_in_a_thread():
    import sluice

    step, losses, streams = trainer(), [], []

    def job():
        with sluice.client("low", name="job"):
            streams.append(torch.cuda.current_stream().priority)
            losses.extend(step() for _ in range(12))

    with sluice.client("high", name="server"):
        streams.append(torch.cuda.current_stream().priority)
        thread = threading.Thread(target=job)
        thread.start()
        while thread.is_alive():
            torch.cuda._sleep(1_000_000)
            torch.cuda.current_stream().synchronize()
            time.sleep(0.002)
        kernels = {client["name"]: client["kernels_total"] for client in own_report()}
    back_on_default = torch.cuda.current_stream() == torch.cuda.default_stream()
    return {"losses": losses, "streams": streams, "kernels": kernels, "restored": back_on_default}


def profile_a_step():
    step = trainer()
    step()
    before = total("kernels")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    on_gpu = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    kernels = [name for name in on_gpu if not name.startswith(("Memcpy", "Memset"))]
    return {"hooked": total("kernels") - before, "profiled": len(kernels)}


def use_triton():
    from tests.share.gpu.triton_kernel import add_one

    x = torch.zeros(128, device="cuda")
    before = total("kernels")
    for _ in range(7):
        add_one[(1,)](x)
    return {"kernels": total("kernels") - before, "value": x[0].item()}


def capture_beside_a_thread():
    x, y = torch.zeros(2, 1 << 20, device="cuda")
    stream, stopping, added = torch.cuda.Stream(), threading.Event(), []
    y.add_(0)

    def work():
        with torch.cuda.stream(stream):
            while not stopping.wait(0.0002):
                added.append(y.add_(1))

    thread = threading.Thread(target=work)
    thread.start()
    for _ in range(10):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="global"):
            for _ in range(20):
                x.add_(1)
                time.sleep(0.0005)
        graph.replay()
    stopping.set()
    thread.join()
    torch.cuda.synchronize()
    return [x[0].item(), y[0].item() - len(added)]


def load_with_forked_workers():
    sums = torch.zeros((), device="cuda")
    loader = torch.utils.data.DataLoader(
        range(100), batch_size=10, num_workers=2, multiprocessing_context="fork", pin_memory=True
    )
    for batch in itertools.chain(loader, loader):
        sums += batch.cuda().sum()
    return [sums.item(), len(own_report())]


def wait_across_streams():
    x, streams = torch.zeros(1 << 20, device="cuda"), [torch.cuda.Stream() for _ in range(12)]
    torch.cuda.synchronize()
    for first, second in itertools.pairwise(streams * 50):
        second.wait_stream(first)
        with torch.cuda.stream(second):
            x.add_(1)
    torch.cuda.synchronize()
    return x[0].item()


def product_cases():
    def matrix(*shape, dtype=torch.bfloat16):
        return torch.randn(*shape, device="cuda", dtype=dtype)

    a, b, c, bias = matrix(8192, 8192), matrix(8192, 8192), matrix(8192, 8192), matrix(8192)
    words, hidden, logits = matrix(50257, 768), matrix(4096, 768), matrix(4096, 50257)
    floats, halves = matrix(3000, 3000, dtype=torch.float), matrix(8000, 8000, dtype=torch.half)
    batch, float_batch = matrix(100, 1536, 1536), matrix(30, 1000, 1000, dtype=torch.float)
    return {
        "nn": lambda: a @ b,
        "tn": lambda: a.T @ b,
        "nt": lambda: a @ b.T,
        "tt": lambda: a.T @ b.T,
        "beta": lambda: torch.addmm(c, a, b, beta=0.5, alpha=2),
        "bias": lambda: F.linear(a, b, bias),
        "gelu": lambda: torch._addmm_activation(bias, a, b, use_gelu=True),
        "odd": lambda: hidden @ words.T,
        "odd and deep": lambda: logits @ words,
        "odd and transposed": lambda: logits.T @ hidden,
        "fp32": lambda: floats @ floats.T,
        "fp16": lambda: halves @ halves,
        "batch": lambda: batch @ batch.mT,
        "fp32 batch": lambda: float_batch @ float_batch,
    }


def convolution_cases():
    torch.backends.cudnn.deterministic = True

    def case(images, filters, dtype=torch.bfloat16, channels_last=True, way=F.conv2d, **options):
        x, w = (torch.randn(sizes, device="cuda", dtype=dtype) for sizes in (images, filters))
        if channels_last:
            x, w = (t.movedim(1, -1).contiguous().movedim(-1, 1) for t in (x, w))
        return lambda: way(x, w, **options)

    # A transposed convolution is what cuDNN calls the gradient of the data.
    backward = F.conv_transpose2d
    return {
        "stem": case((128, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
        "wide": case((37, 256, 96, 96), (256, 256, 3, 3), padding=1),
        "planar": case((32, 128, 128, 128), (128, 128, 3, 3), torch.half, False),
        "fp32": case((24, 128, 128, 128), (128, 128, 3, 3), torch.float, dilation=2),
        "odd": case((50, 3, 321, 321), (40, 3, 7, 7), torch.float, False),
        "groups": case((64, 256, 112, 112), (256, 8, 3, 3), groups=32),
        "volume": case((8, 64, 32, 64, 64), (128, 64, 3, 3, 3), way=F.conv3d),
        "backward": case((48, 256, 96, 96), (256, 256, 3, 3), way=backward),
        "strided backward": case((64, 256, 64, 64), (256, 128, 4, 4), way=backward, stride=2),
    }


def run_long_calls(kind, way):
    """The digests of products or convolutions, run often enough to be timed and cut again."""
    torch.manual_seed(0)
    digests = {}
    for name, call in globals()[f"{kind}_cases"]().items():
        results = set()
        for _ in range(6):
            result = call()
            results.add(result.float().sum().item())
        if way == "graph":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                result = call()
            graph.replay()
        digests[name] = [digest(result), len(results)]
    return digests


def call_cublas():
    """The digests of the functions and modes that PyTorch doesn't use."""
    torch.manual_seed(0)
    blas, size = ctypes.CDLL(f"libcublas.so.{torch.version.cuda.split('.')[0]}"), 2560
    handle = ctypes.c_void_p(torch.cuda.current_blas_handle())
    blas.cublasSetPointerMode_v2(handle, 1)  # The scalars are on the device.

    def call(name, dtype, size, batch, operand=lambda x: [address(x)], strided=False):
        a, b, c = torch.randn(3, batch, size, size, device="cuda", dtype=dtype)
        alpha, beta = torch.tensor([0.5, 2], device="cuda", dtype=dtype)
        layout = [size, ctypes.c_longlong(size * size)] if strided else [size]
        sizes, batches = [size] * 3, [batch] if batch > 1 else []
        inputs = [address(alpha), *operand(a), *layout, *operand(b), *layout, address(beta)]
        status = getattr(blas, name)(handle, 1, 0, *sizes, *inputs, *operand(c), *layout, *batches)
        return [status, digest(c)]

    arrays = []

    def pointers(x):
        arrays.append(torch.tensor([item.data_ptr() for item in x], device="cuda"))
        return [address(arrays[-1])]

    return [
        call("cublasSgemm_v2", torch.float, 2 * size, 1),
        call("cublasSgemmEx", torch.float, 2 * size, 1, lambda x: [address(x), 0]),
        call("cublasSgemmBatched", torch.float, size, 6, pointers),
        call("cublasHgemm", torch.half, 3 * size, 1),
        call("cublasHgemmStridedBatched", torch.half, size, 16, strided=True),
    ]


def run_compiled():
    """Sluice's own kernels, long enough to come in slices."""
    torch.manual_seed(0)
    x = torch.randn(1 << 17, 4096, device="cuda", dtype=torch.bfloat16)
    compiled = torch.compile(lambda x: (x.softmax(-1), F.gelu(x * 2 + 1)), backend="sluice")
    before = total("kernels")
    results = [[digest(output[::61]) for output in compiled(x)] for _ in range(4)]
    return {"results": results, "kernels": total("kernels") - before}


def chain_long_kernels():
    """Each reads what the one before it wrote."""
    x = torch.zeros(1 << 29, device="cuda")
    for step in range(20):
        x.add_(1)
        x[-1:].mul_(2)
        if step == 4:  # From here on their durations are known.
            torch.cuda.synchronize()
    result = [x[0].item(), x[-1].item()]
    # The partition closes for want of use, with other work in flight.
    end = time.monotonic() + 1.5
    while time.monotonic() < end:
        x[1:2].add_(1)
    x.add_(1)
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
    driver.cuDevicePrimaryCtxRelease_v2(0)
    return [*result, x.add_(1)[0].item()]


def convolve_both_ways():
    x = torch.randn(8, 16, 32, 32, device="cuda", requires_grad=True)
    F.conv2d(x, torch.randn(24, 16, 3, 3, device="cuda", requires_grad=True)).sum().backward()
    torch.cuda.synchronize()


def normalise_batch():
    """Through cuDNN's plain function, and then through the one that PyTorch uses."""
    dnn = ctypes.CDLL(f"libcudnn.so.{torch.backends.cudnn.version() // 10000}")
    x, y = torch.randn(2, 8, 16, 32, 32, device="cuda")
    scale, bias = torch.randn(2, 16, device="cuda")
    handle, images, channels = (ctypes.c_void_p() for _ in range(3))
    dnn.cudnnCreate(ctypes.byref(handle))
    for descriptor, sizes in ((images, x.shape), (channels, (1, 16, 1, 1))):
        dnn.cudnnCreateTensorDescriptor(ctypes.byref(descriptor))
        dnn.cudnnSetTensor4dDescriptor(descriptor, 0, 0, *sizes)  # NCHW, float.

    spatial, alpha, beta = 1, *(ctypes.byref(ctypes.c_float(value)) for value in (1, 0))
    tensors = [images, address(x), images, address(y), channels, address(scale), address(bias)]
    statistics = [ctypes.c_double(1), None, None, ctypes.c_double(1e-5), None, None]
    status = dnn.cudnnBatchNormalizationForwardTraining(
        handle, spatial, alpha, beta, *tensors, *statistics
    )
    expected = F.batch_norm(x, None, None, scale, bias, training=True)
    return [status, torch.allclose(y, expected, atol=1e-4)]


def all_reduce(folder):
    torch.distributed.init_process_group(
        "nccl", f"file://{folder}/rendezvous", world_size=1, rank=0
    )
    x, gathered = torch.ones(2, 1 << 20, device="cuda")
    torch.distributed.all_reduce(x, torch.distributed.ReduceOp.AVG)
    torch.distributed.all_gather_into_tensor(gathered, x * 2)
    result = [x[0].item(), gathered[0].item()]
    torch.distributed.destroy_process_group()
    return result


def call_nccl():
    """Whether each collective, and then a group, brings a lone rank's data back to it."""
    x, results = torch.randn(1 << 18, device="cuda"), {}
    nccl, comm = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p()
    assert nccl.ncclCommInitAll(ctypes.byref(comm), 1, None) == 0
    floats, add, rank = (ctypes.c_size_t(len(x)), 7), 0, 0

    for name, arguments in {
        "ncclAllReduce": [add],
        "ncclAllGather": [],
        "ncclReduceScatter": [add],
        "ncclReduce": [add, rank],
        "ncclBroadcast": [rank],
        "ncclAlltoAll": [],
        "ncclGather": [rank],
        "ncclScatter": [rank],
    }.items():
        y = torch.zeros_like(x)
        status = getattr(nccl, name)(address(x), address(y), *floats, *arguments, comm, None)
        results[name] = status == 0 and torch.equal(x, y)

    y = torch.zeros_like(x)
    nccl.ncclGroupStart()
    nccl.ncclSend(address(x), *floats, rank, comm, None)
    nccl.ncclRecv(address(y), *floats, rank, comm, None)
    results["ncclGroupEnd"] = nccl.ncclGroupEnd() == 0 and torch.equal(x, y)
    nccl.ncclCommDestroy(comm)
    return results


def fill_memory():
    held, (_, capacity) = [], torch.cuda.mem_get_info()
    try:
        while len(held) < 40:
            held.append(torch.empty(256 << 20, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        pass
    count = len(held)
    held.clear()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    return {"capacity": capacity, "blocks": count}


def orion_threads():
    library, results = ctypes.CDLL(None), {}
    a = torch.randn(1024, 1024, device="cuda")
    expected = a @ a

    def multiply_as(index):
        library.orion_set_client_idx(index)
        same = all(torch.equal(torch.mm(a, a), expected) for _ in range(50))
        results[index] = [library.orion_get_client_idx(), same]

    assert library.orion_start_scheduler(2) == 0
    threads = [threading.Thread(target=multiply_as, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    kernels = {client["priority"]: client["kernels_total"] for client in own_report()}
    library.orion_stop_scheduler()
    return {"results": results, "kernels": kernels, "after": torch.equal(a @ a, expected)}


if __name__ == "__main__":
    say(globals()[sys.argv[1]](*sys.argv[2:]))
