"""Locks a folder, and writes several of its files all together or not at all.

New files are written to a hidden folder and then moved into place, while those that they replace
are set aside. A journal names the new files for as long as they move, so whoever comes next can
undo a write that was killed.
"""

import json
import os
import shutil
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from loopfold.errors import LoopfoldError, require
from loopfold.files import make_folder, read_json, take_permissions, write_text, writing

LOCK = ".lock"
WORK, NEW, OLD, JOURNAL = ".writing", "new", "old", "moving.json"
# A folder without this file opens as no model, so it is the first to leave and the last to come.
CONFIG = "config.json"
METRICS, PROBE = "metrics.jsonl", "probe.json"  # what a run measures, and its report shows
MOST_COMPARED_BYTES = 32 << 20


class InUse(LoopfoldError):
    """Another writer holds the folder's lock."""


@contextmanager
def exclusive(folder: Path, wait: float = 0) -> Iterator[None]:
    """Holds the folder's lock. The system drops it when its process dies, so none is ever stale."""
    from filelock import FileLock, Timeout  # slow to import, and loading a model does not need it

    lock, is_new = FileLock(folder / LOCK, timeout=wait), not folder.exists()
    make_folder(folder)
    with writing(folder):
        try:
            lock.acquire()
        except Timeout:
            raise InUse(
                f"{folder} is in use by another loopfold process; wait for it, or use another --out"
            ) from None
    try:
        undo_unfinished(folder)
        yield
    finally:
        with suppress(OSError):  # filelock notices a lock file that is gone, and makes another
            (folder / LOCK).unlink()
        lock.release()
        with suppress(OSError):
            if is_new:  # a refusal leaves no empty folder behind
                folder.rmdir()


@contextmanager
def staged(folder: Path, stale: Collection[str] = ()) -> Iterator[Path]:
    """Yields an empty folder, whose entries then replace those of `folder` all together.

    The entries named in `stale` are removed with them. The caller must hold the lock.
    """
    make_folder(folder)
    undo_unfinished(folder)
    work = folder / WORK
    try:
        with writing(folder):
            work.mkdir(0o700)  # the files may be about to take stricter permissions
            (work / NEW).mkdir()
            yield work / NEW
            _move_in(folder, stale)
    except LoopfoldError as error:
        error.args = (str(error).replace(str(work / NEW), str(folder)),)
        raise
    finally:
        undo_unfinished(folder)


def _move_in(folder: Path, stale: Collection[str]) -> None:
    work = folder / WORK
    new, old = work / NEW, work / OLD
    written = sorted(path.name for path in new.iterdir())
    coming = [name for name in written if not _is_same(new / name, folder / name)]
    going = [name for name in stale if name not in written and os.path.lexists(folder / name)]
    for name in coming:
        require(
            (new / name).is_dir() or not (folder / name).is_dir(),
            f"{folder / name} is a folder, where a file belongs; move it, or write elsewhere",
        )
        _finish(new / name, folder / name)
    if len(coming) == 1 and not going and (new / coming[0]).is_file():
        (new / coming[0]).replace(folder / coming[0])  # one rename is whole by itself
        return
    if CONFIG in written and CONFIG not in coming:
        _finish(new / CONFIG, folder / CONFIG)
        coming.append(CONFIG)
    old.mkdir()
    write_text(work / JOURNAL, json.dumps(coming))
    for name in sorted([*coming, *going], key=CONFIG.__ne__):
        if os.path.lexists(folder / name):
            (folder / name).replace(old / name)
    for name in sorted(coming, key=CONFIG.__eq__):
        (new / name).replace(folder / name)
    (work / JOURNAL).unlink()


def _is_same(new: Path, old: Path) -> bool:
    if not (new.is_file() and old.is_file()) or old.is_symlink():
        return False
    is_alike = new.stat().st_size == old.stat().st_size <= MOST_COMPARED_BYTES
    return is_alike and new.read_bytes() == old.read_bytes()


def _finish(new: Path, old: Path) -> None:
    """Flushes `new` to the disk, and gives it the permissions of the file that it replaces."""
    for path in filter(Path.is_file, [new, *new.rglob("*")] if new.is_dir() else [new]):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    if new.is_file() and old.is_file():
        take_permissions(new, old.stat())


def undo_unfinished(folder: Path) -> None:
    """Leaves the folder as it was before any write that did not end. The caller holds the lock."""
    work = folder / WORK
    if not (os.path.lexists(work) and stat.S_ISDIR(work.lstat().st_mode)):
        return
    with writing(folder):
        if (work / JOURNAL).exists():
            new, coming = work / NEW, read_json(work / JOURNAL)
            placed = [path for path in folder.iterdir() if path.name in coming]
            for path in sorted(placed, key=lambda path: path.name != CONFIG):
                if not (new / path.name).exists():
                    path.replace(new / path.name)
            for path in sorted((work / OLD).iterdir(), key=lambda path: path.name == CONFIG):
                path.replace(folder / path.name)
            (work / JOURNAL).unlink()
        shutil.rmtree(work)


def settle(folder: Path) -> None:
    """Lets a reader wait while files are being moved, or undo the move if its writer is dead."""
    while os.path.lexists(folder / WORK / JOURNAL):
        try:
            with exclusive(folder):
                return
        except InUse:
            time.sleep(0.02)
