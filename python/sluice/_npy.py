"""The NPU's tensors cross to C++ as the bytes of .npy files."""

import io
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike


def as_npy_files(arrays: Mapping[str, ArrayLike]) -> dict[str, bytes]:
    files = {name: io.BytesIO() for name in arrays}
    for name, file in files.items():
        np.save(file, arrays[name], allow_pickle=False)
    return {name: file.getvalue() for name, file in files.items()}
