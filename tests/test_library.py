"""The commands as Python functions: loaded models, data from Python, help and mistakes."""

import inspect
import json
import logging
import tempfile

import numpy as np
import pandas as pd
import pytest
import torch

import loopfold
from loopfold import LoopfoldError
from loopfold.cli.main import COMMANDS, main
from loopfold.cli.options import OBJECTIVES, Compare
from loopfold.config.records import field_types
from tests.support import TINY, prose, reviews, write_csv

PAIRS = [(f"{a} {b}", str((a + b) % 10)) for a in range(10) for b in range(10)]


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def is_unchanged(model, before):
    return all(value.equal(before[name]) for name, value in model.state_dict().items())


def test_a_loaded_model_scores_generates_and_exports_as_its_folder_does(trained, tmp_path):
    model = loopfold.load(trained).train()
    assert loopfold.evaluate(model) == loopfold.evaluate(trained)
    for int8 in (False, True):
        options = {"prompt": "The", "seed": 1, "max_new_tokens": 8, "int8": int8}
        assert loopfold.generate(model, **options) == loopfold.generate(trained, **options)
    loopfold.export(model, tmp_path)
    assert is_unchanged(loopfold.load(tmp_path), weights(model)) and model.training


def test_a_loaded_model_is_scored_with_its_present_weights(trained, book):
    model = loopfold.load(trained)
    with torch.no_grad():
        model.trunk.norm.weight.zero_()
    assert loopfold.evaluate(model)["perplexity"] == pytest.approx(model.config.vocab_size, 1e-5)
    model.loaded_from = None
    assert loopfold.evaluate(model, data=book)["perplexity"] > 100
    with pytest.raises(LoopfoldError, match="the model has no held-out text"):
        loopfold.evaluate(model)


def test_training_from_a_loaded_model_leaves_it_as_it_was(trained, book, tmp_path):
    before = weights(model := loopfold.load(trained))
    results = [
        loopfold.train_lm(init=init, data=book, steps=2, out=tmp_path / name)
        for name, init in (("loaded", model), ("path", trained))
    ]
    assert results[0]["bits_per_byte"] == results[1]["bits_per_byte"]
    assert is_unchanged(model, before)
    assert json.loads((tmp_path / "loaded/run.json").read_text())["command"] == ""


def test_a_model_that_its_config_does_not_describe_is_not_rebuilt(trained, book, tmp_path):
    model = loopfold.load(trained)
    model.trunk.norm = torch.nn.Identity()
    with pytest.raises(LoopfoldError, match="is not what its config builds"):
        loopfold.train_lm(init=model, data=book, steps=1, out=tmp_path / "run")
    with pytest.raises(LoopfoldError, match="loaded in int8"):
        loopfold.export(loopfold.load(trained, int8=True), tmp_path / "export")
    with pytest.raises(LoopfoldError, match="a model of loopfold's, not Linear"):
        loopfold.evaluate(torch.nn.Linear(1, 1))


def test_a_loaded_encoder_predicts_and_is_tuned(classifier, tmp_path):
    before, texts = weights(model := loopfold.load(classifier)), [t for t, _ in reviews(6)]
    assert loopfold.predict(model, texts) == loopfold.predict(classifier, texts)
    assert loopfold.pipeline(model)(texts) == loopfold.pipeline(classifier)(texts)
    loopfold.finetune(model, data=reviews(40), steps=2, out=tmp_path)
    assert is_unchanged(model, before)


@pytest.mark.parametrize("form", ["pairs", "records", "frame"])
def test_labelled_rows_are_scored_as_their_file_is(form, classifier, tmp_path):
    frame = pd.DataFrame(reviews(30), columns=["text", "label"])
    rows = {"pairs": reviews(30), "records": frame.to_dict("records"), "frame": frame}[form]
    path = write_csv(tmp_path / "t.csv", [("text", "label"), *reviews(30)])
    assert loopfold.evaluate(classifier, data=rows) == loopfold.evaluate(classifier, data=path)


def test_a_reasoner_trains_on_pairs_resumes_and_answers_a_list(tmp_path, caplog):
    caplog.set_level(logging.INFO, "loopfold")
    for steps in (2, 3):
        loopfold.train_reasoning(data=PAIRS, out=tmp_path, steps=steps, width=16)
    assert "Resuming from step 2" in caplog.text
    model = loopfold.load(tmp_path)
    answers = [one.answer for one in model.solve(["1 2", "3 4"])]
    assert loopfold.predict(model, ["1 2", "3 4"])["predictions"] == answers


def test_texts_go_as_a_list_and_leave_no_copy_behind(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    texts, out = [prose(20, seed) for seed in range(40)], tmp_path / "run"
    result = loopfold.train_lm(data=texts, out=out, steps=2, **TINY)
    assert loopfold.evaluate(out)["bits_per_byte"] == pytest.approx(result["bits_per_byte"])
    assert not list(scratch.glob("loopfold-*"))
    assert str(scratch) not in (out / "run.json").read_text() + (out / "report.html").read_text()
    with pytest.raises(LoopfoldError, match=r"boook\.txt"):
        loopfold.train_lm(data=["boook.txt"], out=tmp_path / "other")


def test_table_takes_frames(tmp_path):
    x = np.linspace(-1, 1, 40).round(3)
    frame = pd.DataFrame({"x": x, "side": np.where(x > 0, "right", "left")})
    found = loopfold.table(frame, pd.DataFrame({"x": [-0.9, 0.9]}), target="side")
    assert found["predictions"] == ["left", "right"]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_every_argument_and_the_signature_is_true(name):
    function = COMMANDS[name].function()
    signature, lines = inspect.signature(function), function.__doc__.splitlines()
    assert issubclass(getattr(signature.return_annotation, "__origin__", dict), dict)
    assert signature.return_annotation is not None and "quiet" in signature.parameters
    for parameter in signature.parameters:
        (at,) = (n for n, line in enumerate(lines) if line.startswith(f"    {parameter}: "))
        assert not lines[at + 1].strip().startswith("Default") and lines[at + 1].strip()


def test_help_lists_the_main_arguments_first():
    assert [*inspect.signature(loopfold.train_lm).parameters][:3] == ["data", "out", "layout"]


@pytest.mark.parametrize(("typed", "meant"), [("lr", "learning_rate"), ("layuot", "layout")])
def test_a_mistyped_keyword_gets_a_suggestion(typed, meant):
    with pytest.raises(TypeError, match=rf"train_lm\(\) .* '{typed}'; did you mean {meant}\?"):
        loopfold.train_lm(**{typed: 1})
    with pytest.raises(TypeError, match="did you mean width"):
        loopfold.ModelConfig(layout="1", widht=8)


def test_a_function_tells_what_it_does_unless_it_is_quiet(book, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("loopfold"), "propagate", False)  # as with no logging
    for quiet in (True, False):
        loopfold.train_lm(data=book, out=tmp_path / str(quiet), steps=1, **TINY | {"quiet": quiet})
        assert ("Training" in capsys.readouterr().err) != quiet


def test_the_overview_keeps_each_command_apart_from_its_description(capsys):
    assert main(["--help"]) == 0
    overview = capsys.readouterr().out
    assert all(f"  {name}  " in overview for name in COMMANDS)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_compare_takes_every_flag_of_its_objective(objective):
    missing = field_types(OBJECTIVES[objective]).keys() - field_types(Compare).keys()
    assert missing <= {"layout", "preset", "config"}  # which are its arguments


def test_a_study_passes_on_its_objectives_flags_and_keeps_to_them(tmp_path):
    options = {"objective": "reasoning", "data": PAIRS, "steps": 1, "seeds": 1, "width": 16}
    loopfold.compare(["1x2", "2"], two_sided=True, out=tmp_path, **options)
    assert loopfold.load(tmp_path / "runs/2/seed-0").config.encoder
    with pytest.raises(LoopfoldError, match="with another"):
        loopfold.compare(["1x2", "2"], two_sided=False, out=tmp_path, **options)


def test_a_study_ranks_conversions_of_one_model(book, tmp_path):
    flat = TINY | {"layout": "4", "experts": None}
    loopfold.train_lm(data=book, out=tmp_path / "flat", steps=2, **flat)
    model = loopfold.load(tmp_path / "flat")
    result = loopfold.compare(
        ["4", "1-1x2-1"], init=model, data=book, steps=1, seeds=1, out=tmp_path / "study"
    )
    sizes = {row["layout"]: row["parameters"] for row in result["ranking"]}
    assert sizes["1-1x2-1"] < sizes["4"] == sum(w.numel() for w in model.parameters())


def test_a_loaded_model_finds_its_run_from_another_folder(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(trained.parent)
    model = loopfold.load(trained.name)
    monkeypatch.chdir(tmp_path)
    assert loopfold.evaluate(model, device=torch.device("cpu")) == loopfold.evaluate(trained)


def test_training_keeps_the_callers_random_state_and_needs_no_grad_mode(book, tmp_path):
    before = torch.get_rng_state()
    with torch.no_grad():
        result = loopfold.train_lm(data=book, out=tmp_path / "run", steps=1, **TINY)
    assert torch.get_rng_state().equal(before)
    torch.save(result, tmp_path / "result.pt")
    assert torch.load(tmp_path / "result.pt") == result


def test_a_study_that_is_moved_keeps_its_held_out_text(book, tmp_path):
    options = {"data": book, "steps": 1, "seeds": 1, "width": 16, "tokenizer": "bytes"}
    best = loopfold.compare(["1", "2"], out=tmp_path / "a", context=16, **options)["ranking"][0]
    moved = (tmp_path / "a").rename(tmp_path / "b") / best["runs"][0]
    assert loopfold.evaluate(moved)["bits_per_byte"] == pytest.approx(best["score"], rel=0.02)
