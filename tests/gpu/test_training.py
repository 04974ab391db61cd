"""Every command that trains, briefly, on a GPU."""

import logging
import os

import pytest
import torch

import loopfold
from loopfold.kernels.gpu.graphs import waits_forbidden
from loopfold.tabular import objective
from loopfold.training.fast_path import CHECKED_STEPS, FastPath
from loopfold.training.step import Updater
from tests.support import OBJECTIVES, TINY, flags, logged, needs_gpu, python, run_job
from tests.training.distributed.test_torchrun import LOOPBACK, free_port

pytestmark = needs_gpu
ON_GPU = {"device": "cuda", "steps": 12, "log_every": 1, "save_every": 99}


@pytest.fixture(autouse=True)
def notes(caplog):
    caplog.set_level(logging.INFO, "loopfold")
    yield
    assert not [r.message for r in caplog.get_records("call") if "eagerly" in r.message]


@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_default_path_never_waits_and_equals_the_eager_one(
    name, jobs, tmp_path, monkeypatch, caplog
):
    take, prepare = Updater.step, FastPath._prepare

    def strict(self, step, rate):
        if step < CHECKED_STEPS:
            return take(self, step, rate)
        with waits_forbidden():
            return take(self, step, rate)

    def lenient(*arguments):  # a new shape is recorded
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode(0)
        prepare(*arguments)
        torch.cuda.set_sync_debug_mode(mode)

    monkeypatch.setattr(Updater, "step", strict)
    monkeypatch.setattr(FastPath, "_prepare", lenient)
    monkeypatch.setattr(objective, "VALIDATED", 1)
    run_job(**jobs[name] | ON_GPU, out=tmp_path / "default")
    assert ("replayed as a CUDA graph" in caplog.text) == (
        name not in ("table", "reasoning", "shrink")
    )
    run_job(**jobs[name] | ON_GPU, out=tmp_path / "eager", compile=False)
    assert logged(tmp_path / "default") == pytest.approx(logged(tmp_path / "eager"), rel=0.02)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lm", {"min_loops": 1, "dropout": 0.1, "expert_dropout": 0.1, "micro_batch": 2}),
        ("lm", {"layout": "1x2", "experts": None, "recompute": True, "dropout": 0.1}),
        ("mlm", {"layout": "1", "positions": "relative"}),
        ("icl", {}),
        ("finetune", {}),
    ],
)
def test_compiled_steps_equal_eager_ones(name, options, jobs, tmp_path, caplog):
    for compiles in (True, False):
        run_job(**jobs[name] | ON_GPU | options, out=tmp_path / str(compiles), compile=compiles)
    assert "compiled and replayed" in caplog.text
    assert logged(tmp_path / "True") == pytest.approx(logged(tmp_path / "False"), rel=0.03)


def test_a_run_learns_resumes_and_opens_on_a_cpu(book, trained, tmp_path, fail_at_step):
    options = TINY | {"device": "cuda", "data": book, "out": tmp_path, "steps": 60}
    with fail_at_step(20):
        loopfold.train_lm(**options)
    score = loopfold.train_lm(**options)["bits_per_byte"]
    assert score < 1.2 * loopfold.evaluate(trained, device="cpu")["bits_per_byte"]
    assert loopfold.evaluate(tmp_path, device="cpu")["bits_per_byte"] == pytest.approx(score, 0.02)
    assert loopfold.train_lm(**options | {"steps": 62, "device": "cpu"})["steps"] == 62


def test_running_out_of_memory_halves_the_micro_batch(book, tmp_path, caplog):
    options = {"layout": "2", "width": 256, "context": 256, "batch_size": 512, "micro_batch": 512}
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1.5e9) / total)
    try:
        result = loopfold.train_lm(data=book, out=tmp_path, device="cuda", steps=5, **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert result["steps"] == 5 and "--micro-batch 256" in caplog.text
    assert "replayed as a CUDA graph" in caplog.text


@pytest.mark.parametrize("shard", [[], ["--shard"]])
def test_it_trains_under_torchrun(shard, book, tmp_path):
    launch = ["--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    options = [*flags(data=book, out=tmp_path, **TINY | ON_GPU), *shard]
    command = ["-m", "torch.distributed.run", *launch, "-m", "loopfold", "train", "lm", *options]
    done = python(*command, env=os.environ | LOOPBACK | {"NCCL_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr
    losses = logged(tmp_path)
    assert losses[-1] < 0.8 * losses[0]
