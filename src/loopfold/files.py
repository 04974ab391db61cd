"""Writes that happen whole or not at all, and the reading of small JSON files."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from loopfold.errors import LoopfoldError, first_line, require

FORMAT_VERSION = 1
MAX_JSON_BYTES = 64 << 20


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write into a message."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "free some disk space and run the command again" if full else "check the path"
        raise LoopfoldError(f"cannot write {path}: {first_line(error)}; {remedy}") from None


def make_folder(path: Path) -> None:
    require(not path.is_file(), f"{path} is a file; name a folder to write to")
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a file to write, which replaces `path` once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_bytes(text.encode())


def write_record(path: Path, data: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **data}, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is over {MAX_JSON_BYTES >> 20} MiB")
        return json.loads(path.read_bytes())  # from bytes, json finds the encoding itself
    except (OSError, ValueError, RecursionError) as error:
        raise LoopfoldError(f"cannot read {path}: {first_line(error)}; restore it") from None


def read_record(path: Path) -> dict[str, Any]:
    """What `write_record` was given."""
    return versioned(read_json(path), path)


def versioned(data: Any, path: Path) -> dict[str, Any]:
    """A record from the file `path`, less its version."""
    version = data.get("format_version") if isinstance(data, dict) else None
    require(isinstance(version, int), f"{path} has no format_version, so it is not loopfold's")
    require(
        version == FORMAT_VERSION,
        f"{path} has format version {version}, not {FORMAT_VERSION}; upgrade loopfold",
    )
    return {key: value for key, value in data.items() if key != "format_version"}
