"""Every function that matters has a hook, and each call goes on to the right library."""

import json
import re
import subprocess
from pathlib import Path

MATTERS = re.compile(
    r"Launch|Memcpy|Memset|Prefetch|Decompress|Alloc|ArrayCreate|MemCreate|MemMap|Capture|Recapture"
    r"|ModuleLoad|LibraryLoad|CtxDestroy|CtxDetach|PrimaryCtxRe(set|lease)|Instantiate|GraphExec"
)
EXCUSED = {
    r"Get|IsCapturing|ExchangeStreamCaptureMode": "only asks, or sets a thread's mode",
    r"UpdateCaptureDependencies": "adds edges to a graph, and no work",
    r"^cuGraph(Add|Mem)": "builds a graph, which is scheduled when it is launched",
    r"^cuLaunch(Grid(Async)?|CooperativeKernelMultiDevice)?$": "deprecated",
    r"MemMapArray": "maps a handle, which was charged when it was made",
    r"^cuCtxDetach$": "deprecated along with cuCtxAttach",
}


def driver_functions(stage):
    """The symbols that a program built with this header may call, in all their versions."""
    cache = (stage.build / "CMakeCache.txt").read_text()
    header = Path(re.search(r"SLUICE_DIR_OF_cuda_h:PATH=(.*)", cache)[1]) / "cuda.h"
    source = ["cc", "-E", "-P", header]
    texts = [
        subprocess.check_output([*source, *flags], text=True)
        for flags in ([], ["-DCUDA_API_PER_THREAD_DEFAULT_STREAM"])
    ]
    return set(re.findall(r"CUresult\s+(cu\w+)\s*\(", "".join(texts)))


def test_each_function_that_launches_copies_allocates_or_captures_is_hooked_or_excused(
    stage, preload_library
):
    exports = subprocess.check_output(["nm", "-Dj", "--defined-only", preload_library], text=True)
    unhooked = {
        name for name in driver_functions(stage) - set(exports.split()) if MATTERS.search(name)
    }
    assert {name for name in unhooked if not any(re.search(one, name) for one in EXCUSED)} == set()
    assert [one for one in EXCUSED if not any(re.search(one, name) for name in unhooked)] == []


def test_both_versions_of_a_batched_copy_count_all_their_bytes(stage, tmp_path):
    script = """
sizes, count, none = (ctypes.c_size_t * 2)(3000, 2000), ctypes.c_size_t(2), ctypes.c_size_t(0)
assert cu.cuMemcpyBatchAsync_v2(None, None, sizes, count, None, None, none, None) == 0
assert cu.cuMemcpyBatchAsync(None, None, sizes, count, None, None, none, None, None) == 0
cu.cuCtxSynchronize()
"""
    trace = tmp_path / "trace.json"
    stage.python(script, "--trace", trace).finish()
    events = json.loads(trace.read_text())["traceEvents"]
    assert [event["name"] for event in events if "cat" in event] == ["copy of 4096 bytes"] * 2


def test_a_call_goes_to_the_release_that_it_was_looked_up_in(stage):
    fake = stage.build / "fake"
    script = f"""
first = ctypes.CDLL("{fake}/libcublas.so.0", ctypes.RTLD_LOCAL)
second = ctypes.CDLL("{fake}/other/libcublas.so.1", ctypes.RTLD_GLOBAL)
def status(library):
    function, name = library.cublasSgemm_v2, (ctypes.c_char_p * 4)()
    ctypes.CDLL(None).dladdr(function, name)
    assert name[0].endswith(b"libsluice.so")
    return function(None, 0, 0, 8, 8, 8, None, None, 8, None, 8, None, None, 1)
assert [status(one) for one in (first, second, first)] == [7, 42, 7]
"""
    stage.python(script).finish()
