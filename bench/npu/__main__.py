"""Benchmarks of the NPU compiler. Each exits 1 if it misses a target.

speed    cycles over the roofline, DRAM traffic and compile time
exact    whole models with fp32, against onnxruntime
whole    a detector, a U-Net, Whisper and Gemma with fp32, against onnxruntime
quality  pretrained models once quantized (downloads them)
scaling  compile time against the number of layers
systolic each layer's cycles on the systolic presets, against SCALE-Sim (pip install scalesim)
traffic  DRAM traffic of many kinds of layer, over the least possible
billion  compile time and memory for a decoder of a billion parameters
"""

import argparse
import sys
from pathlib import Path

from bench.npu import accuracy, models, speed, systolic, traffic, whole


def main() -> int:
    suites = {
        "speed": lambda: speed.speed(args.models, args.names, args.levels or [1, 2]),
        "exact": lambda: accuracy.exactness(args.models, args.names),
        "whole": lambda: whole.compare(args.models, args.names),
        "quality": lambda: accuracy.quality(args.models, args.names),
        "scaling": speed.scaling,
        "systolic": systolic.compare,
        "traffic": lambda: traffic.survey(args.names),
        "billion": speed.billion,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", nargs="?", choices=suites, default="speed")
    parser.add_argument("names", nargs="*", help="only these models")
    parser.add_argument("-O", dest="levels", type=int, choices=[1, 2], action="append")
    parser.add_argument(
        "--models", type=Path, default=models.DEFAULT_FOLDER, help="where exported models are kept"
    )
    args = parser.parse_args()
    return 0 if suites[args.suite]() else 1


if __name__ == "__main__":
    sys.exit(main())
