import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import loopfold
from loopfold import LoopfoldError
from tests.support import logged

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/own_objective.py"))


def denoising(width=16, cls=EXAMPLE["Denoising"]):
    torch.manual_seed(0)
    return cls(EXAMPLE["Denoiser"](width), batch_size=2)


def test_it_resumes_exactly_and_is_left_trained(tmp_path, fail_at_step):
    options = {"steps": 6, "save_every": 2, "seed": 3}
    result = loopfold.fit(whole := denoising(), out=tmp_path / "whole", **options)
    with fail_at_step(3):
        loopfold.fit(denoising(), out=tmp_path / "run", **options)
    for attempt in "resumed", "finished", "without checkpoints":
        if attempt == "without checkpoints":
            shutil.rmtree(tmp_path / "run/checkpoints")
        again = loopfold.fit(objective := denoising(), out=tmp_path / "run", **options)
        assert_close(objective.state_dict(), whole.state_dict(), rtol=0, atol=0)
        assert again["loss"] == result["loss"] and not objective.training
    assert result["parameters"] == sum(weight.numel() for weight in whole.parameters())
    assert (whole.seed, result["tokens"]) == (3, 6 * 2 * 32) and not whole.trunk._forward_pre_hooks
    assert_close(load_file(tmp_path / "run/model.safetensors"), whole.model.state_dict())
    assert "Quality against loops" in (tmp_path / "run/report.html").read_text("utf-8")
    with pytest.raises(LoopfoldError, match="a module of your own"):
        loopfold.load(tmp_path / "run")
    with pytest.raises(LoopfoldError, match=r"another model\.width"):
        loopfold.fit(denoising(8), out=tmp_path / "run", **options)


def test_a_keyword_overrides_the_recipe_which_overrides_the_objective(tmp_path):
    recipe = loopfold.Recipe(batch_size=3, clip=0.5, learning_rate=0.1)
    loopfold.fit(objective := denoising(), out=tmp_path, steps=1, recipe=recipe, clip=0.25)
    stored = json.loads((tmp_path / "run.json").read_text())["settings"]["recipe"]
    assert (objective.batch_size, stored["clip"], stored["learning_rate"]) == (3, 0.25, 0.1)


@pytest.mark.parametrize(
    ("method", "message"), [("forward", "must return Loss"), ("validate", "its metric, 'loss'")]
)
def test_a_wrong_return_value_is_named(method, message, tmp_path):
    wrong = type("Wrong", (EXAMPLE["Denoising"],), {method: lambda self, _: {"other": 1.0}})
    with pytest.raises(LoopfoldError, match=message):
        loopfold.fit(denoising(cls=wrong), out=tmp_path, steps=1)


def test_a_model_needs_a_trunk(tmp_path):
    with pytest.raises(LoopfoldError, match="Linear holds no"):
        loopfold.fit(EXAMPLE["Denoising"](torch.nn.Linear(1, 1)), out=tmp_path)


def test_a_trunk_shows_each_pass_and_each_visits_routes():
    trunk, trace = loopfold.Trunk(loopfold.ModelConfig(layout="2x3e", width=8)), loopfold.Trace()
    hidden, _ = trunk(torch.randn(2, 5, 8), trace=trace)
    assert len(trace.passes) == 3 and trunk.norm(trace.passes[-1][1]).equal(hidden)
    assert [visit.routes["feed_forward"].chosen.shape for visit in trace.visits] == [
        (2, 5, 1, 2)
    ] * 6
    with pytest.raises(LoopfoldError, match=r"shape \[batch, sequence, 8\]"):
        trunk(torch.randn(5, 8))


def test_muon_is_an_ordinary_optimizer():
    weight, goal = torch.nn.Parameter(torch.zeros(3, 4, 5)), torch.randn(3, 4, 5)
    muon = loopfold.Muon([weight], lr=0.5, weight_decay=0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(muon, 0.95)

    def closure():
        muon.zero_grad()
        (loss := (weight - goal).square().mean()).backward()
        return loss.detach()

    losses = [(muon.step(closure), schedule.step())[0] for _ in range(60)]
    assert losses[-1] < 0.05 * losses[0]
    with pytest.raises(LoopfoldError, match=r"shape \[4\]"):
        loopfold.Muon([torch.nn.Parameter(torch.zeros(4))])


def test_a_callback_and_weights_and_biases_get_the_log(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    entries, out = [], tmp_path / "run"
    loopfold.fit(denoising(), out=out, steps=2, on_log=entries.append, wandb="trial")
    assert [entry["loss"] for entry in entries if "loss" in entry] == logged(out) != []
    (stored,) = out.glob("wandb/offline-run-*/*.wandb")
    assert json.loads((out / "run.json").read_text())["wandb"] in stored.name
    assert repr(logged(out, "valid_loss")[-1]).encode() in stored.read_bytes()
    for sent in stored, *stored.parent.glob("files/*"):
        assert not any(str(path).encode() in sent.read_bytes() for path in (tmp_path, Path.cwd()))
