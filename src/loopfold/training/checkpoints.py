"""The files that a run resumes from. Under torchrun each is a folder."""

import logging
import re
import shutil
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from loopfold.errors import LoopfoldError, require
from loopfold.files import FORMAT_VERSION, atomic, make_folder, writing
from loopfold.training.distributed import checkpoint
from loopfold.training.distributed.group import world

log = logging.getLogger(__name__)

KEPT = 2

LocalCopy = Callable[[Tensor], Tensor]  # gives what this process holds of a tensor


class Checkpoints:
    """The checkpoints in a folder, of which the two newest are kept."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, step: int, state: dict[str, Any]) -> None:
        world().on_rank_zero(partial(make_folder, self.folder))
        path, state = self.folder / f"step-{step:09d}", {"format_version": FORMAT_VERSION, **state}
        if world().is_distributed:
            checkpoint.write(path, state, _write)
        else:
            _write(path.with_suffix(".pt"), state)
        twin = path.with_suffix(".pt") if world().is_distributed else path
        world().on_rank_zero(lambda: self._remove_old(twin))

    def load(self, local_copy: LocalCopy) -> dict[str, Any] | None:
        """Returns the newest whole checkpoint. Damaged ones are set aside, never deleted."""
        damaged: list[Path] = []
        for path in world().on_rank_zero(self._newest_first):
            is_folder = path.suffix != ".pt"
            state = _read(path / checkpoint.OUTLINE if is_folder else path)
            require(
                state is None or state["format_version"] == FORMAT_VERSION,
                f"{path} was written by a newer loopfold; upgrade to resume from it",
            )
            is_whole = not world().all_reduce_max(state is None)[0]
            if state and is_whole and is_folder:
                is_whole = checkpoint.is_whole(path, state)
            if not (state and is_whole):
                damaged.append(path)
                continue
            world().on_rank_zero(partial(_set_aside, damaged, path))
            state = tree_map_only(Tensor, local_copy, state)
            if is_folder:
                checkpoint.fill(path, state)
            return state
        if damaged:
            raise LoopfoldError(
                f"every checkpoint in {self.folder} is damaged; restore one, or use another --out"
            )
        return None

    def _newest_first(self) -> list[Path]:
        paths = self.folder.glob("step-*")
        return sorted((p for p in paths if re.fullmatch(r"step-\d+(\.pt)?", p.name)), reverse=True)

    def _remove_old(self, twin: Path) -> None:
        """Removes old checkpoints, and the `twin` of this step in the other form."""
        with writing(self.folder):
            _remove(twin)
            for old in [*self._newest_first()[KEPT:], *self.folder.glob(".*.partial")]:
                _remove(old)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _set_aside(damaged: list[Path], whole: Path) -> None:
    for bad in damaged:
        log.warning("%s is damaged, so the run resumes from %s.", bad, whole.name)
        with writing(bad):
            _remove(bad.with_suffix(".damaged"))
            bad.replace(bad.with_suffix(".damaged"))


def _write(path: Path, state: dict[str, Any]) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch hides a failed write behind its own error
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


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
