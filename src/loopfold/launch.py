"""The process itself: its rank under a launcher such as torchrun, and its allocator."""

import ctypes
import os
import platform


def launched_rank() -> int | None:
    """Returns this process's rank, or None if no launcher started it."""
    launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return int(os.environ["RANK"]) if launched else None


def on_this_host() -> tuple[int, int]:
    """Returns the local rank and the local world size."""
    return int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def keep_freed_memory() -> None:
    """Stops glibc from handing memory back after every step, only to fault it in again.

    It cannot be undone, so it is only for processes of our own.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # mallopt's names for them
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)
