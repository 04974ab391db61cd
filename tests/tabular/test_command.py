import csv
import datetime
import io
import random

import pandas as pd
import pytest
import torch
from openpyxl import Workbook

import loopfold
from loopfold.cli.main import main
from loopfold.tabular import cross_validation
from tests.support import write_csv

HEADER = ["CustomerID", "name", "plan", "joined", "spend", "churned"]


def customers(count, seed):
    draw, rows = random.Random(seed), []
    for number in range(count):
        plan, spend = draw.choice(["Basic", "Café", "Pro"]), round(draw.uniform(0, 2000), 2)
        joined = datetime.date(2020, 1, 1) + datetime.timedelta(draw.randrange(999))
        churned = "yes" if plan == "Café" or spend > 1500 else "no"
        spend = None if number % 11 == 5 else spend
        rows.append([7 * number + seed, f"=A{seed}{number}", plan, joined, spend, churned])
    return rows


@pytest.fixture
def files(tmp_path):
    new = [row[:-1] for row in [HEADER, *customers(30, 2)]]
    known = write_csv(tmp_path / "known.csv", [HEADER, *customers(120, 1)])
    return known, write_csv(tmp_path / "new.csv", new)


def printed(capsys, *arguments):
    assert main(["table", *map(str, arguments)]) == 0
    out, notes = capsys.readouterr()
    return list(csv.DictReader(io.StringIO(out))), notes


def test_it_predicts_and_says_how_it_read_each_column(files, capsys):
    rows, notes = printed(capsys, *files, "--target", "Churned")
    assert list(rows[0]) == [*HEADER[:-1], "prediction", "confidence"]
    assert sum(r["prediction"] == c[-1] for r, c in zip(rows, customers(30, 2), strict=True)) > 26
    assert rows[0]["name"] == "'=A20" and 0.5 <= float(rows[0]["confidence"]) <= 1
    assert notes.count("identifier") == 2
    assert all(note in notes for note in ("3 categories", "dates from 2020-", "11 missing"))


def test_importances_keep_a_class_too_rare_for_their_sample(monkeypatch):
    monkeypatch.setattr("loopfold.tabular.command.SAMPLED", 20)
    known = pd.DataFrame({"size": [n / 7 for n in range(200)], "broke": ["no"] * 199 + ["yes"]})
    result = loopfold.table(known, known[["size"]][:1], target="broke")
    assert result["importances"] == {"size": 1}


def test_a_german_file_and_a_workbook_give_the_clean_files_answers(files, tmp_path, capsys):
    clean, _ = printed(capsys, *files, "--target", "churned")
    lines = ["Kunden 2024", "", ";".join(name.upper() for name in HEADER[-2::-1])]
    lines.append("EUR;;;;Nr.")
    for number, name, plan, joined, spend, _ in customers(30, 2):
        spend = "n/a" if spend is None else str(spend).replace(".", ",")
        lines += [f"{spend};{joined:%d.%m.%Y};{plan.upper()};{name};{number}", ";;;;"]
    lines.append("Summe;;;;3045")
    (tmp_path / "german.csv").write_bytes("\r\n".join(lines).encode("cp1252"))
    book = Workbook()
    for row in [["Customers"], [], HEADER, *customers(120, 1)[::-1]]:
        book.active.append([f"x{cell}" if str(cell).startswith("=") else cell for cell in row])
    book.save(tmp_path / "known.xlsx")
    rows, _ = printed(capsys, tmp_path / "known.xlsx", tmp_path / "german.csv", "--target=churned")
    assert [row["confidence"] for row in rows] == [row["confidence"] for row in clean]
    assert float(rows[0]["SPEND"]) == float(clean[0]["spend"])


def test_rows_with_an_empty_target_are_predicted_with_an_interval(files):
    result = loopfold.table(files[0], target="spend")
    assert (result["task"], result["rows"]) == ("regress", 11)
    bounds = zip(result["lows"], result["predictions"], result["highs"], strict=True)
    assert all(low < middle < high for low, middle, high in bounds)


def test_without_new_rows_it_cross_validates_beside_two_others(files, capsys):
    result = loopfold.table(files[0], target="churned", permutations=1)
    assert list(result["scores"]) == ["looped learner", "logistic regression", "gradient boosting"]
    assert 0.85 < result["accuracy"] < 1 and "By log loss" in result["summary"]
    assert main(["table", str(files[0]), "--target=1", "--ignore", "name", "--loops=2"]) == 0
    assert "R²" in capsys.readouterr().out


def test_a_large_table_is_scored_on_as_few_folds_as_have_enough_rows(files, monkeypatch):
    monkeypatch.setattr(cross_validation, "MAX_SCORED", 40)
    result = loopfold.table(files[0], target="churned", permutations=1)
    assert "on 40 rows from 2 of the folds" in result["summary"] and result["accuracy"] > 0.8


def test_it_gives_each_columns_importance(files, capsys):
    shares = loopfold.table(files[0], target="churned", permutations=1)["importances"]
    assert list(shares)[2:] == ["joined"] and shares["joined"] < 0.05
    assert "importance" in printed(capsys, *files, "--target", "churned")[1]


def test_many_columns_are_summarised_after_the_result(tmp_path, capsys):
    x = torch.randn(60, 40)
    rows = [["id", *(f"x{n}" for n in range(40)), "y"]]
    rows += [[n, *row, row[33]] for n, row in enumerate(x.tolist())]
    assert main(["table", str(write_csv(tmp_path / "wide.csv", rows)), "--target=y"]) == 0
    out, notes = capsys.readouterr()
    assert "x0" not in notes and "30 others" in out and "id: left out" in out
    assert out.index("R²") < out.index("x33") < out.index("(40 columns): read as numbers")


def test_a_column_of_weights_counts_in_fitting_and_in_scoring(tmp_path):
    def table(weights, *more, **options):
        rows = [(n / 7, "ab"[(n < 60) == n % 2], weights[n % 2]) for n in range(120)]
        path = write_csv(tmp_path / "rows.csv", [("x", "y", "w"), *rows, *more])
        return loopfold.table(path, target="y", weights="w", **options)

    result = table([9, 1])
    assert list(result["importances"]) == ["x"] and "weighted rows" in result["summary"]
    assert result["accuracy"] > 0.8 and table([1, 1])["accuracy"] < 0.65
    assert [table(own, (3, "", ""))["predictions"] for own in ([9, 1], [0, 1])] == [["a"], ["b"]]
    for weights, message in ([1, -1], "line 3, column 'w' is empty or neg"), ([0, 0], "zero in"):
        with pytest.raises(loopfold.LoopfoldError, match=message):
            table(weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "chrun"}, "did you mean 'churned'"),
        ({"target": ""}, "name the column to predict"),
        ({"target": "name"}, "too many to be classes"),
        ({"target": "joined"}, "holds dates"),
        ({"target": "plan", "task": "regress"}, "line 2, column 'plan'.* is not a number"),
        ({"target": "plan"}, "new.csv has no column 'churned'"),
        ({"ignore": ["plan", "joined", "spend"]}, "no column to predict"),
        ({"new": None, "out": "out.csv"}, "nothing to write"),
        ({"weights": "churned"}, "is the target"),
        ({"weights": "plan"}, "is not a number"),
        ({"out": "out.npy"}, r"cannot write rows as \.npy"),
    ],
)
def test_bad_input(files, options, message):
    with pytest.raises(loopfold.LoopfoldError, match=message):
        loopfold.table(files[0], **{"new": files[1], "target": "churned"} | options)


def test_training_resumes_to_the_same_bits_and_its_model_predicts(files, tmp_path, fail_at_step):
    options = {"layout": "1x2", "width": 16, "examples": 16, "steps": 4, "batch_size": 2}
    options |= {"save_every": 3, "device": "cpu"}
    loopfold.train_table(out=tmp_path / "whole", **options)
    with fail_at_step(3):
        loopfold.train_table(out=tmp_path / "cut", **options)
    loopfold.train_table(out=tmp_path / "cut", **options)
    whole, cut = (loopfold.load(tmp_path / name).state_dict() for name in ("whole", "cut"))
    assert all(torch.equal(whole[name], cut[name]) for name in whole)
    assert loopfold.table(*files, target="churned", model=tmp_path / "cut")["rows"] == 30
    with pytest.raises(loopfold.LoopfoldError, match="no experts and no folds"):
        loopfold.train_table(out=tmp_path / "folded", layout="1-1/2-1")


def test_one_new_row_takes_the_examples_decimal_mark(tmp_path):
    rows = [f"{n}.200;{n},5;{1000 * n}" for n in range(1, 30)]
    (tmp_path / "known.csv").write_text("\n".join(["amount;weight;y", *rows]))
    (tmp_path / "new.csv").write_text("amount;weight\n15.200;15")
    result = loopfold.table(tmp_path / "known.csv", tmp_path / "new.csv", target="y")
    assert result["predictions"] == [pytest.approx(15_000, rel=0.1)]


def test_a_target_that_is_respelled_says_so_and_can_be_taken_literally(tmp_path, caplog):
    rows = [("x", "region"), *((n, ["EU", "NA", "eu"][n % 3]) for n in range(30)), (31, "")]
    path = write_csv(tmp_path / "regions.csv", rows)
    caplog.set_level("INFO", "loopfold")
    assert loopfold.table(path, target="region")["columns"]["region"].endswith("30 rows (EU, NA)")
    assert "'eu' as 'EU'" in caplog.text
    literal = loopfold.table(path, target="region", categories=["region"])
    assert literal["rows"] == 1 and "3 classes" in literal["columns"]["region"]


def labelled(labels, dtype=None):
    """Returns a frame whose second column has one label for low x, and another for high x."""
    return pd.DataFrame(
        {"x": [n / 7 for n in range(30)], "y": pd.Series(labels, dtype=dtype).repeat(15).array}
    )


@pytest.mark.parametrize(
    ("labels", "dtype"),
    [
        ([2, 10], None),
        ([2, 10], "Int64"),
        ([2, 10], "category"),
        ([0.0, 1.0], None),
        ([False, True], None),
        (["0", "1"], None),
        ([" a", "True"], None),
    ],
)
def test_classes_from_python_come_back_as_they_were_given(labels, dtype):
    frame = labelled(labels, dtype)
    result = loopfold.table(frame, frame[::29], target="y", permutations=1, probabilities=True)
    assert repr(result["predictions"]) == repr(result["classes"]) == repr(labels)
    assert result["probabilities"][0][0] > 0.5 and "indices" not in result


def test_the_result_says_which_rows_had_no_target(tmp_path):
    frame = labelled([0, 1])
    frame["y"] = frame.y.mask(frame.index.isin([3, 28]))
    frame.to_csv(tmp_path / "rows.csv", index=False)
    for rows, expected in (frame, [0, 1]), (tmp_path / "rows.csv", ["0.0", "1.0"]):
        result = loopfold.table(rows, target="y", permutations=1)
        assert (result["indices"], result["predictions"]) == ([3, 28], expected)


def test_columns_may_be_given_as_ints_and_scores_are_plain_floats():
    frame = labelled([0, 1]).assign(other=7)
    classes = loopfold.table(frame, target=2, ignore=3, permutations=1)
    numbers = loopfold.table(frame, target=1, weights=3, permutations=1)
    assert classes["class_counts"] == {0: 15, 1: 15} and list(classes["recall"]) == [0, 1]
    assert numbers["task"] == "regress" and "np." not in repr([classes, numbers])
    with pytest.raises(loopfold.LoopfoldError, match="no column '0'"):
        loopfold.table(frame, target=0)
