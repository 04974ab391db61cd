"""Tables that could be misread without any error, and what `table` writes and scores."""

import csv

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import loopfold
from loopfold import LoopedClassifier, LoopfoldError
from loopfold.tabular.columns import Dialect, frame_columns, infer_spec
from loopfold.tabular.cross_validation import copy_groups
from tests.support import write_csv, write_workbook

QUICK = {"target": "y", "permutations": 1, "loops": 1}
ROWS = [["abc"[n % 3], n % 7, "no" if n % 3 else "yes"] for n in range(30)]
TABLE = [["c", "k", "y"], *ROWS, ["a", 1, ""], ["b", 2, ""]]


@pytest.fixture
def table(tmp_path):
    def run(rows, delimiter=",", **options):
        path = write_csv(tmp_path / "t.csv", rows, delimiter=delimiter)
        return loopfold.table(path, **QUICK | options)

    return run


@pytest.fixture
def written(table, tmp_path):
    def run(rows, **options):
        table(rows, out=tmp_path / "out.csv", **options)
        return list(csv.reader((tmp_path / "out.csv").read_text("utf-8").splitlines()))

    return run


def with_column(name, cells):
    return [[name, *TABLE[0]], *([cells[n % len(cells)], *row] for n, row in enumerate(TABLE[1:]))]


def test_points_that_may_group_thousands_get_a_question(table):
    rows = with_column("price", ["950", "1.201", "15.002"])
    with pytest.raises(LoopfoldError, match="--decimal"):
        table(rows, ";")
    assert table(rows, ";", decimal="comma")["columns"]["price"] == "numbers from 950 to 15002"


def test_categories_keep_their_spelling(table):
    result = table(with_column("version", ["1.1", "1.10", "beta"]), categories=["version"])
    assert result["columns"]["version"].startswith("3 categories")


def test_a_column_is_echoed_in_one_form(written):
    rows = written(with_column("rate", ["28 %", "29,5 %"]), delimiter=";")
    assert [row[0] for row in rows] == ["rate", "28 %", "29.5 %"]


def test_output_columns_have_distinct_names(written):
    header = written([["prediction", "input_prediction", "y"], *TABLE[1:]])[0]
    assert header == ["input_prediction_2", "input_prediction", "y", "prediction", "confidence"]


def test_a_source_note_is_left_out_and_named(table, caplog):
    caplog.set_level("INFO", "loopfold")
    assert table([*TABLE, ["Source: sales database", "", ""]])["rows"] == 2
    assert "line 34 holds a note" in caplog.text


def test_the_row_names_of_r_have_no_header(table):
    rows = [TABLE[0], *([n, *row] for n, row in enumerate(TABLE[1:], 1))]
    assert table(rows, "\t")["predictions"] == table(TABLE)["predictions"]


def test_columns_may_be_parted_by_spaces(table):
    rows = [[n / 2, n % 7 or "?", 1 + n % 2] for n in range(20)]
    assert table([*rows, [3.5, 1, "?"]], " ", target="3")["rows"] == 1


def test_a_header_may_be_declared(table):
    rows = [[2022, 2023, 2024], *([n, n % 7, n % 2] for n in range(20)), [3, 1, ""]]
    assert list(table(rows, header=True, target="2024")["columns"]) == ["2022", "2023", "2024"]


def test_sheets_are_named_and_can_be_chosen(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", About=[["Our customers"]], Data=TABLE)
    with pytest.raises(LoopfoldError, match=r"'Data'.*--sheet"):
        loopfold.table(path, **QUICK)
    assert loopfold.table(path, sheet="data", **QUICK)["rows"] == 2
    with pytest.raises(LoopfoldError, match="no sheet 'Date'"):
        loopfold.table(path, sheet="Date", **QUICK)


def test_a_score_stands_beside_the_majority_though_some_targets_are_blank(table):
    result = table(TABLE, score=True)
    assert result["class_counts"] == {"no": 20, "yes": 10}
    assert result["baseline"]["accuracy"] == pytest.approx(2 / 3)
    assert result["baseline"]["auc"] == 0.5 and result["auc"] > 0.9
    assert list(result["recall"]) == ["no", "yes"]


def test_a_workbook_gets_every_probability_as_a_number_and_text_as_text(table, tmp_path):
    table(with_column("note", ["=1+1", "007"]), probabilities=True, out=tmp_path / "out.xlsx")
    header, *rows = openpyxl.load_workbook(tmp_path / "out.xlsx").active.rows
    assert [cell.value for cell in header[-2:]] == ["probability_no", "probability_yes"]
    assert [(row[0].value, row[0].data_type) for row in rows] == [("=1+1", "s"), ("007", "s")]
    assert all(row[-1].value + row[-2].value == pytest.approx(1) for row in rows)


def test_a_hundred_categories_do_as_well_as_in_logistic_regression():
    rng = np.random.default_rng(0)
    codes, size = rng.integers(100, size=1400), rng.normal(size=1400)
    y = 2 * rng.normal(size=100)[codes] + size + rng.logistic(size=1400) > 0
    x = pd.DataFrame({"size": size, "shop": [f"shop {code}" for code in codes]})
    ours = LoopedClassifier(permutations=1).fit(x[:800], y[:800]).score(x[800:], y[800:])
    x = pd.get_dummies(x)
    assert ours > LogisticRegression().fit(x[:800], y[:800]).score(x[800:], y[800:]) - 0.02


def test_na_and_none_are_values_apart_from_empty_cells(table):
    regions = ["NA", "None", "", "EU"]
    rows = [[regions[n % 4], ["NA", "EU", "None", "none at all"][n % 4]] for n in range(40)]
    result = table([["region", "y"], *rows, *([region, ""] for region in ("NA", "None", "EU"))])
    assert result["predictions"] == ["NA", "EU", "none at all"]
    assert result["columns"]["region"] == "3 categories (eu, na, none); 10 missing"


def test_a_stray_minus_one_is_a_row_to_predict(table):
    rows = [["c", "y"], *(["abc"[n % 3], n % 3] for n in range(30)), ["b", -1], ["c", -1]]
    assert table(rows)["predictions"] == ["1", "2"]


def test_copies_of_a_row_do_not_score_random_labels(table):
    rng = np.random.default_rng(0)
    rows = [[*rng.normal(size=3).round(3), rng.choice(["no", "yes"])] for _ in range(30)]
    result = table([["id", "a", "b", "c", "y"], *([n, *r] for n, r in enumerate(rows * 5))])
    assert result["rows"] == 150 and all(s["accuracy"] < 0.75 for s in result["scores"].values())


def test_rows_that_recur_by_chance_are_no_copies():
    frame = pd.DataFrame({"sex": list("fm") * 30, "deck": list("abc") * 20})
    specs = {column: infer_spec(column, Dialect()) for column in frame_columns(frame)}
    assert len(set(copy_groups(specs, np.ones(60, bool)))) == 60
