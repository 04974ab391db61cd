"""Batch, context, width and rate follow the device and the budget."""

import json
import sys

import pytest
import torch

import loopfold
from loopfold import LoopfoldError
from loopfold.config.sizing import Speed, peak_flops
from loopfold.hardware import Hardware
from loopfold.training.loop import TrainingLoop
from tests.support import logged, python

SLOW_GPU = Speed(1e8, is_gpu=True)
FITTED = "width", "context", "batch_size", "learning_rate"
SMALL = {"layout": "1", "tokenizer": "bytes", "device": "cpu", "save_every": 9}


def stored(run):
    settings = json.loads((run / "run.json").read_text())["settings"]
    return [(settings["model"] | settings["recipe"])[name] for name in FITTED]


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA L40S", 362),
        ("rtx 4090", 165),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_a_gpu_is_known_by_its_name(name, teraflops):
    assert peak_flops(name) == (teraflops and 1e12 * teraflops)


def test_plan_shows_them_and_they_grow_with_the_device_and_the_budget():
    def planned(**options):
        result = loopfold.plan("1-2x4e/2-1", **options)
        return [result[name] for name in FITTED]

    assert planned() == [256, 256, 8, 0.008]
    assert planned(device="cpu", minutes=0.1)[1:] == [256, 8, 0.008]
    small, usual, long = (
        planned(device=gpu, minutes=minutes)
        for gpu, minutes in (("RTX 3090", 2), ("H100", 2), ("H100", 600))
    )
    assert usual[1:3] == [1024, 32] and small[1] < usual[1] and usual[2] < long[2]
    assert small[0] < usual[0] < long[0] and small[3] > usual[3] > long[3]
    assert planned(device="H100", width=64, context=512, minutes=2) == [64, 512, 64, 0.008]
    assert planned(device="H100", minutes=2, processes=3)[2] == 96


@pytest.mark.parametrize(
    ("layout", "options", "said"),
    [
        ("4", {"device": "H900"}, "or name a GPU: B200"),
        ("4", {"minutes": 1, "steps": 5}, "not both"),
        ("4", {"device": "H100", "encoder": True}, "train lm alone"),
        ("moeut-44m", {"device": "H100"}, "the same for any"),
    ],
)
def test_plan_refuses_what_it_cannot_honour(layout, options, said):
    with pytest.raises(LoopfoldError, match=said):
        loopfold.plan(layout, **options)


def test_train_takes_what_plan_shows_and_keeps_it_on_another_device(book, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Hardware, "speed", lambda *_: SLOW_GPU)
        planned = loopfold.plan("1", device="cpu", steps=1, vocab_size=257)
        loopfold.train_lm(data=book, out=tmp_path, steps=1, **SMALL)
    assert stored(tmp_path) == [planned[name] for name in FITTED] == [64, 256, 16, 0.008]
    assert loopfold.train_lm(data=book, out=tmp_path, steps=2, **SMALL)["tokens"] == 2 * 16 * 256
    with pytest.raises(LoopfoldError, match=r"recipe.batch_size \(16 then, 8 now\)"):
        loopfold.train_lm(data=book, out=tmp_path, steps=3, batch_size=8, **SMALL)


def test_a_run_and_a_study_from_a_cpu_go_on_as_they_were_on_a_gpu(book, tmp_path, monkeypatch):
    study = {"data": book, "out": tmp_path / "study", "steps": 1, "tune": 0, "tokenizer": "bytes"}
    loopfold.train_lm(data=book, out=tmp_path / "run", steps=1, **SMALL)
    loopfold.compare(["1", "1x2"], seeds=1, device="cpu", **study)
    monkeypatch.setattr(Hardware, "speed", lambda *_: Speed(1e14, is_gpu=True))
    resumed = loopfold.train_lm(data=book, out=tmp_path / "run", steps=2, **SMALL)
    assert resumed["tokens"] == 2 * 8 * 256
    ranking = loopfold.compare(["1", "1x2"], seeds=2, device="cpu", **study)["ranking"]
    assert [row["tokens"] for row in ranking] == [8 * 256] * 2


@pytest.mark.skipif(sys.platform == "win32", reason="its peak memory is not read")
def test_progress_shows_speed_mfu_and_memory(book, tmp_path, monkeypatch):
    status, shown = TrainingLoop._status, []
    monkeypatch.setattr(TrainingLoop, "_status", lambda self: shown.append(status(self)) or "")
    monkeypatch.setattr(Hardware, "peak_flops", 1e11)
    loopfold.train_lm(data=book, out=tmp_path, steps=2, log_every=2, **SMALL)
    (speed,), (share,) = (logged(tmp_path, name) for name in ("tokens_per_second", "mfu"))
    macs = loopfold.plan("1", width=64, vocab_size=257)["macs_per_token"]
    assert share == pytest.approx(6 * macs * speed / 1e11, rel=0.02)
    assert shown[0] == "step 1" and f"{speed:,} tokens/s" in shown[1] and "% of peak" in shown[1]
    assert f"{logged(tmp_path, 'peak_bytes')[0] / 1e9:.1f} GB" in shown[1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_cuda_and_the_gpu_checks_are_refused(book, tmp_path):
    with pytest.raises(LoopfoldError, match="finds no CUDA GPU"):
        loopfold.train_lm(data=book, out=tmp_path / "run", device="cuda")
    done = python("-m", "benchmarks.gpu", "--out", tmp_path / "run")
    assert done.returncode == 1 and "There is no GPU" in done.stderr
    assert not (tmp_path / "run").exists()
