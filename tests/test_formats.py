"""What a release stored must open in every later one, and training must stay what it was.

The fixtures were written by format version 1 and are never written again. A new version adds a
folder of its own.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import loopfold
from loopfold.training import update
from tests.support import FIXTURES, prose

STORED = FIXTURES / "format-1"
RUN = {"layout": "1-1x2e/2-1", "outer": "convolution", "width": 8, "context": 16, "experts": 3}
CURVE = {"layout": "1-1x2e/2-1", "width": 32, "context": 32, "tokenizer": "bytes", "steps": 40}


def outputs(kind, model):
    ids = (torch.arange(22).square() % 200).view(2, 11)
    x = torch.arange(2 * 9 * 3).square().float().sin().view(2, 9, 3)
    y = x.sum(-1).tanh()
    with torch.no_grad():
        if kind == "learner":
            return model(x, y).predictions
        if kind == "table":
            return model(x.double(), y[:, :6].double(), torch.tensor([False, False])).quantiles
        return model(ids).logits[..., :16]


def loss_curve(folder):
    (folder / "book.txt").write_text(prose(400), "utf-8", newline="\n")
    loopfold.train_lm(
        data=folder / "book.txt", out=folder / "run", log_every=2, device="cpu", **CURVE
    )
    entries = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return [entry["loss"] for entry in entries if "loss" in entry]


@pytest.mark.parametrize("kind", ["language", "encoder", "learner", "table"])
def test_a_stored_model_gives_what_it_gave(kind):
    expected = load_file(STORED / "outputs.safetensors")[kind]
    assert_close(outputs(kind, loopfold.load(STORED / kind)), expected, rtol=1e-3, atol=1e-4)


def test_a_stored_run_reports_and_goes_on(tmp_path):
    run = shutil.copytree(STORED / "language", tmp_path / "run")
    loopfold.write_report(run)
    assert "Quality against loops" in (run / "report.html").read_text("utf-8")
    before = loopfold.evaluate(run)["bits_per_byte"]
    result = loopfold.train_lm(data=run / "tokens", out=run, steps=30, device="cpu", **RUN)
    assert result["steps"] == 30 and result["bits_per_byte"] < before


def test_training_follows_the_reference_curve(tmp_path, monkeypatch):
    monkeypatch.setattr(update, "has_bfloat16", lambda device: False)  # Muon alike on every CPU
    reference = json.loads((FIXTURES / "loss_curve.json").read_text())
    assert loss_curve(tmp_path) == pytest.approx(reference, rel=2e-3)
