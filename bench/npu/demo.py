"""Compiles a small transformer for the NPU and simulates it, as a user would."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

from bench.npu.networks import cosine, encoder, reference_outputs

FOLDER = Path("build/demo/npu")


def sluice(arguments: str) -> None:
    print(f"\n$ sluice {arguments}", flush=True)
    subprocess.run([sys.executable, "-m", "sluice", *arguments.split()], cwd=FOLDER, check=True)


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    model = encoder(tokens=128, width=256, heads=4, blocks=2)
    x, *samples = np.random.default_rng(0).standard_normal((9, 1, 128, 256), np.float32)
    onnx.save(model, FOLDER / "model.onnx")
    np.save(FOLDER / "x.npy", x)
    np.save(FOLDER / "samples.npy", samples)

    print(f"Two transformer blocks on the `edge` NPU at W8A8, in {FOLDER}")
    sluice("compile model.onnx --target npu -o compiled --calibrate x=samples.npy --dump")
    sluice("simulate compiled --input x=x.npy --output out --trace trace.json --report report.html")
    similarity = cosine(np.load(FOLDER / "out/y.npy"), reference_outputs(model, {"x": x})["y"])
    print(f"\nThe simulated output has cosine {similarity:.4f} with onnxruntime's.")
    print(f"Open {FOLDER / 'report.html'} in a browser.")


if __name__ == "__main__":
    main()
