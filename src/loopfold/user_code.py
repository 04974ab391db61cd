"""Finds a function that a user names on the command line."""

import importlib
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loopfold.errors import LoopfoldError, first_line, require


def imported_task(place: str) -> Callable[..., Any]:
    """`place` is `file.py:name` or `module:name`."""
    source, _, name = place.rpartition(":")
    is_file = source.endswith(".py")
    require(not is_file or Path(source).is_file(), f"{source} does not exist; check the path")
    folder = str(Path(source).parent.resolve() if is_file else Path.cwd())
    sys.path.insert(0, folder)  # as `python FILE` and `python -m MODULE` would
    try:
        names = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    except Exception as error:  # the user's code may raise anything
        reason = first_line(error)
        raise LoopfoldError(f"cannot import the task from {source!r}: {reason}") from error
    finally:
        sys.path.remove(folder)
    require(callable(names.get(name)), f"{source} has no function named {name!r}")
    return names[name]
