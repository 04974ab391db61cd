"""Workbooks, Parquet and JSON, which store each cell's type."""

import datetime
import json
import zipfile

import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

import loopfold
from loopfold import LoopfoldError
from loopfold.data.tables.rows import read_table
from loopfold.tabular.columns import Dialect
from loopfold.tabular.table_file import TableFile
from tests.support import write_workbook

FRAME = pd.DataFrame({"size": [1.5, 2.5, 4.0], "kind": ["a", "b", "a"]})


def numbers(path, name, mark=None):
    file = TableFile(path, Dialect(mark))
    column = file.chosen(name)
    return column.numbers(file.dialect_of(column)).tolist()


def test_a_decimal_mark_applies_to_text_cells_and_not_to_stored_numbers(tmp_path):
    rows = [["text", "stored"], ["5.946", 5.946], ["1.200,5", 1.2]]
    parquet = tmp_path / "t.parquet"
    pd.DataFrame(rows[1:], columns=rows[0]).to_parquet(parquet)
    for path in write_workbook(tmp_path / "t.xlsx", Sheet=rows), parquet:
        assert numbers(path, "text", ",") == [5946, 1200.5]
        assert numbers(path, "stored", ",") == [5.946, 1.2]


def test_numbers_that_parquet_stores_as_categories_stay_categories(tmp_path):
    FRAME.astype({"size": "category"}).to_parquet(tmp_path / "t.parquet")
    assert TableFile(tmp_path / "t.parquet", Dialect()).chosen("size").kind == "categories"


def test_a_date_beyond_pythons_years_is_read_as_text(tmp_path):
    days = pyarrow.array([0, 4_000_000], pyarrow.date32())
    pyarrow.parquet.write_table(pyarrow.table({"day": days}), tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet").columns == [("1970-01-01", "12921-08-18")]


def test_a_duration_is_a_number_of_seconds(tmp_path):
    rows = [["wait", "kind"], [datetime.timedelta(hours=30), "a"], [datetime.time(0, 2), "b"]]
    assert numbers(write_workbook(tmp_path / "t.xlsx", Sheet=rows), "wait") == [108000, 120]


def test_a_formula_without_a_result_is_refused_where_it_is_needed(tmp_path):
    rows = [["a", "twice", "y"], *([n, f"=A{n + 2}*2", n % 2] for n in range(12)), [3, 6, None]]
    path = write_workbook(tmp_path / "t.xlsx", Sheet=[*rows, ["Total", None, "=SUM(C2:C14)"]])
    options = {"target": "y", "permutations": 1, "loops": 1}
    for call in lambda: read_table(path), lambda: loopfold.table(path, **options):
        with pytest.raises(LoopfoldError, match="formula in B2 has no stored result"):
            call()
    assert loopfold.table(path, ignore=["twice"], keep=["a"], **options)["rows"] == 1


def test_a_cell_merged_downwards_fills_its_rows_and_one_merged_across_is_named(tmp_path, caplog):
    path = write_workbook(tmp_path / "t.xlsx", Sheet=[["kind", "a", "b"], *[["x", 1, 2]] * 3])
    book = openpyxl.load_workbook(path)
    book.active.merge_cells("A2:A3")
    book.active.merge_cells("B4:C4")
    book.save(path)
    assert read_table(path).columns[0] == ("x", "x", "x")
    assert "row 4: merged columns" in caplog.text


def test_a_stray_cell_far_below_is_refused_quickly(tmp_path):
    near = write_workbook(tmp_path / "near.xlsx", Sheet=[["a", "b"], [1, 2], [3, 4]])
    with zipfile.ZipFile(near) as old, zipfile.ZipFile(tmp_path / "far.xlsx", "w") as new:
        for name in old.namelist():
            part = old.read(name)
            for cell in b'r="', b'r="A', b'r="B':
                part = part.replace(cell + b'3"', cell + b'2000000000"')
            new.writestr(name, part)
    with pytest.raises(LoopfoldError, match="stray cell"):
        read_table(tmp_path / "far.xlsx")


@pytest.mark.parametrize("orient", ["records", "index", "columns", "split", "table"])
def test_every_json_shape_of_pandas_reads_alike(orient, tmp_path):
    FRAME.to_json(tmp_path / "t.json", orient=orient)
    table = read_table(tmp_path / "t.json")
    assert table.names[-2:] == ["size", "kind"]
    assert table.columns[-2:] == [("1.5", "2.5", "4.0"), ("a", "b", "a")]


def test_json_by_a_named_index_is_told_by_its_types(tmp_path):
    FRAME.set_axis(["x", "y", "z"]).to_json(tmp_path / "t.json", orient="index")
    assert read_table(tmp_path / "t.json").names == ["size", "kind"]


@pytest.mark.parametrize("orient", ["index", "columns"])
def test_json_of_texts_alone_is_told_by_its_names_or_refused(orient, tmp_path):
    frame = pd.DataFrame({"text": ["so so", "fine"], "kind": ["a", "b"]}, index=["p", "q"])
    frame.to_json(tmp_path / "t.json", orient=orient)
    assert read_table(tmp_path / "t.json").names == ["text", "kind"]
    frame.rename(columns={"text": "tone"}).to_json(tmp_path / "t.json", orient=orient)
    with pytest.raises(LoopfoldError, match="a row or a column"):
        read_table(tmp_path / "t.json")


def test_a_repeated_name_is_refused_where_a_column_would_be_lost(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table([[1], [2]], ["a", "a"]), tmp_path / "t.parquet")
    (tmp_path / "t.jsonl").write_text('{"a": 1, "a": 2}\n')
    (tmp_path / "t.json").write_text(json.dumps({"columns": ["a", "a"], "data": [[1, 2]]}))
    for name in "t.parquet", "t.jsonl", "t.json":
        with pytest.raises(LoopfoldError, match="'a'; rename one"):
            read_table(tmp_path / name)
