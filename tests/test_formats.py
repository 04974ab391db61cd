"""What a release stored must open in every later one, and training must stay what it was.

Each folder of fixtures was written by one release, from generated inputs, and is never written
again. In `release-2`, `runs.json` has the call that finishes each run and the losses that the
release then logged. Its ONNX graph lacks the exporter's stack traces, and its study has been moved.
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
from tests.support import FIXTURES, logged, prose, python

STORED, SECOND = FIXTURES / "format-1", FIXTURES / "release-2"
RUNS = json.loads((SECOND / "runs.json").read_text("utf-8"))
ANSWERS = json.loads((SECOND / "answers.json").read_text("utf-8"))
RUN = {"layout": "1-1x2e/2-1", "outer": "convolution", "width": 8, "context": 16, "experts": 3}
CURVE = {"layout": "1-1x2e/2-1", "width": 32, "context": 32, "tokenizer": "bytes", "steps": 40}


def outputs(kind, model):
    ids = (torch.arange(22).square() % 200).view(2, 11)
    x = torch.arange(2 * 9 * 3).square().float().sin().view(2, 9, 3)
    y = x.sum(-1).tanh()
    with torch.no_grad():
        if kind == "learner":
            return model(x, y).predictions
        if kind == "trees":
            x = torch.arange(2 * 7 * 2).square().float().sin().view(2, 7, 2)
            return model(x, x.sum(-1).tanh()).predictions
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


def run_again(name, **changes):
    return getattr(loopfold, RUNS[name]["function"])(**RUNS[name]["keywords"] | changes)


@pytest.fixture
def float32_muon(monkeypatch):
    """Makes Muon's steps alike on every CPU."""
    monkeypatch.setattr(update, "has_bfloat16", lambda device: False)


@pytest.fixture
def second(tmp_path, monkeypatch):
    """A copy of the second release's folder, as the working directory."""
    monkeypatch.chdir(shutil.copytree(SECOND, tmp_path / "copy"))
    return tmp_path / "copy"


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


@pytest.mark.parametrize("folder", [STORED, SECOND], ids=lambda folder: folder.name)
def test_pickled_estimators_predict_what_they_predicted(folder):
    stored, new = pickle.loads((folder / "estimators.pickle").read_bytes()), customers()[0][30:]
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


def test_training_follows_the_reference_curve(tmp_path, float32_muon):
    reference = json.loads((FIXTURES / "loss_curve.json").read_text())
    assert loss_curve(tmp_path) == pytest.approx(reference, rel=2e-3)


@pytest.mark.parametrize("name", ["chat", "mlm", "trees", "finetune", "shrink", "int8", "torchrun"])
def test_a_model_of_the_second_release_gives_what_it_gave(name):
    expected = load_file(SECOND / "outputs.safetensors")[name]
    assert_close(outputs(name, loopfold.load(SECOND / name)), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ANSWERS["solutions"])
def test_a_stored_reasoner_answers_what_it_answered(name):
    expected = ANSWERS["solutions"][name]
    found = loopfold.load(SECOND / name).solve(list(expected))
    assert [[each.answer, each.passes, each.settled] for each in found] == list(expected.values())


@pytest.mark.parametrize("name", ANSWERS["scores"])
def test_a_stored_run_scores_what_it_scored(name, second):
    data = {"data": "inputs/book.txt"} if name.startswith("study") else {}
    found, expected = loopfold.evaluate(name, **data), ANSWERS["scores"][name]
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", [name for name in RUNS if "losses" in RUNS[name]])
def test_a_stored_run_goes_on_as_it_would_have(name, second, float32_muon):
    before = logged(second / name)
    loopfold.write_report(name)
    assert run_again(name)["steps"] == 8
    after = logged(second / name)
    assert after[: len(before)] == before and len(before) < 8
    assert after == pytest.approx(RUNS[name]["losses"], rel=2e-3)


def test_a_stored_chat_model_keeps_its_template(second):
    loopfold.export("chat", format="transformers", out="exported")
    exported = json.loads((second / "exported/tokenizer_config.json").read_text("utf-8"))
    assert exported["chat_template"] == (second / "inputs/llama/chat_template.jinja").read_text()
    assert loopfold.generate("chat", chat=True, prompt="Why?", temperature=0)["texts"] == [""]


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_a_stored_int8_folder_serves_what_it_served(precision):
    serve = loopfold.pipeline(SECOND / "int8", int8=precision == "int8")
    texts = ["Zoë mended the harbour.", "Nobody forgot a letter. 7"]
    found = [result["probabilities"] for result in serve(texts)]
    assert found == [pytest.approx(each, abs=1e-3) for each in ANSWERS[precision]]


def test_a_finished_shrink_gives_its_result_again(second):
    graph = (second / "int8/model.int8.onnx").read_bytes()
    result = run_again("int8")
    assert (result["layout"], result["agreement"], result["met"]) == ("1-1/2", 1.0, True)
    assert (second / "int8/model.int8.onnx").read_bytes() == graph


def test_a_stored_study_keeps_its_scores_and_takes_another_seed(second):
    loopfold.write_report("study")
    ranking = run_again("study", seeds=2)["ranking"]
    assert {entry["layout"]: entry["scores"][0] for entry in ranking} == ANSWERS["ranking"]
    assert [len(entry["scores"]) for entry in ranking] == [2, 2]
