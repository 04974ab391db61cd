"""A folder has one writer, and is written whole or not at all."""

import errno
import itertools
import shutil
from pathlib import Path
from unittest import mock

import pytest

import loopfold
from loopfold import LoopfoldError
from loopfold.folders import exclusive
from loopfold.language.convert import Conversion
from tests.support import TINY

SIDE_FILES = {
    "tokenizer.model": "pieces",
    "tokenizer_config.json": '{"chat_template": "{{ messages }}"}',
    "generation_config.json": "{}",
    "modules.json": '[{"path": "1_Pooling"}]',
    "1_Pooling/config.json": "{}",
}


def held(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def bare():
    return loopfold.LanguageModel(loopfold.ModelConfig(layout="1", width=8, vocab_size=9))


def add(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def writers(trained):
    return {
        "save": lambda out: loopfold.save(loopfold.load(trained), out),
        "export": lambda out: loopfold.export(trained, out=out),
        "convert": lambda out: loopfold.train_lm(init=trained, steps=0, out=out),
    }


@pytest.mark.parametrize("name", ["save", "export"])
def test_a_second_model_inherits_nothing_and_other_files_stay(name, writers, tmp_path):
    second, out, new = tmp_path / "second", tmp_path / "out", tmp_path / "new"
    loopfold.save(model := bare(), second)
    writers[name](out)
    own = {"notes.txt": "mine", "2_Results/table.csv": "a,b"}
    add(out, SIDE_FILES | own)
    for folder in out, new:
        loopfold.save(model, folder) if name == "save" else loopfold.export(second, out=folder)
    add(new, own)
    assert held(out) == held(new) and loopfold.load(out).tokenizer_json is None


def test_a_tokenizer_of_no_model_is_neither_inherited_nor_removed(tmp_path):
    add(tmp_path, {"tokenizer.json": "mine"})
    with pytest.raises(LoopfoldError, match=r"tokenizer\.json of no model"):
        loopfold.save(bare(), tmp_path)
    assert held(tmp_path) == {"tokenizer.json": b"mine"}


@pytest.mark.parametrize("name", ["save", "export", "convert"])
def test_a_folder_in_use_is_refused(name, writers, tmp_path):
    with exclusive(tmp_path), pytest.raises(LoopfoldError, match="in use"):
        writers[name](tmp_path)
    assert not held(tmp_path)


def test_of_two_conversions_into_one_folder_one_is_refused(writers, tmp_path):
    build = Conversion.model

    def overtaken(self, config):
        with pytest.raises(LoopfoldError, match="in use"):
            writers["convert"](tmp_path)
        return build(self, config)

    with mock.patch.object(Conversion, "model", overtaken):
        writers["convert"](tmp_path)
    with pytest.raises(LoopfoldError, match="would be overwritten"):
        writers["convert"](tmp_path)


@pytest.mark.parametrize("name", ["save", "export", "convert"])
def test_a_kill_at_any_rename_leaves_the_folder_as_it_was(name, writers, tmp_path):
    out, rename, left = tmp_path / "out", Path.replace, []
    out.mkdir()
    if name == "save":
        loopfold.save(bare(), out)
    before = held(out)

    def copying(self, target):
        """A copy is what a kill at this moment would leave."""
        left.append(shutil.copytree(out, tmp_path / str(len(left))))
        return rename(self, target)

    with mock.patch.object(Path, "replace", copying):
        writers[name](out)
    assert len(left) > 4
    if before:
        assert loopfold.load(left[-1]).config.width == 8
    writers[name](last := left.pop())
    assert held(last) == held(out)
    for folder in left:
        with exclusive(folder):
            pass
        assert held(folder) == before


def test_a_full_disk_at_any_rename_keeps_the_earlier_model(trained, tmp_path):
    loopfold.save(bare(), tmp_path)
    add(tmp_path, SIDE_FILES)
    before, model, rename = held(tmp_path), loopfold.load(trained), Path.replace
    for failing in range(12):
        calls = itertools.count(-failing)

        def filling(self, target, calls=calls):
            if next(calls) == 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return rename(self, target)

        refused = pytest.raises(LoopfoldError, match="free some disk space")
        with mock.patch.object(Path, "replace", filling), refused as caught:
            loopfold.save(model, tmp_path)
        assert held(tmp_path) == before and ".writing/new" not in str(caught.value)


def test_a_run_that_died_before_its_first_record_starts_again(book, tmp_path):
    options = TINY | {"data": book, "out": tmp_path / "run", "steps": 1}
    killed = mock.patch("loopfold.training.run_folder.write_record", side_effect=SystemExit)
    with killed, pytest.raises(SystemExit):
        loopfold.train_lm(**options)
    assert loopfold.train_lm(**options)["steps"] == 1
