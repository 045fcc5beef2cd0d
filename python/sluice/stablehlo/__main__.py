"""For the native program: prints a file as ONNX, or else what is wrong with it, with status 2."""

import sys

from sluice._native import InputError
from sluice.stablehlo import load

try:
    sys.stdout.buffer.write(load(sys.argv[1]))
except InputError as error:
    sys.stdout.buffer.write(str(error).encode(errors="surrogateescape"))
    sys.exit(2)
