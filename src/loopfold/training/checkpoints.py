"""The files that a run resumes from."""

import logging
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from loopfold.errors import LoopfoldError, require
from loopfold.files import FORMAT_VERSION, atomic, make_folder, writing

log = logging.getLogger(__name__)

KEPT = 2


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, step: int, state: dict[str, Any]) -> None:
        make_folder(self.folder)
        with atomic(self.folder / f"step-{step:09d}.pt") as partial, partial.open("wb") as file:
            try:
                torch.save({"format_version": FORMAT_VERSION, **state}, file)
            except RuntimeError as error:  # torch hides a failed write behind its own error
                raise (
                    error.__context__ if isinstance(error.__context__, OSError) else error
                ) from None
        with writing(self.folder):
            for old in [*self._newest_first()[KEPT:], *self.folder.glob(".*.partial")]:
                old.unlink()

    def load(self) -> dict[str, Any] | None:
        """The newest one that is whole. Damaged ones are set aside, never deleted."""
        damaged: list[Path] = []
        for path in self._newest_first():
            state = _read(path)
            if state is None:
                damaged.append(path)
                continue
            require(
                state["format_version"] == FORMAT_VERSION,
                f"{path} was written by a newer loopfold; upgrade to resume from it",
            )
            for bad in damaged:
                log.warning("%s is damaged, so the run resumes from %s.", bad, path.name)
                with writing(bad):
                    bad.replace(bad.with_suffix(".damaged"))
            return state
        if damaged:
            raise LoopfoldError(
                f"every checkpoint in {self.folder} is damaged; restore one, or use another --out"
            )
        return None

    def _newest_first(self) -> list[Path]:
        paths = self.folder.glob("step-*.pt")
        return sorted((p for p in paths if re.fullmatch(r"step-\d+", p.stem)), reverse=True)


def _read(path: Path) -> dict[str, Any] | None:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # torch writes checksums but does not check them
                return None
        return torch.load(path, "cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception:  # damage can raise anything
        return None
