"""Whole runs: resuming, signals, damage and disks."""

import json
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch

import loopfold
from loopfold import LoopfoldError
from loopfold.language.objective import NextToken
from loopfold.training.checkpoints import Checkpoints
from loopfold.training.run_folder import locked
from tests.support import TINY, contents, flags, logged

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


@pytest.fixture
def train(book, tmp_path):
    defaults = TINY | {"data": book, "out": tmp_path / "run", "steps": 60}
    return lambda **options: loopfold.train_lm(**defaults | options)


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def weights(run):
    return (run / "model.safetensors").read_bytes()


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def losses(run):
    return [(entry["step"], entry.get("loss", entry.get("valid_loss"))) for entry in metrics(run)]


def checkpoints(run):
    return sorted((run / "checkpoints").glob("*.pt"))


def started(book, out):
    """The command behind the `with_penalty` fixture, once it has saved something new."""
    before = checkpoints(out)
    options = flags(data=book, out=out, steps=60, **TINY)
    command = [sys.executable, "-m", "loopfold", "train", "lm", *options]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while checkpoints(out) == before and process.poll() is None:
        time.sleep(0.002)
    return process


def test_a_run_learns_and_keeps_two_checkpoints_and_its_best(trained):
    scores = [m["valid_bits_per_byte"] for m in metrics(trained) if "valid_loss" in m]
    assert len(scores) == 10 and scores[-1] < scores[0] / 3
    assert [path.name for path in checkpoints(trained)] == [
        "step-000000054.pt",
        "step-000000060.pt",
    ]
    best = loopfold.evaluate(trained / "checkpoints" / "best", data=trained / "tokens")
    assert best["bits_per_byte"] == pytest.approx(min(scores), rel=1e-3)


def test_a_finished_run_is_left_as_it_is(train, copy):
    before = contents(copy)
    assert train()["steps"] == train(steps=10)["steps"] == 60
    assert contents(copy) == before


def test_a_longer_budget_and_a_smaller_micro_batch_continue_it(train, copy):
    before = losses(copy)
    assert train(steps=64, micro_batch=2, recompute=True)["tokens"] == 64 * 4 * 32
    assert losses(copy)[: len(before)] == before


def test_minutes_count_across_resumes_and_the_derived_width_is_kept(train):
    first = train(steps=None, minutes=0.01, width=None)
    assert train(steps=None, minutes=first["seconds"] / 61, width=None) == first
    second = train(steps=None, minutes=(first["seconds"] + 0.01) / 60, width=None)
    assert first["seconds"] >= 0.6 and second["width"] == first["width"]
    assert first["steps"] < second["steps"] <= first["steps"] + 10


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"layout": "1-1x3e/2-1"}, "layout"),
        ({"width": 48}, "width"),
        ({"seed": 1}, "seed"),
        ({"learning_rate": 0.5}, "learning_rate"),
        ({"experts": 7}, "experts"),
        ({"vocab_size": 280}, "vocab_size"),
        ({"data": __file__}, "data"),
    ],
)
def test_another_setting_is_refused_by_name(change, name, train, copy):
    before = contents(copy)
    with pytest.raises(LoopfoldError, match=f"another .*{name} "):
        train(steps=99, **change)
    assert contents(copy) == before


def test_a_model_that_is_not_a_run_is_never_overwritten(train, trained, tmp_path):
    loopfold.save(loopfold.load(trained), tmp_path / "run")
    with pytest.raises(LoopfoldError, match="would be overwritten"):
        train()


def test_a_folder_in_use_is_refused(train, tmp_path):
    with locked(tmp_path / "run"), pytest.raises(LoopfoldError, match="in use"):
        train()


def test_a_model_too_large_for_memory_is_refused_before_anything_is_written(train, tmp_path):
    with pytest.raises(LoopfoldError, match="GB"):
        train(layout="1000e", width=16384)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("damage", ["cut", "flip"])
def test_a_damaged_checkpoint_falls_back(damage, train, trained, tmp_path, fail_at_step, caplog):
    with fail_at_step(20):
        train()
    newest = checkpoints(tmp_path / "run")[-1]
    data = bytearray(newest.read_bytes())
    middle = len(data) // 2
    data[middle : None if damage == "cut" else middle + 300] = b"\xff" * 300
    newest.write_bytes(data)
    train()
    assert f"{newest} is damaged" in caplog.text
    assert weights(tmp_path / "run") == weights(trained)
    assert losses(tmp_path / "run") == losses(trained)


def test_with_no_whole_checkpoint_the_model_is_kept(train, copy, trained):
    for path in checkpoints(copy):
        path.write_bytes(b"")
    with pytest.raises(LoopfoldError, match="every checkpoint"):
        train(steps=70)
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(LoopfoldError, match="no checkpoint"):
        train(steps=70)
    assert weights(copy) == weights(trained)
    assert train()["steps"] == 60


@pytest.mark.parametrize(
    "damage", [{"settings": []}, {"result": {"steps": "60"}}, {"result": 3}, {"store": 1}], ids=str
)
def test_a_record_that_was_edited_wrongly_is_named(damage, train, copy):
    path = copy / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    for command in train, lambda: loopfold.evaluate(copy):
        with pytest.raises(LoopfoldError, match=r"run\.json is damaged"):
            command()


def test_a_deleted_model_comes_back_from_the_checkpoint(train, copy, trained):
    (copy / "model.safetensors").unlink()
    train()
    assert weights(copy) == weights(trained)


def test_a_loss_that_is_not_finite_ends_the_run_and_keeps_its_checkpoint(train, copy, monkeypatch):
    forward, before = NextToken.forward, weights(copy)

    def diverging(self, batch):
        loss = forward(self, batch)
        return replace(loss, total=loss.total * torch.inf)

    monkeypatch.setattr(NextToken, "forward", diverging)
    with pytest.raises(LoopfoldError, match=r"stopped being finite.*step 60 is kept"):
        train(steps=70)
    assert weights(copy) == before and checkpoints(copy)[-1].name == "step-000000060.pt"


@posix
@pytest.mark.parametrize("limit", [5_000, 100_000, 300_000], ids=["tokens", "model", "checkpoint"])
def test_a_full_disk_gets_a_message_and_loses_nothing(limit, train, trained, tmp_path):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        with pytest.raises(LoopfoldError, match=r"cannot write .*free some disk space"):
            train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(tmp_path.rglob("*.partial"))
    train()
    assert weights(tmp_path / "run") == weights(trained)


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_saves_first(name, train, book, trained, tmp_path):
    process, number = started(book, tmp_path / "run"), getattr(signal, name)
    process.send_signal(number)
    message = process.communicate()[1]
    step = int(checkpoints(tmp_path / "run")[-1].stem.removeprefix("step-"))
    assert process.returncode == 128 + number and f"saved at step {step}." in message
    train()
    assert weights(tmp_path / "run") == weights(trained)


@posix
def test_kills_at_any_moment_change_nothing(train, book, trained, tmp_path):
    rng = random.Random(0)
    for _ in range(2):
        process = started(book, tmp_path / "run")
        time.sleep(rng.random() * 0.1)
        process.kill()
        process.communicate()
    train()
    assert weights(tmp_path / "run") == weights(trained)
    assert losses(tmp_path / "run") == losses(trained)


def test_a_token_store_of_other_text_is_never_overwritten(train, book, tmp_path):
    loopfold.prepare(data=book, out=tmp_path / "run" / "tokens", tokenizer="bytes")
    before = contents(tmp_path)
    with pytest.raises(LoopfoldError, match="prepared with another tokenizer"):
        train()
    assert contents(tmp_path) == before
    (tmp_path / "run" / "tokens" / "store.json").unlink()
    with pytest.raises(LoopfoldError, match="would be overwritten"):
        train()


def test_a_short_run_still_decays_its_learning_rate(train, tmp_path):
    train(steps=8, warmup_steps=20, log_every=1)
    rates = [m["learning_rate"] for m in metrics(tmp_path / "run") if "learning_rate" in m]
    assert max(rates) == 0.01 and rates[-1] < 0.0025


def test_a_large_model_is_validated_every_tenth_and_saved_only_when_that_is_cheap(
    train, trained, tmp_path, monkeypatch
):
    monkeypatch.setattr("loopfold.training.loop.SAVED_WEIGHTS_A_SECOND", 1)
    with mock.patch.object(
        Checkpoints, "save", autospec=True, side_effect=Checkpoints.save
    ) as saves:
        train()
    assert [call.args[1] for call in saves.call_args_list] == [60]
    assert logged(tmp_path / "run", "valid_loss") == logged(trained, "valid_loss")
