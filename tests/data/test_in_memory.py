import datetime
import os
import pickle
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pytest

from loopfold import LoopfoldError
from loopfold.data.in_memory import as_file, is_in_memory
from loopfold.data.sources import find_files, fingerprint
from loopfold.data.tables.cells import number
from loopfold.data.tables.rows import RowFile, read_table
from loopfold.data.text.documents import read_pieces

PAIRS = [("text", "label"), ("1", "2"), ("3", "4"), ("5", "6"), ("Total", "12")]
RECORDS = [{"text": text, "label": label} for text, label in PAIRS]
COLUMNS = {"text": [text for text, _ in PAIRS], "label": [label for _, label in PAIRS]}
CHAT = [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Hello."}]
Pair = namedtuple("Pair", "text label")


def rows(value, labelled=True):
    assert is_in_memory(value)
    with as_file(value, "data", labelled) as path:
        file = RowFile(path)
        return file.names, [row.cells for row in file]


def pieces(value):
    assert is_in_memory(value)
    with as_file(value, "data") as path:
        return list(read_pieces(find_files([path])))


@pytest.mark.parametrize(
    "make",
    [
        lambda: PAIRS,
        lambda: iter(PAIRS),
        lambda: RECORDS,
        lambda: COLUMNS,
        lambda: [Pair(*pair) for pair in PAIRS],
        lambda: np.array(PAIRS),
        lambda: np.array(PAIRS, [("text", "U9"), ("label", "U9")]),
        lambda: pd.DataFrame(RECORDS, index=list("abcde")),
        lambda: pyarrow.table(COLUMNS),
        lambda: pytest.importorskip("datasets").Dataset.from_dict(COLUMNS),
    ],
)
def test_every_form_gives_every_row_and_none_is_a_header_or_a_total(make):
    assert rows(make()) == (["text", "label"], list(map(list, PAIRS)))


def test_the_last_item_is_the_label_unless_there_are_no_labels():
    assert rows([("a b", "c d", 1)])[0] == ["text", "text_pair", "label"]
    assert rows([("a b", "c d")], labelled=False)[0] == ["text", "text_pair"]
    assert rows([(["Al", "ran"], ["B-PER", "O"])])[0] == ["tokens", "tags"]
    assert rows(np.eye(3))[0] == ["column 1", "column 2", "label"]
    assert rows(np.eye(2), labelled=False)[0] == ["column 1", "column 2"]


def test_a_single_record_is_one_row():
    assert rows([{"a": [1, 2], "b": [3, 4]}]) == (["a", "b"], [[["1", "2"], ["3", "4"]]])


def test_a_frame_keeps_its_types_and_gaps():
    frame = pd.DataFrame(
        {
            0: np.array([1.1, np.nan], "float32"),
            ("whole", "number"): pd.array([2**60 + 1, None], "Int64"),
            "day": pd.to_datetime(["2024-01-31", None]),
            "wait": pd.to_timedelta(["90s", None]),
            "grade": pd.Categorical([3, None]),
            "flag": [np.True_, None],
            "list": [np.array([1, 2]), None],
            "word": ["1.234", pd.NA],
        }
    )
    with as_file(frame, "data") as path:
        table, (first, second) = read_table(path), RowFile(path)
    assert table.names[:2] == ["0", "whole number"] and table.categories == {"grade"}
    assert first.cells[:4] == ["1.1", str(2**60 + 1), "2024-01-31", "90.0"]
    assert first.cells[4:] == ["3", "True", ["1", "2"], "1.234"] and set(second.cells) == {""}
    assert [number(first.cells[at], ",") for at in (0, 7)] == [1.1, 1234]
    moment = datetime.datetime(2024, 1, 31, 9, 30)
    assert rows([(np.datetime64(moment, "ns"), np.int8(1))])[1] == [[str(moment), "1"]]


@pytest.mark.parametrize("kind", [list, tuple, iter, np.array, pd.Series])
def test_each_text_is_a_document(kind):
    texts = ["Some text.", '{"text": "not JSON"}', "今日は天気がいい。\nTwo lines"]
    assert pieces(kind(texts)) == [(text, True, None) for text in texts]


@pytest.mark.parametrize(
    "value",
    [[CHAT], [{"messages": CHAT}], pd.DataFrame({"messages": [CHAT]}), [("Hello?", "Hello.")]],
)
def test_chats_and_pairs_are_conversations(value):
    (piece,) = pieces(value)
    assert piece.conversation.messages == CHAT and piece.conversation.place == "data, row 1"


def test_equal_data_has_an_equal_fingerprint_and_leaves_no_file():
    found = []
    for value in RECORDS, pd.DataFrame(RECORDS), COLUMNS, RECORDS[1:]:
        with as_file(value, "data") as path:
            found.append(fingerprint(find_files([path])))
        assert not path.parent.exists()
    assert found[0] == found[1] == found[2] != found[3]


def test_messages_name_the_argument_even_for_a_copy_of_the_path():
    with as_file([{"text": "a"}, {"text": "b"}, {"text": 3}], "valid") as path:
        for copy in path, Path(os.fspath(path)), pickle.loads(pickle.dumps(path)):
            file = RowFile(copy)
            assert file.place(list(file)[2], 0) == "valid, row 3, column 'text'"
            with pytest.raises(LoopfoldError, match=r"^valid, row 3: 'text' holds 3"):
                list(read_pieces(find_files([copy])))


@pytest.mark.parametrize(
    "paths",
    [
        ["trian.txt"],
        ["corpus"],
        ["no such/file.jsonl"],
        ["my corpsu"],
        ["my corpus/part one"],
        ["/no such/folder"],
        ["数据"],
        ["a note", "other words", "and more"],
        [Path("x y"), "z w"],
        "some text",
        [],
        None,
    ],
)
def test_paths_are_never_taken_for_text(paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my corpus").mkdir()
    Path("a note").touch()
    assert not is_in_memory(paths)
    assert is_in_memory(
        ["Good", "Read it and/or weep.", "long " * 9999, "今天天气很好。", "a\0b c"]
    )


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (pd.DataFrame({"text": []}), "data is empty"),
        (iter([]), "data is empty"),
        ([("a", "b"), ("c", "d", "e")], "data, row 2 is a row of 3, but row 1 is a row of 2"),
        ([("a", "b"), "c d"], "data, row 2 is a text"),
        ([("a", "b"), ()], r"data, row 2 is \(\)"),
        ([("a", object())], "data, row 1: .*object"),
        ([pd.DataFrame(RECORDS)], "data, row 1"),
        ({"text": ["a", "b"], "label": [1]}, "'label' has 1 values, and 'text' has 2"),
        (RECORDS[0], "'text' is not a list"),
        (pd.DataFrame([[1, 2]], columns=[1, "1"]), "several columns '1'"),
        ((np.eye(3), np.ones(3)), "inputs and their labels"),
        (iter(["a.txt", "b.txt"]), "yields paths"),
    ],
)
def test_a_wrong_shape_is_explained(value, message):
    with pytest.raises(LoopfoldError, match=message):
        rows(value)


def test_what_the_command_imports_at_its_start_is_light():
    modules = "loopfold.data.in_memory, loopfold.data.tables.cells, loopfold.data.tables.writing"
    heavy = "{'numpy', 'pandas', 'pyarrow', 'torch', 'chardet'}"
    code = f"import sys, {modules}, loopfold.data.sources; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
