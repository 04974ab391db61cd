"""What a release stored must open in every later one, and training must stay what it was.

The fixtures were written by format version 1 and are never written again. A new version adds a
folder of its own.
"""

import json
import os
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import loopfold
from loopfold.training import step as update
from tests.support import FIXTURES, prose, python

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


def customers():
    """A column of each kind, one with gaps, and a target."""
    n = np.arange(36)
    columns = {
        "spend": np.where(n % 9 == 4, np.nan, np.sin(n)),
        "plan": np.array(["Basic", "plus", "basic"])[n % 3],
        "joined": [f"{13 + day % 15}.0{1 + day % 7}.2024" for day in n],
        "price": [f"{value},5" for value in n % 11],
    }
    return pd.DataFrame(columns), np.sin(n) + (n % 3 == 1) - 0.3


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


def test_pickled_estimators_predict_what_they_predicted():
    stored, new = pickle.loads((STORED / "estimators.pickle").read_bytes()), customers()[0][30:]
    assert type(stored["classifier"]) is loopfold.LoopedClassifier
    assert_close(stored["classifier"].predict_proba(new), stored["probabilities"])
    assert_close(stored["regressor"].predict_quantiles(new), stored["quantiles"])


def test_an_exported_folder_opens_here_and_in_transformers(tmp_path):
    expected = load_file(STORED / "outputs.safetensors")["language"]
    ours = outputs("language", loopfold.load(STORED / "exported"))
    assert_close(ours, expected, rtol=1e-3, atol=1e-4)
    script = (
        "import torch, transformers;"
        "read = transformers.AutoModelForCausalLM.from_pretrained;"
        f"model = read({str(STORED / 'exported')!r}, trust_remote_code=True);"
        "torch.save(model((torch.arange(22).square() % 200).view(2, 11)).logits, 'logits.pt')"
    )
    python("-c", script, cwd=tmp_path, env=os.environ | {"HF_HOME": str(tmp_path)}, check=True)
    assert_close(torch.load(tmp_path / "logits.pt")[..., :16], expected, rtol=1e-3, atol=1e-4)


def test_training_follows_the_reference_curve(tmp_path, monkeypatch):
    monkeypatch.setattr(update, "has_bfloat16", lambda device: False)  # Muon alike on every CPU
    reference = json.loads((FIXTURES / "loss_curve.json").read_text())
    assert loss_curve(tmp_path) == pytest.approx(reference, rel=2e-3)
