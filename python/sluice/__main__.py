"""Hands over to the native `sluice` program."""

import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path


def main() -> None:
    extension = find_spec("sluice._native")
    assert extension and extension.origin
    program = Path(extension.origin).parent / "bin" / "sluice"
    # Python ignores these, and the command of `sluice run` would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(program, [str(program), *sys.argv[1:]])


if __name__ == "__main__":
    main()
