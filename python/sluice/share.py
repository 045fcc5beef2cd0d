"""Threads of one process as clients of the GPU scheduler."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from sluice._native import Error, InputError

_PRIORITIES: dict[str | int, int] = {"high": 0, "low": 7, **{level: level for level in range(8)}}


@contextmanager
def client(priority: str | int = "low", name: str | None = None) -> Iterator[None]:
    """Makes the calling thread a client of its own, on a stream of that priority.

    With PyTorch imported, that stream is the thread's current one until the block ends.
    `priority` is "high", "low" or 0 (high) to 7 (low); `name` is what `sluice top` shows.
    """
    if priority not in _PRIORITIES:
        raise InputError(f"client: priority is 'high', 'low' or 0 to 7, not {priority!r}")
    library = ctypes.CDLL(None)
    if not hasattr(library, "sluice_client_begin"):
        raise Error("client: Sluice's library is not preloaded; start Python with `sluice run`")

    library.sluice_last_error.restype = ctypes.c_char_p
    if library.sluice_client_begin(_PRIORITIES[priority], name.encode() if name else None):
        raise Error(f"client: {library.sluice_last_error().decode()}")
    try:
        yield
    finally:
        library.sluice_client_end()
