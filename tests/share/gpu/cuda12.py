"""Programs on CUDA 12's runtime, 12.8 or later, and on its cuBLAS, for `test_cluster.py`."""

import ctypes
import hashlib
import json
import sys
from ctypes import byref, c_double, c_int, c_size_t, c_uint, c_void_p

import numpy as np

ADD_ONE = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry add_one(.param .u64 counter) {
  .reg .u64 address;
  ld.param.u64 address, [counter];
  red.add.u32 [address], 1;
  ret;
}
"""
HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2
OUT_OF_MEMORY = 2


class Dim3(ctypes.Structure):
    _fields_ = [(axis, c_uint) for axis in "xyz"]


def opened(path):
    """Ways to call a library's functions, and those that give a handle first."""
    library = ctypes.CDLL(path)

    def call(name, *arguments):
        status = getattr(library, name)(*arguments)
        assert status == 0, (name, status)

    def make(name, *arguments):
        made = c_void_p()
        call(name, byref(made), *arguments)
        return made

    return library, call, make


def multiply(runtime_path, cublas_path, times):
    """A matmul of a few milliseconds, with one odd size."""
    (_, call, make), (_, call_cublas, make_cublas) = opened(runtime_path), opened(cublas_path)
    m, n, k = 8192, 4099, 2048
    draw = np.random.default_rng(0)
    a, b, c = matrices = [draw.standard_normal(shape) for shape in [(k, m), (n, k), (n, m)]]
    on_gpu = [make("cudaMalloc", c_size_t(one.nbytes)) for one in matrices]
    for one, address in zip(matrices, on_gpu, strict=True):
        call("cudaMemcpy", address, one.ctypes, c_size_t(one.nbytes), HOST_TO_DEVICE)

    handle, (alpha, beta) = make_cublas("cublasCreate_v2"), map(byref, map(c_double, (1, 0)))
    operands = on_gpu[0], m, on_gpu[1], k, beta, on_gpu[2], m
    for _ in range(int(times)):
        call_cublas("cublasDgemm_v2", handle, 0, 0, m, n, k, alpha, *operands)
        call("cudaDeviceSynchronize")
    call("cudaMemcpy", c.ctypes, on_gpu[2], c_size_t(c.nbytes), DEVICE_TO_HOST)
    np.testing.assert_allclose(c.sum(0), b.sum(0) @ a, atol=1e-6)
    call_cublas("cublasGetVersion_v2", handle, byref(version := c_int()))
    return {"release": version.value // 10000, "bits": hashlib.sha256(c).hexdigest()}


def count(path):
    """Counts the threads of five launches, and of three replays of a graph of two."""
    runtime, call, make = opened(path)
    counter, stream = make("cudaMalloc", c_size_t(4)), make("cudaStreamCreate")
    library = make("cudaLibraryLoadData", ADD_ONE, None, None, 0, None, None, 0)
    kernel = make("cudaLibraryGetKernel", library, b"add_one")
    parameters = (c_void_p * 1)(ctypes.addressof(counter))

    def launch(times):
        for _ in range(times):
            shape = Dim3(4, 1, 1), Dim3(32, 1, 1), parameters, c_size_t(0)
            call("cudaLaunchKernel", kernel, *shape, stream)

    call("cudaMemsetAsync", counter, 0, c_size_t(4), stream)
    launch(5)
    call("cudaStreamBeginCapture", stream, 0)
    launch(2)
    call("cudaStreamEndCapture", stream, byref(graph := c_void_p()))
    executable = make("cudaGraphInstantiateWithFlags", graph, c_size_t(0))
    for _ in range(3):
        call("cudaGraphLaunch", executable, stream)
    call("cudaMemcpy", byref(threads := c_int()), counter, c_size_t(4), DEVICE_TO_HOST)
    call("cudaRuntimeGetVersion", byref(version := c_int()))
    is_capped = runtime.cudaMalloc(byref(c_void_p()), c_size_t(2 << 30)) == OUT_OF_MEMORY
    return {"release": version.value // 1000, "threads": threads.value, "is_capped": is_capped}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
