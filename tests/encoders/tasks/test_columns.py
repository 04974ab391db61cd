import pytest

from loopfold import Head, LoopfoldError
from loopfold.data.tables.rows import RowFile
from loopfold.encoders.tasks.columns import ColumnOverrides, find_columns
from loopfold.encoders.tasks.labelling import Labels, label_names, structured
from tests.support import reviews, write_csv

TEXTS, LABELS = zip(*reviews(60), strict=True)
CELLS = {
    "t": [f"{text} So it was on day {day}." for day, text in enumerate(TEXTS)],
    "l": LABELS,
    "b": [int(label == "good") for label in LABELS],
    "i": range(60),
    "f": [f"{day % 7},5" for day in range(60)],
    "s": [f"src{day % 3}" for day in range(60)],
    "w": ["Zoë ran home"] * 60,
    "g": ["B-PER O O"] * 60,
    "c": ["['yes' 'no']", '["yes", "no"]'] * 30,
}


def found(tmp_path, header, kinds, head=None, labelled=True, **overrides):
    rows = [header.split(",")] * bool(header) + list(zip(*map(CELLS.get, kinds), strict=True))
    file = RowFile(write_csv(tmp_path / "t.csv", rows))
    columns = find_columns(file, ColumnOverrides(**overrides), head, labelled)
    return columns.task, columns.texts + columns.choices, columns.label


@pytest.mark.parametrize(
    ("header", "kinds", "expected"),
    [
        ("Review Text,Sentiment", "tl", ("classify", [0], 1)),
        ("id,title,review,rating,label", "ittbl", ("classify", [2], 4)),
        ("Quality,#1 ID,#2 ID,#1 String,#2 String", "biitt", ("classify", [3, 4], 0)),
        ("index,genre,sentence2,sentence1,score", "isttf", ("regress", [3, 2], 4)),
        ("nr,Meinung,Urteil", "itl", ("classify", [1], 2)),
        ("claim,evidence,verdict", "ttl", ("classify", [0, 1], 2)),
        ("", "sbt", ("classify", [2], 1)),
        ("tokens,ner_tags", "wg", ("tag", [0], 1)),
        ("context,question,answer", "ttt", ("answer", [1, 0], 2)),
        ("passage,question,answer", "ttl", ("classify", [1, 0], 2)),
        ("question,choices,label", "tcb", ("choose", [0, 1], 2)),
        ("question,A,B,answer,explanation", "tssbt", ("choose", [0, 1, 2], 3)),
        ("comments,post,label", "btl", ("classify", [1], 2)),
        ("goal,sol1,sol2,label", "tttb", ("choose", [0, 1, 2], 3)),
    ],
    ids=range(14),
)
def test_the_task_and_columns_are_inferred(header, kinds, expected, tmp_path):
    assert found(tmp_path, header, kinds) == expected


def test_flags_and_the_model_decide_what_the_file_cannot(tmp_path):
    given = found(tmp_path, "a,b,c,d", "ttli", text=("B",), label="4", task="regress")
    assert given == ("regress", [1], 3)
    head = Head(task="classify", labels=("Bad", "Good"), texts=2)
    assert found(tmp_path, "a,b,c,d", "sttl", head) == ("classify", [1, 2], 3)
    assert found(tmp_path, "a,b,category,mood", "ttbl", head)[2] == 3
    assert structured("['a b' \"it's\"\n 'c']") == ["a b", "it's", "c"]
    assert found(tmp_path, "nr,words said", "it", labelled=False) == ("embed", [1], None)


@pytest.mark.parametrize(
    ("header", "kinds", "more", "message"),
    [
        ("a,b,c,label", "tttl", {}, "holds the text; name it in --text"),
        ("text,a,b", "tls", {}, "holds the label; name it in --target"),
        ("id,text", "it", {}, "holds the label"),
        ("text,label", "ti", {}, "classes or amounts"),
        ("text,label", "tl", {"label": "lable"}, "no column 'lable'; did you mean 'label'"),
        ("text,text,label", "ttl", {}, "several columns 'text'"),
        ("a,b", "tt", {"labelled": False}, "holds the text"),
        ("text,label", "tl", {"head": Head(task="regress", texts=2)}, "first text of the pair"),
    ],
    ids=range(8),
)
def test_doubt_is_explained(header, kinds, more, message, tmp_path):
    with pytest.raises(LoopfoldError, match=message):
        found(tmp_path, header, kinds, **more)


def test_a_label_matches_by_name_or_else_by_index():
    assert label_names(["10", "Good", "2.0", "good", "Good", "bad"]) == ("2", "10", "bad", "Good")
    words, numbers = Labels(["NEGATIVE", "POSITIVE"]), Labels(["1", "2", "3"])
    assert list(map(words.find, ["positive", "0", "1.0", "TRUE", "2", "-1"])) == [
        1,
        0,
        1,
        1,
        None,
        None,
    ]
    assert list(map(numbers.find, ["1", "3", "0"])) == [0, 2, None]
