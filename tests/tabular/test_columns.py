import numpy as np
import pandas as pd
import pytest

from loopfold import LoopfoldError
from loopfold.tabular.columns import Dialect, encode, frame_columns, infer_spec


def read(cells, **given):
    columns = frame_columns(pd.DataFrame({"a": cells}))
    spec = infer_spec(columns[0], Dialect(**given))
    return spec["kind"], encode(columns, [spec])


@pytest.mark.parametrize(
    "cells",
    [
        ["1234.5", "", "-2"],
        ["1.234,5", "N/A", "−2"],
        ["$1,234.50", " null ", "(2)"],
        [1234.5, pd.NA, "-2"],
        ["1 234,5 €", "unknown", "-2,0"],
        pd.array([1234.5, None, -2], "Float64"),
    ],
)
def test_numbers_however_they_are_written(cells):
    kind, x = read(cells)
    assert kind == "numbers"
    np.testing.assert_array_equal(x[:, 0], [1234.5, np.nan, -2])


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-31", "2024-02-03", ""],
        ["31.01.2024", "3.2.2024", "-"],
        ["1/31/24", "2/3/24", None],
        ["31/01/2024 00:00", "03/02/2024 12:00 AM", "NaT"],
        ["31-Jan-24", "February 3rd, 2024", ""],
        ["Wed, 31 Jan 2024", "2024-02-03T01:00:00+01:00", ""],
        ["2024-Jan-31", "3 Feb 2024", "?"],
        pd.PeriodIndex(["2024-01-31", "2024-02-03", None], freq="D"),
        ["20240131", "20240203", ""],
        pd.to_datetime(["2024-01-31", "2024-02-03", None]),
    ],
)
def test_dates_however_they_are_written(cells):
    kind, x = read(cells)
    assert kind == "dates"
    np.testing.assert_array_equal(x[:, 0], [19753, 19756, np.nan])


@pytest.mark.parametrize(
    ("cell", "days"),
    [
        ("Feb-70", 31),
        ("1 Jan 45", -9131),
        ("1 Jan 0001", -719_162),
        ("9999-12-31 00:00:00.0000001", 2_932_896),
    ],
)
def test_short_and_extreme_years(cell, days):
    assert read([cell])[1][0, 0] == days


@pytest.mark.parametrize("cells", [["March", "May"], ["1-2", "3-4"], ["10:30", "now"]])
def test_what_only_resembles_a_date_is_a_category(cells):
    assert read(cells)[0] == "categories"


def test_categories_ignore_case_and_get_a_column_each():
    kind, x = read(["Red", "red ", "1", "1.0", "RED", "", "?", "rare"])
    assert kind == "categories"
    assert x.sum(0).tolist() == [3, 2, 2] and not x[-1].any()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "03/04/2024"], "row 0, column 'a': '01/02/2024' may begin with the day"),
        (["7", "1,234"], "row 1, column 'a': '1,234' has a mark"),
        ([*map(str, range(30)), "3O"], "row 30, column 'a': '3O' is not a number"),
        ([*map(str, range(8))] * 5 + ["8 kg"], "row 40, column 'a': '8 kg' is not a number"),
        ([1, np.inf], "row 1, column 'a' is infinite"),
        (["1", "1e999"], "row 1, column 'a' is infinite"),
    ],
)
def test_what_is_doubtful_is_refused_with_its_place(cells, message):
    with pytest.raises(LoopfoldError, match=message):
        read(cells)


def test_a_given_dialect_settles_the_doubt():
    assert read(["01/02/1970", "03/01/1970"], day_first=True)[1][:, 0].tolist() == [31, 2]
    assert read(["7", "1,234"], mark=",")[1][:, 0].tolist() == [7, 1.234]


def test_stored_numbers_and_categories_are_not_parsed_again():
    assert read([1.234, "3,5", True])[1][:, 0].tolist() == [1.234, 3.5, 1]
    assert read(pd.Categorical(["NA", "None", "1.1", "1.10"] * 2))[1].shape == (8, 4)


def test_more_rows_keep_the_first_ones_dialect():
    def again(first, later):
        (known,), new = (frame_columns(pd.DataFrame({"a": cells})) for cells in (first, later))
        return encode(new, [infer_spec(known, Dialect())])[:, 0].tolist()

    assert again(["3,5"], ["1.234"]) == [1234]
    assert again([True, False], [True, "N/A"])[0] == 1
    with pytest.raises(LoopfoldError, match="'13/03/2024' is not a date"):
        again(["01/31/2024"], ["02/11/2024", "13/03/2024"])
