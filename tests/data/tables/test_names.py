import pytest

from loopfold import LoopfoldError
from loopfold.data.tables.names import find_column, given_column

NAMES = ["Text", "text", "Review Score", "review_score", "column 6", "2"]


@pytest.mark.parametrize(
    ("name", "index"), [("text", 1), ("REVIEW SCORE", 2), ("3", 2), ("6", 4), ("2", 5)]
)
def test_a_column_is_given_by_its_closest_spelling_or_its_number(name, index):
    assert given_column(NAMES, name, "t.csv") == index


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("TEXT", "t.csv has several columns 'TEXT'"),
        ("colum", "did you mean 'column 6'"),
        ("7", "no column '7'; choose from Text, text"),
        ("?", "no column"),
    ],
)
def test_a_name_that_fits_no_column_or_several_is_explained(name, message):
    with pytest.raises(LoopfoldError, match=message):
        given_column(NAMES, name, "t.csv")


def test_the_first_wanted_name_wins():
    assert find_column(["content", " Text"], ["text", "content"], "t.csv") == 1
    assert find_column(["body"], ["text"], "t.csv") is None
