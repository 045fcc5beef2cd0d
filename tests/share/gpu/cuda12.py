"""A program on CUDA 12's runtime, 12.8 or later, for `test_cluster.py`."""

import ctypes
import json
import sys
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p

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
DEVICE_TO_HOST = 2
OUT_OF_MEMORY = 2


class Dim3(ctypes.Structure):
    _fields_ = [(axis, c_uint) for axis in "xyz"]


def count(path):
    """Counts the threads of five launches, and of three replays of a graph of two."""
    runtime = ctypes.CDLL(path)

    def call(name, *arguments):
        status = getattr(runtime, name)(*arguments)
        assert status == 0, (name, status)

    def make(name, *arguments):
        made = c_void_p()
        call(name, byref(made), *arguments)
        return made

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
