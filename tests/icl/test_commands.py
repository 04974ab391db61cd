import json
import math

import numpy as np
import pytest
import torch

import loopfold
from loopfold import LoopfoldError
from loopfold.cli.main import main
from loopfold.icl import baselines
from loopfold.icl.functions import SHIFTS
from tests.support import contents

SMALL = {"dims": 3, "device": "cpu", "save_every": 1000}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("icl") / "run"
    loopfold.train_icl(out=out, steps=250, batch_size=32, **SMALL)
    return out


def test_it_learns_least_squares_and_stays_there(run, tmp_path):
    result = loopfold.evaluate(run, prompts=256, out=tmp_path)
    errors, (low, high) = result["error_by_examples"], result["error_band"]
    assert len(errors) == 7 and errors[0] == pytest.approx(1, abs=0.25) and errors[6] < 0.15
    assert all(a < b < c for a, b, c in zip(low, errors, high, strict=True))
    assert result["baselines"]["least-squares"][3] < 1e-6
    trained = loopfold.load(run).config.shapes[0].loops
    assert result["error_by_loops"][trained - 1] == pytest.approx(errors[6])
    assert result["error_by_loops"][99] < 1.2 * errors[6] + 0.002
    assert {path.name for path in tmp_path.iterdir()} == {
        "error-by-examples.png",
        "error-by-loops.png",
    }

    xs, w = np.random.default_rng(0).normal(size=(106, 3)), np.array([1.0, -1.0, 0.5])
    predictions = loopfold.load(run).predict(xs[:6], xs[:6] @ w, xs[6:], loops="auto")
    assert np.corrcoef(predictions, xs[6:] @ w)[0, 1] > 0.9


def test_the_command_runs_the_loops_that_are_asked_for(run, capsys):
    def evaluate(*words):
        assert main(["eval", str(run), "--prompts=32", "--max-loops=9", *words]) == 0
        return capsys.readouterr().out

    twice, auto = (json.loads(evaluate("--json", "--loops", n)) for n in ("2", "auto"))
    assert twice["error"] == pytest.approx(twice["error_by_loops"][1]) and twice["loops"] == 2
    assert 3 <= auto["mean_passes"] < 100 and auto["error_by_loops"] == twice["error_by_loops"]
    text = evaluate("--shifts", "--baselines", "lasso")
    assert all(name in text for name in [*SHIFTS, "lasso"]) and "3-nn" not in text
    assert (run / "plots" / "shifts.png").read_bytes().startswith(b"\x89PNG")


def test_a_missing_package_costs_only_its_baselines(run, monkeypatch, caplog):
    monkeypatch.setattr(baselines, "find_spec", lambda name: None)
    result = loopfold.evaluate(run, task="decision-tree", prompts=4, max_loops=1)
    assert "greedy-tree" in result["baselines"] and "pip install xgboost" in caplog.text
    with pytest.raises(LoopfoldError, match="pip install xgboost"):
        loopfold.evaluate(run, baselines="xgboost")


def test_an_interrupted_run_ends_with_the_same_bits(tmp_path, fail_at_step):
    options = SMALL | {"dims": 6, "steps": 60, "batch_size": 4, "save_every": 20}
    loopfold.train_icl(out=tmp_path / "whole", **options)
    with fail_at_step(33):
        loopfold.train_icl(out=tmp_path / "resumed", **options)
    loopfold.train_icl(out=tmp_path / "resumed", **options)
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "whole" / name).read_bytes() == (
            tmp_path / "resumed" / name
        ).read_bytes()

    before = contents(tmp_path)
    assert loopfold.train_icl(out=tmp_path / "whole", **options)["steps"] == 60
    with pytest.raises(LoopfoldError, match="another task"):
        loopfold.train_icl(out=tmp_path / "whole", task="noisy-linear", **options)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "layout", "inject", "window"),
    [
        ({"inject": "none", "loops": 3}, "1x3", "none", None),
        ({"inject": "multiply", "blocks": 2, "loops": 2, "window": 1}, "2x2", "multiply", 1),
        ({"inject": "linear", "curriculum": "none", "heads": 1}, "1x8", "linear", 4),
        ({"layout": "3", "inject": "add"}, "3", "add", None),
        ({"layout": "1-1x2e", "recompute": True}, "1-1x2e", "add", 2),
        ({"preset": "looped-relu-network", "width": 16}, "1x5", "add", 5),
        ({"preset": "looped-linear", "width": 16, "inject": "none"}, "1x15", "none", None),
        ({"preset": "standard-linear", "width": 16, "blocks": 2}, "2", "none", None),
    ],
)
def test_each_variant_trains(options, layout, inject, window, tmp_path):
    result = loopfold.train_icl(out=tmp_path, steps=2, batch_size=2, **SMALL, **options)
    config = loopfold.load(tmp_path).config
    loop = config.stages[-1].loop
    assert (config.layout, loop.inject, loop.window) == (layout, inject, window)
    assert math.isfinite(result["error"])


def test_a_run_resumes_with_the_recipe_and_the_kind_of_learner_that_it_began_with(tmp_path):
    options = {"task": "decision-tree", "dims": 2, "examples": 40, "out": tmp_path, "loops": 2}
    loopfold.train_icl(steps=1, **options, learning_rate=0.02, batch_size=16, symmetric=False)
    assert loopfold.train_icl(steps=2, **options)["steps"] == 2
    recipe = json.loads((tmp_path / "run.json").read_text())["settings"]["recipe"]
    assert (recipe["learning_rate"], recipe["batch_size"]) == (0.02, 16)


def test_a_users_function_class(tmp_path):
    def constant(xs):
        return 100 * torch.randn(len(xs), 1).expand(xs.shape[:2])

    loopfold.train_icl(task=constant, out=tmp_path, steps=60, **SMALL)
    errors = loopfold.evaluate(tmp_path, task=constant, prompts=200)["error_by_examples"]
    assert errors[0] > 0.7 and errors[-1] < 0.1
    with pytest.raises(LoopfoldError, match="give it again in --task"):
        loopfold.evaluate(tmp_path)


def test_another_function_of_the_same_name_is_another_run(tmp_path):
    loopfold.train_icl(task=lambda xs: xs[..., 0].sign(), out=tmp_path, steps=1, **SMALL)
    with pytest.raises(LoopfoldError, match="another task"):
        loopfold.train_icl(task=lambda xs: xs[..., 1].sign(), out=tmp_path, steps=1, **SMALL)


def test_a_curriculum_is_finished_or_said_to_be_cut_short(tmp_path, caplog):
    options = SMALL | {"dims": 8, "steps": 5, "batch_size": 2, "loops": 20}
    assert loopfold.train_icl(out=tmp_path / "a", **options)["layout"] == "1x20"
    assert "ended the curriculum" not in caplog.text
    loopfold.train_icl(out=tmp_path / "b", curriculum="paper", **options)
    assert "at 5 of 8 dims, 10 of 16 examples, 15 of 20 loops" in caplog.text


def test_tables_are_learnt_and_the_held_out_one_is_scored(tmp_path):
    (tmp_path / "README.txt").write_text("Not a table.")
    for seed, name in enumerate("abc"):
        xs = np.random.default_rng(seed).normal(size=(400, 2))
        np.savetxt(tmp_path / f"{name}.csv", np.c_[xs, xs[:, 1] > 0], delimiter=",")
    options = SMALL | {"data": tmp_path, "examples": 10, "out": tmp_path / "run"}
    loopfold.train_icl(hold_out="c", steps=40, **options)
    result = loopfold.evaluate(tmp_path / "run")
    assert list(result["accuracy_by_table"]) == [str(tmp_path / "c.csv")]
    assert result["accuracy"] > 0.8 and result["logistic_regression"] > 0.7
    low, high = loopfold.load(tmp_path / "run").predict(xs[:9], xs[:9, 1] > 0, [[0, -2], [0, 2]])
    assert 0 < low < 0.5 < high < 1
    with pytest.raises(LoopfoldError, match="another data"):
        loopfold.train_icl(hold_out="b.csv", steps=40, **options)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train icl --task cubic", "unknown task 'cubic'"),
        ("train icl --dims 0", "dims must be between 1 and"),
        ("train icl --examples 1000000", "examples must be between"),
        ("train icl --inject none --window 4", "needs injection"),
        ("train icl --layout 12 --window 4", "needs a stage with x"),
        ("train icl --layout 1x4 --loops 3", "leave out --blocks and --loops"),
        ("train icl --layout 1x3-1 --settle 1", "--settle needs a last stage with x"),
        ("train icl --curriculum-steps 50", "needs --curriculum paper"),
        ("train icl --loops 4 --window 15", "between 1 and 4"),
        ("train icl --layout 1x2e --symmetric", "no experts"),
        ("train icl --preset moeut-44m", "train lm"),
        ("train icl --preset looped-openml", "needs tables in --data"),
        ("train lm --data x --preset looped-linear", "train icl"),
        ("eval RUN --baselines laso", "did you mean lasso"),
        ("eval RUN --data x", "takes no --data"),
        ("eval TEXT --shifts", "takes no --shifts"),
        ("generate RUN --prompt x", "give a language model"),
    ],
)
def test_bad_input_says_what_fits(line, message, run, trained, tmp_path, capsys):
    words = [str({"RUN": run, "TEXT": trained}.get(word, word)) for word in line.split()]
    assert main(words + ["--out", str(tmp_path / "out")] * (words[0] == "train")) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
