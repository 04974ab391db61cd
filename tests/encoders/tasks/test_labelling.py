"""Classes in each of the forms that files give them."""

import pytest

from loopfold import Head, LoopfoldError
from loopfold.data.tables.rows import RowFile
from loopfold.encoders.tasks import labelled_task
from loopfold.encoders.tasks.columns import ColumnOverrides, find_columns
from tests.support import write_csv, write_jsonl

SEVERAL = Head(task="classify", labels=("late", "broken", "dear"), multi_label=True)


@pytest.fixture
def columns(tmp_path):
    def find(labels, head=None):
        records = [{"text": f"text {n}", "label": label} for n, label in enumerate(labels)]
        file = RowFile(write_jsonl(tmp_path / "t.jsonl", records))
        return find_columns(file, ColumnOverrides(), head, labelled=True)

    return find


def labels_of(columns):
    return [row.cells[columns.label] for row in columns.file]


@pytest.mark.parametrize("mark", ["#", "|", ";", ",", ", ", " + ", "/", " "])
@pytest.mark.parametrize("head", [None, SEVERAL])
def test_joined_labels_are_several(mark, head, columns):
    lists = [["late"], ["dear"], ["late", "dear"], ["broken", "dear"], []]
    assert labels_of(columns(map(mark.join, lists), head)) == lists


@pytest.mark.parametrize(
    "labels",
    [
        ["World", "Sports", "Sci/Tech"],
        ["C", "C#", "C++"],
        ["FOOD#PRICE", "FOOD#QUALITY", "DRINK#PRICE"],
        ["good", "very good", "bad", "very bad"],
        ["sport", "sport/golf", "news", "news/world"],
        ["en/de", "de/en"],
        ["EU", "NA", "None"],
        ["1", "5", "1,5"],
        ["-1", "1"],
        ["-1", "0", "1"],
        ["-2", "-1", "0", "1", "2"],
    ],
    ids=" ".join,
)
def test_other_labels_stay_whole(labels, columns):
    assert labels_of(columns(labels * 2)) == labels * 2


@pytest.mark.parametrize(
    "form",
    [list, str, lambda bits: list(map(float, bits)), lambda bits: " ".join(map(str, bits))],
    ids=range(4),
)
def test_a_multi_hot_list_names_labels_by_their_place(form, columns):
    cells = list(map(form, [[1, 0, 1], [0, 0, 0], [1, 0, 0]]))
    assert labels_of(found := columns(cells)) == [["0", "2"], [], ["0"]]
    assert labelled_task(found, None, None).learn_head()["labels"] == ("0", "1", "2")
    assert labels_of(columns(cells, SEVERAL)) == [["late", "dear"], [], ["late"]]


def test_a_list_of_label_numbers_is_not_multi_hot(columns):
    assert labels_of(columns([[0, 1], [1], [0]])) == [["0", "1"], ["1"], ["0"]]


@pytest.mark.parametrize(
    ("classes", "mark"), [("012", -1), ("01", -1), ("01", -100), ("ab", -1), ("ab", "Unlabeled")]
)
def test_a_stray_mark_means_unlabelled(classes, mark, columns):
    kept = list(classes * 10)
    for head in None, Head(task="classify", labels=tuple(classes)):
        assert labels_of(columns([mark, *kept, mark], head)) == kept


def test_a_label_column_holds_yes_or_no(tmp_path):
    def read(*rows):
        path = write_csv(tmp_path / "t.csv", [("text", *SEVERAL.labels), *rows])
        return labels_of(find_columns(RowFile(path), ColumnOverrides(), SEVERAL, labelled=True))

    rows = ("so slow", 1, "", "no"), ("in bits", 0, "x", "yes"), ("not rated", -1, -1, -1)
    assert read(*rows) == [["late"], ["broken", "dear"]]
    with pytest.raises(LoopfoldError, match=r"line 5, column 'late'.*write 1 or 0"):
        read(*rows, ("half done", "", "x", "no"))
