import json
import math
import os
import shlex
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
from scipy import stats

import loopfold
from loopfold import LoopfoldError
from loopfold.cli.compare import ranking
from loopfold.cli.main import main
from loopfold.language.objective import NextToken
from tests.support import contents, flags, prose

SMALL = {"width": 32, "context": 32, "batch_size": 2, "steps": 3, "seeds": 1}


@pytest.fixture
def compare(book, tmp_path):
    def run(*layouts, **options):
        given = SMALL | {"data": book, "vocab_size": 300, "out": tmp_path / "study"}
        return loopfold.compare(layouts, **given | options)

    return run


def by_layout(result):
    return {row["layout"]: row for row in result["ranking"]}


def test_layouts_read_the_same_rows_and_score_as_train_does(compare, book, tmp_path):
    seen, original = [], NextToken.forward

    def forward(self, batch):
        seen.append(batch.windows)
        return original(self, batch)

    with mock.patch.object(NextToken, "forward", forward):
        result = compare("1", "1X2e", seeds=2, experts=3)
    first, second, other_seed, _ = torch.cat(seen).chunk(4)
    assert first.equal(second) and not first.equal(other_seed)

    options = {name: value for name, value in SMALL.items() if name != "seeds"}
    alone = loopfold.train_lm(
        data=book, out=tmp_path / "run", layout="1x2e", experts=3, seed=1, vocab_size=300, **options
    )
    row = by_layout(result)["1x2e"]
    assert row["scores"][1] == alone["bits_per_byte"] and row["experts"] == 3
    assert row["score"] == pytest.approx(sum(row["scores"]) / 2)
    assert row["spread"] == pytest.approx(abs(row["scores"][0] - row["scores"][1]) / 2**0.5)
    assert result["ranking"][0]["score"] <= result["ranking"][1]["score"]


@pytest.mark.parametrize(
    ("match", "key"), [("parameters", "parameters"), ("macs", "macs_per_token")]
)
def test_sizes_are_solved_for(match, key, compare):
    rows = by_layout(compare("6", "1x2", "1x2e", match=match, steps=1, width=64))
    assert all(row[key] == pytest.approx(rows["6"][key], rel=0.02) for row in rows.values())
    assert rows["1x2"]["width"] > 64
    assert (rows["1x2e"]["width"] == 64) == (match == "parameters")  # its experts were enough


def test_a_layout_that_cannot_be_matched_is_refused_with_the_nearest_sizes(compare, tmp_path):
    with pytest.raises(
        LoopfoldError, match=r"^3: .* \(-.*%\) at width 22, .* \(\+.*%\) at width 24"
    ):
        compare("1", "3", match="parameters", tolerance=0.001)
    with pytest.raises(LoopfoldError, match=r"at width 48. Raise --tolerance"):
        compare("1", "1,width=48", match="macs")
    assert not (tmp_path / "study/runs").exists()


def test_it_resumes_takes_more_layouts_and_refuses_other_terms(compare, tmp_path, fail_at_step):
    whole = compare("1", "1x2", out=tmp_path / "whole")
    with fail_at_step(2):
        compare("1", "1x2")
    loopfold.write_report(tmp_path / "study")
    assert "has not finished" in (tmp_path / "study/report.html").read_text("utf-8")
    scores = [[row["scores"] for row in r["ranking"]] for r in (compare("1", "1x2"), whole)]
    assert scores[0] == scores[1]

    before = contents(tmp_path / "study")
    assert compare("1", "1x2")["finished"] and contents(tmp_path / "study") == before
    for change, name in [
        ({"steps": 4}, "steps"),
        ({"dropout": 0.1}, "dropout"),
        ({"width": 16}, "width"),
    ]:
        with pytest.raises(LoopfoldError, match=f"with another .*{name}"):
            compare("1", "1x2", **change)
    assert contents(tmp_path / "study") == before
    assert len(compare("1", "1x2", "2")["ranking"]) == 3
    assert all(path.read_bytes() == old for path, old in before.items() if "runs" in path.parts)


def test_a_run_that_diverges_is_ranked_last_and_the_rest_go_on(compare):
    result = compare("1,learning-rate=1e30", "1", steps=6)
    sound, diverged = result["ranking"]
    assert (sound["layout"], diverged["diverged"], diverged["score"]) == ("1", 1, None)
    assert "lowest bits per byte of those that never diverged" in result["summary"]
    assert "1 of 1" in result["summary"] and "One seed cannot tell" in result["summary"]


def test_each_layout_is_tuned_on_an_equal_budget_and_ranked_on_other_text(compare, tmp_path):
    test = tmp_path / "test.txt"
    test.write_text(prose(50, seed=9), "utf-8")
    result = compare("1", "1x2", tune=3, tune_share=0.5, steps=4, test=test, learning_rate=0.1)
    for row in result["ranking"]:
        trials, run = dict(row["trials"]), tmp_path / "study" / row["runs"][0]
        assert len(trials) >= 3 and row["learning_rate"] == min(trials, key=trials.get)
        settings = json.loads((run / "run.json").read_text())["settings"]
        assert settings["recipe"]["learning_rate"] == row["learning_rate"]
        assert row["score"] == loopfold.evaluate(run, data=test)["bits_per_byte"]
    records = (tmp_path / "study/tuning").rglob("run.json")
    assert {json.loads(path.read_text())["result"]["steps"] for path in records} == {2}


@pytest.mark.parametrize("best", [0.0004, 0.008, 0.05])
def test_the_search_closes_in_on_the_best_rate(best):
    trials = {}
    for _ in range(9):
        rate = ranking.next_rate(trials, 0.008)
        assert rate not in trials
        trials[rate] = None if rate > 10 * best else abs(math.log(rate / best))
    assert ranking.best_rate(trials) == pytest.approx(best, rel=0.2)


def test_noise_is_judged_as_a_t_test_does():
    draws = (torch.randn(12, 3) + torch.arange(12)[:, None] / 2).tolist()
    rows = [{"layout": str(n), "scores": scores, "diverged": 0} for n, scores in enumerate(draws)]
    for row in ranking.ranked(rows):
        others = [other for other in rows if other["layout"] != row["layout"]]
        alike = [
            o["layout"] for o in others if stats.ttest_ind(row["scores"], o["scores"])[1] > 0.05
        ]
        assert sorted(row["within_noise_of"]) == sorted(alike)


@pytest.mark.parametrize(
    ("objective", "layouts", "options"),
    [
        ("mlm", ("1", "1-1/2-1,masking=spans"), {"vocab_size": 340}),
        ("electra", ("1", "1x2e"), {"vocab_size": 340, "match": "macs", "tolerance": 0.1}),
        ("icl", ("2", "1x2"), {"dims": 3, "window": 1, "match": "parameters", "tolerance": 0.1}),
        ("table", ("1", "1x2"), {"examples": 12, "width": 8}),
    ],
)
def test_any_objective(objective, layouts, options, compare):
    if objective in ("icl", "table"):
        options |= {"data": (), "vocab_size": None, "context": None}
    result = compare(*layouts, objective=objective, **options)
    assert all(math.isfinite(row["score"]) for row in result["ranking"])
    assert result["unequal"] == ["spans"] * (objective == "mlm")


@pytest.mark.parametrize(
    ("layouts", "options", "message"),
    [
        (["1"], {}, "from 2 to 100 layouts"),
        (["2x2", "2X2"], {}, "given twice"),
        (["1", "2y"], {}, "not a stage"),
        (["1", "1-1/2"], {}, "1-1/2: .* must end at stride 1"),
        (["1", "1,2"], {}, "put spaces between layouts"),
        (["1", "1,widht=8"], {}, "did you mean --width"),
        (["1", "1,width=x"], {}, "width must be a whole number"),
        (["1", "1,seed=3"], {}, "share their seed"),
        (["1", "1,experts=4"], {}, "needs a stage with e"),
        (["1", "2"], {"experts": 4}, "there is none"),
        (["1", "2"], {"outer": "convolution"}, "several stages"),
        (["1", "1-1"], {"outer": "convolution", "objective": "mlm"}, "for language models"),
        (["1", "2"], {"match": "time"}, "takes --minutes"),
        (["1", "2"], {"dims": 4}, "takes no --dims"),
        (["1", "2"], {"data": ()}, "no data"),
        (["1", "2"], {"test": "absent.txt"}, "does not exist"),
        (["1", "2"], {"workers": 256, "steps": None}, "give --workers 2"),
        (["1", "2"], {"seeds": 0}, "seeds must be"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(
    layouts, options, message, compare, tmp_path
):
    with pytest.raises(LoopfoldError, match=message):
        compare(*layouts, **options)
    assert not (tmp_path / "study").exists()


def test_training_text_is_no_test_and_a_run_is_no_study(compare, book, trained):
    with pytest.raises(LoopfoldError, match="keep it out of --data"):
        compare("1", "2", test=book)
    with pytest.raises(LoopfoldError, match="would be overwritten"):
        compare("1", "2", out=trained)


def test_the_stored_command_repeats_a_timed_study(compare, tmp_path, capsys):
    result = compare("1", "1-1,outer=convolution", steps=None, minutes=0.005, width=None)
    assert result["match"] == "time" and all(row["seconds"] >= 0.3 for row in result["ranking"])
    command = json.loads((tmp_path / "study/study.json").read_text())["command"]
    assert main([*shlex.split(command)[1:], "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == result


@pytest.mark.skipif(sys.platform == "win32" or os.cpu_count() < 2, reason="needs signals and cores")
def test_workers_stop_with_the_study_and_resume_to_the_same_scores(compare, book, tmp_path):
    options = SMALL | {"steps": 40, "data": book, "vocab_size": 300, "workers": 2}
    command = [sys.executable, "-m", "loopfold", "compare", "1", "1x2", *flags(**options)]
    command += ["--out=apart", "--json"]
    where = {"cwd": tmp_path, "env": os.environ | {"OMP_NUM_THREADS": "2"}, "text": True}
    with subprocess.Popen(command, stderr=subprocess.PIPE, **where) as study:
        while study.poll() is None and not any(tmp_path.glob("apart/runs/*/*/checkpoints/step-*")):
            time.sleep(0.01)
        study.send_signal(signal.SIGTERM)
        assert study.wait(60) == 143 and "Traceback" not in study.stderr.read()
    apart = json.loads(subprocess.check_output(command, timeout=300, **where))
    for name, row in by_layout(compare("1", "1x2", steps=40)).items():
        assert row["score"] == pytest.approx(by_layout(apart)[name]["score"], rel=0.02)
