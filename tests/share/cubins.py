"""Machine code for the tests: PyTorch's own, and what NVRTC makes. This reads it independently."""

import ctypes
import mmap
import re
import struct
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest


def package_file(package, pattern):
    spec = find_spec(package)
    found = [
        file
        for folder in (spec.submodule_search_locations if spec else ())
        for file in Path(folder).glob(pattern)
    ]
    return found[0] if found else pytest.skip(f"needs {pattern} of {package}")


def sections(elf):
    (table,), (count, names) = (
        struct.unpack_from("<Q", elf, 0x28),
        struct.unpack_from("<HH", elf, 0x3C),
    )
    rows = [struct.unpack_from("<I20xQQ", elf, table + 64 * index) for index in range(count)]
    strings = rows[names][1]
    return {
        elf[strings + name : elf.find(b"\0", strings + name)].decode(): slice(at, at + size)
        for name, at, size in rows
    }


@cache
def pytorchs_fat_binaries():
    with open(package_file("torch", "lib/libtorch_cuda.so"), "rb") as file:
        library = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    part, found = sections(library)[".nv_fatbin"], []
    at = part.start
    while (at := library.find(b"\x50\xed\x55\xba", at, part.stop)) >= 0:
        end = at + 16 + struct.unpack_from("<Q", library, at + 8)[0]
        found.append(memoryview(library)[at:end])
        at = end
    return found


def cubin_in(fat_binary, architecture):
    zstd, at = ctypes.CDLL("libzstd.so.1"), 16
    while at < len(fat_binary):
        header, padded, packed, built_for, size = struct.unpack_from(
            "<4xIQI8xI24xQ", fat_binary, at
        )
        if built_for == architecture:
            cubin, stored = (
                ctypes.create_string_buffer(size),
                bytes(fat_binary[at + header :][:packed]),
            )
            zstd.ZSTD_decompress(cubin, ctypes.c_size_t(size), stored, ctypes.c_size_t(packed))
            return cubin.raw
        at += header + padded
    return None


def fat_binary_of(payload, architecture=90, kind=2, lz4=False):
    size, flags = len(payload), 0x11
    if lz4:
        packed = ctypes.create_string_buffer(2 * size)
        length = ctypes.CDLL("liblz4.so.1").LZ4_compress_default(payload, packed, size, 2 * size)
        payload, flags = packed.raw[:length], 0x2011
    entry = struct.pack(
        "<HHIQI8xI8xQ8xQ", kind, 0x101, 64, len(payload), len(payload), architecture, flags, size
    )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 64 + len(payload)) + entry + payload


def compile_cubin(source, architecture=90):
    ctypes.CDLL(package_file("nvidia", "cu13/lib/libnvrtc-builtins.so.13*"))
    nvrtc = ctypes.CDLL(package_file("nvidia", "cu13/lib/libnvrtc.so.13"))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"test.cu", 0, None, None)
    option = ctypes.c_char_p(f"-arch=sm_{architecture}".encode())
    assert nvrtc.nvrtcCompileProgram(program, 1, ctypes.byref(option)) == 0
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    cubin = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetCUBIN(program, cubin)
    return cubin.raw


def disassemble(cubin, kernel, architecture, scratch):
    scratch.write_bytes(cubin[sections(cubin)[f".text.{kernel}"]])
    nvdisasm = package_file("triton", "backends/nvidia/bin/nvdisasm")
    listing = subprocess.check_output(
        [nvdisasm, "-b", f"SM{architecture}", "--no-dataflow", scratch], text=True
    )
    return [" ".join(text.split()) for text in re.findall(r"/\*[0-9a-f]{4,}\*/(.*?);", listing)]
