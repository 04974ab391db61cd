"""A report and a logging service get no held-out text and no folders."""

import json
import shutil
import sys
from unittest import mock

import pytest

import loopfold
from loopfold.report.text import shareable_command, without_folders
from tests.support import FIXTURES, TINY, prose


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("x --data /a/b.txt c/d.txt --layout 1-2/2", "x --data b.txt c/d.txt --layout 1-2/2"),
        ("x '/home/o'\"'\"'neil/my books/' ../../me/out", "x 'my books' out"),
        ('x "C:\\Users\\A B\\c.txt" \\\\host\\share\\d', "x c.txt d"),
        ("x org/model --task ~/own/f.py:task", "x org/model --task f.py:task"),
    ],
)
def test_a_command_keeps_only_base_names(command, shown):
    assert shareable_command(command) == shown


def test_settings_keep_only_base_names():
    settings = {"task": "/a/f.py:g (1)", "model": {"symbols": ["/", "1"], "layout": "2/2"}}
    assert without_folders(settings) == settings | {"task": "f.py:g (1)"}


def test_a_run_on_two_sources_shows_neither_their_text_nor_their_folders(tmp_path, monkeypatch):
    home, wandb = tmp_path / "private home", mock.MagicMock()
    data = [home / name / "text.txt" for name in "ab"]
    valid = [path.with_name("valid.txt") for path in data]
    for seed, path in enumerate(data):
        path.parent.mkdir(parents=True)
        path.write_text(prose(40, seed), "utf-8")
        valid[seed].write_text(f"QZX{seed} " * 40)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr("loopfold.errors.find_spec", lambda name: True)
    out = home / "run"
    loopfold.train_lm(**TINY, data=data, valid=valid, weights=[1, 1], out=out, steps=2, wandb="p")
    settings = wandb.init.call_args.kwargs
    sent = [settings["name"], settings["config"], wandb.init().log.call_args_list]
    page, probe = ((out / name).read_text("utf-8") for name in ("report.html", "probe.json"))
    for text in page, probe, str(sent):
        assert "QZX" not in text and "private home" not in text
    assert "text.txt (2)" in page and "text.txt (2)" in str(sent) and "<blockquote>" in page


def test_the_held_out_samples_of_a_stored_run_are_not_shown(tmp_path):
    run = shutil.copytree(FIXTURES / "format-1/language", tmp_path / "run")
    assert json.loads((run / "probe.json").read_text())["samples"]
    loopfold.write_report(run)
    assert "<blockquote>" not in (run / "report.html").read_text("utf-8")
