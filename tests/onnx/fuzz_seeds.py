"""Writes a first corpus for the fuzzer: python -m tests.onnx.fuzz_seeds FOLDER"""

import sys
from pathlib import Path

import numpy as np
import onnx

from bench.onnx.node_tests import all_cases


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, case in all_cases().items():
        # Short inputs become initializers, so that mutations reach axes, sizes and indices.
        for port, value in zip(case.model.graph.input, case.data_sets[0][0], strict=False):
            if isinstance(value, np.ndarray | np.generic) and value.size <= 8:
                tensor = onnx.numpy_helper.from_array(np.asarray(value), port.name)
                case.model.graph.initializer.append(tensor)
        if case.model.ByteSize() < 4000:
            (folder / name).write_bytes(case.model.SerializeToString())
    for dtype in ("?", ">i2", "<f4"):
        np.save(folder / np.dtype(dtype).name, np.ones((2, 3), dtype, order="F"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
