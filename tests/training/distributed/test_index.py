"""The index of a checkpoint that several processes wrote is read as data."""

import pickle
import warnings
import zlib
from pathlib import Path

import pytest
import torch

from loopfold import LoopfoldError
from loopfold.training import checkpoints
from loopfold.training.distributed import checkpoint


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_an_index_that_would_run_code_counts_as_damaged(tmp_path):
    folders = {step: tmp_path / f"step-{step:09d}" for step in (1, 2)}
    for step, folder in folders.items():
        state = {"format_version": 1, "weight": torch.full([3], step, dtype=torch.bfloat16)}
        with warnings.catch_warnings(action="ignore"):  # that it runs in one process
            checkpoint.write(folder, state, checkpoints._write)

    def spoil(folder):
        (folder / ".metadata").write_bytes(index := pickle.dumps(Touch(tmp_path / "ran")))
        outline = torch.load(folder / checkpoint.OUTLINE)
        outline["files"][".metadata"] = zlib.crc32(index)
        torch.save(outline, folder / checkpoint.OUTLINE)

    def load():
        state = checkpoints.Checkpoints(tmp_path).load(lambda t: torch.empty_like(t, device="cpu"))
        return state["weight"].tolist()

    assert load() == [2, 2, 2]
    spoil(folders[2])
    assert load() == [1, 1, 1]
    spoil(folders[1])
    with pytest.raises(LoopfoldError, match="every checkpoint"):
        load()
    assert not (tmp_path / "ran").exists()
