"""What torchrun, or a launcher like it, tells a process about its place."""

import os


def launched_rank() -> int | None:
    """This process's rank, or None if no launcher started it."""
    launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return int(os.environ["RANK"]) if launched else None


def on_this_host() -> tuple[int, int]:
    """The local rank and the local world size."""
    return int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
