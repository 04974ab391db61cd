import csv

import pytest

import loopfold
from loopfold import LoopfoldError
from loopfold.cli.compare import study
from loopfold.cli.compare.ranking import ladder_result, ranked
from tests.support import contents

SMALL = {"width": 16, "context": 16, "batch_size": 2, "vocab_size": 300}


def rung(budget, **scores):
    rows = [
        {
            "layout": name,
            "scores": [score - 0.01, score + 0.01],
            "diverged": 0,
            "seconds": 60 * budget,
        }
        for name, score in scores.items()
    ]
    return {"budget": budget, "ranking": ranked(rows)}


def test_crossings_and_times_are_interpolated_in_the_logarithm():
    rungs = [rung(1, base=3, late=4, poor=9, fast=1), rung(16, base=2, late=1, poor=8, fast=0.995)]
    result = ladder_result(rungs, "minutes", "base", True)
    assert result["crossings"] == [
        {"layout": "late", "overtakes": "base", "budget": pytest.approx(4), "beyond_noise": True}
    ]
    times = result["time_to_baseline"]
    assert times["late"]["share"] == pytest.approx(16 ** (2 / 3) / 16) and times["poor"] is None
    assert times["base"]["share"] == 1 and times["fast"] == {
        "seconds": 60,
        "share": 1 / 16,
        "at_most": True,
    }


def test_a_ladder_is_a_study_at_each_budget_and_resumes(book, tmp_path, fail_at_step):
    out, options = tmp_path / "ladder", SMALL | {"data": book, "seeds": 2, "match": "steps"}
    with fail_at_step(2):
        loopfold.compare(["1", "1x2"], budgets=[3, 1], out=out, **options)
    loopfold.write_report(out)
    assert "has not finished" in (out / "report.html").read_text("utf-8")
    result = loopfold.compare(["1", "1x2"], budgets=[3, 1], out=out, **options)
    alone = loopfold.compare(["1", "1x2"], steps=3, out=tmp_path / "alone", **options)
    scores = [[row["scores"] for row in one["ranking"]] for one in (result["budgets"][1], alone)]
    assert scores[0] == scores[1] and len(list(out.rglob("tokens.bin"))) == 1
    assert "At 3 steps, " in result["summary"] and "time to the baseline" in result["summary"]

    before = contents(out)
    assert loopfold.compare(["1", "1x2"], budgets=[3, 1], out=out, **options) == result
    with pytest.raises(LoopfoldError, match="would be overwritten"):
        loopfold.compare(["1", "1x2"], steps=3, out=out, **options)
    assert contents(out) == before

    loopfold.write_report(out, figures="svg")
    with (out / "figures/score-against-budget.csv").open() as file:
        head, *rows = csv.reader(file)
    assert head == ["layout", "steps", "bits per byte", "lowest seed", "highest seed"]
    best = alone["ranking"][0]
    assert rows[1][0] == best["layout"]
    assert list(map(float, rows[1][1:])) == pytest.approx(
        [3, best["score"], *sorted(best["scores"])], rel=1e-5
    )
    assert (out / "steps-3/figures/loss-against-steps.svg").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budgets": [1]}, "from 2 to 20"),
        ({"budgets": [1, 2], "steps": 3}, "takes the place"),
        ({"budgets": [0, 2]}, "minutes must be above 0"),
        ({"budgets": [1.5, 2], "match": "steps"}, "whole number"),
    ],
)
def test_bad_budgets_are_refused(options, message, book, tmp_path):
    with pytest.raises(LoopfoldError, match=message):
        loopfold.compare(["1", "2"], data=book, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("best", "trials"), [(0.008, 3), (0.064, 6), (1e9, 2 + study.MORE_TRIALS)])
def test_tuning_goes_on_while_the_best_rate_is_at_an_edge(
    best, trials, book, tmp_path, monkeypatch
):
    def run_all(requests, *_):
        for request in requests:
            score = abs(request.keywords["learning_rate"] - best)
            yield request.folder, {"score": score, "tokens": 1, "seconds": 1}

    monkeypatch.setattr(study, "run_all", run_all)
    result = loopfold.compare(["1", "2"], data=book, out=tmp_path, tune=2, steps=4, **SMALL)
    assert [len(row["trials"]) for row in result["ranking"]] == [trials] * 2
    assert ("lowest or highest tried" in result["summary"]) == (best == 1e9)
