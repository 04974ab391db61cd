"""Imports the code that a user names on the command line. No stored file ever names any."""

import hashlib
import importlib
import runpy
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from loopfold.errors import LoopfoldError, first_line, require, suggest

OWN_PARTS: dict[str, tuple[type, type]] = {}  # by kind: a registered config and its module
PLUGINS: dict[str, Path] = {}  # those imported so far, by the names of their modules


def resolve_task(
    task: str | Callable[..., Any], built_in: Collection[str], noun: str = "task"
) -> tuple[str, Callable[..., Any] | None]:
    """Returns the name of a --task, and its function unless it is one of the `built_in` names."""
    if callable(task) or ":" in task:
        function = task if callable(task) else _imported_task(task, noun)
        return f"custom:{getattr(function, '__name__', type(function).__name__)}", function
    name = task.strip().lower().replace("_", "-")
    require(
        name in built_in,
        f"unknown {noun} {task!r}; {suggest(name, built_in)}".removesuffix("?")
        + ", or name your own as FILE.py:FUNCTION",
    )
    return name, None


def _imported_task(place: str, noun: str) -> Callable[..., Any]:
    """Imports a function that is named as `file.py:name` or `module:name`."""
    source, _, name = place.rpartition(":")
    is_file = source.endswith(".py")
    require(not is_file or Path(source).is_file(), f"{source} does not exist; check the path")
    with _importing(f"the {noun} from", source, Path(source).parent if is_file else Path()):
        names = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    require(callable(names.get(name)), f"{source} has no function named {name!r}")
    return names[name]


def import_plugin(path: Path) -> None:
    """Runs a file that registers parts, unless this process has run it already."""
    require(path.is_file(), f"the plugin {path} is no file; check the path")
    name = f"loopfold_plugin_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]}"
    sources = (
        getattr(sys.modules.get(c.__module__), "__file__", "") for c, _ in OWN_PARTS.values()
    )
    if name in PLUGINS or any(Path(source or "").resolve() == path.resolve() for source in sources):
        return
    before = dict(OWN_PARTS)
    module = sys.modules[name] = ModuleType(name)  # dataclasses look their module up by name
    module.__file__ = str(path.resolve())
    try:
        with _importing("the plugin", str(path), path.parent):
            SourceFileLoader(name, module.__file__).exec_module(module)
        for kind, (old, _) in before.items():  # a plugin runs once, so it could not take it back
            require(
                old.__module__ not in PLUGINS or OWN_PARTS[kind][0] is old,
                f"{path}: the kind {kind!r} is registered already, by {old.__name__} in another "
                "plugin; choose another name",
            )
    except LoopfoldError:
        OWN_PARTS.clear()  # so that the mended file starts afresh
        OWN_PARTS.update(before)
        raise
    PLUGINS[name] = path.resolve()


@contextmanager
def _importing(what: str, source: str, folder: Path) -> Iterator[None]:
    sys.path.insert(0, entry := str(folder.resolve()))  # as `python FILE` and `python -m` would
    try:
        yield
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        frames = traceback.extract_tb(error.__traceback__)
        own = [f.lineno for f in frames if Path(f.filename).resolve() == Path(source).resolve()]
        where = f", line {own[-1]}" if own else ""
        reason = "it exits" if isinstance(error, SystemExit) else first_line(error)
        raise LoopfoldError(f"cannot import {what} {source!r}{where}: {reason}") from error
    finally:
        sys.path.remove(entry)
