"""Writes files whole or not at all, and reads small JSON files."""

import errno
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from loopfold.errors import LoopfoldError, first_line, require

FORMAT_VERSION = 1
MAX_JSON_BYTES = 64 << 20
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into a message with a remedy."""
    try:
        yield
    except BrokenPipeError:
        raise  # the reader has had enough, which is no fault
    except OSError as error:
        full = error.errno in DISK_FULL
        remedy = "free some disk space and run the command again" if full else "check the path"
        raise LoopfoldError(f"cannot write {path}: {first_line(error)}; {remedy}") from None


def make_folder(path: Path) -> None:
    """Creates a folder and its parents, unless it exists."""
    require(not path.is_file(), f"{path} is a file; name a folder to write to")
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)


@contextmanager
def atomic(path: Path, through_links: bool = True) -> Iterator[Path]:
    """Yields a file to write, which takes the place and permissions of `path` once it is whole.

    A pipe or a device is written directly. If `path` is a link, `through_links` replaces its
    target, and otherwise the link itself. A model's own files need the latter, since a link in the
    hub's cache leads to a file that another model may share.
    """
    with writing(path):
        old = path.stat() if path.exists() else None
        if old and not stat.S_ISREG(old.st_mode):
            yield path
            return
        if old and through_links and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, "it is read-only")
        target = Path(os.path.realpath(path)) if through_links else path
        partial = target.with_name(f".{target.name[:40]}.{uuid.uuid4().hex[:12]}.partial")
        partial.touch(0o600 if old else 0o666, exist_ok=False)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            if old and through_links and old.st_nlink != 1:  # a rename would miss its other names
                shutil.copyfile(partial, path)
                return
            if old:
                take_permissions(partial, old)
            partial.replace(target)
        finally:
            with suppress(OSError):
                partial.unlink()


def take_permissions(path: Path, old: os.stat_result) -> None:
    """Gives `path` the owner and mode in `old`, as far as the system allows.

    Only root can give a file away, and FAT has no modes.
    """
    for owner in (-1, old.st_uid) if os.name == "posix" else ():
        with suppress(OSError):
            os.chown(path, owner, old.st_gid)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(old.st_mode))


def remove_partials(folder: Path, *names: str) -> None:
    """Removes what a killed process left of the named files. The caller holds the folder's lock."""
    with writing(folder):
        for name in names:
            for path in folder.glob(f".{name}*.partial"):
                path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Writes a file as UTF-8, whole or not at all."""
    with atomic(path, through_links=False) as partial:
        partial.write_bytes(text.encode())


def write_record(path: Path, data: dict[str, Any]) -> None:
    """Writes a dict as JSON, with the format's version."""
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **data}, indent=2) + "\n")


def read_json(path: Path) -> Any:
    """Returns the content of a JSON file of at most 64 MiB."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is over {MAX_JSON_BYTES >> 20} MiB")
        return json.loads(path.read_bytes())  # from bytes, json finds the encoding itself
    except (OSError, ValueError, RecursionError) as error:
        raise LoopfoldError(f"cannot read {path}: {first_line(error)}; restore it") from None


def read_record(path: Path) -> dict[str, Any]:
    """Returns what `write_record` wrote."""
    return versioned(read_json(path), path)


def versioned(data: Any, path: Path) -> dict[str, Any]:
    """Checks the version of a record from the file `path`, and returns the rest of it."""
    version = data.get("format_version") if isinstance(data, dict) else None
    require(isinstance(version, int), f"{path} has no format_version, so it is not loopfold's")
    require(
        version == FORMAT_VERSION,
        f"{path} has format version {version}, not {FORMAT_VERSION}; upgrade loopfold",
    )
    return {key: value for key, value in data.items() if key != "format_version"}
