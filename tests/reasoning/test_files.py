import csv
import json
from fractions import Fraction
from random import Random
from string import ascii_lowercase

import numpy as np
import pandas as pd
import pytest
import torch

from loopfold import LoopfoldError
from loopfold.data.in_memory import as_file
from loopfold.data.tables.rows import RowFile
from loopfold.reasoning import files
from loopfold.reasoning.files import as_written, open_prompts, read_written, rows_of
from loopfold.reasoning.options import Reading
from tests.support import write_csv, write_jsonl, write_workbook


def strings(symbols, sizes, count=30, between=""):
    rng = Random(0)
    return [between.join(rng.choices(symbols, k=rng.choice(sizes))) for _ in range(count)]


def grid(maze):
    return "\n".join(maze[start : start + 4] for start in range(0, len(maze), 4))


FLAT = ["# S #  G   # #  ", "  G #   S ##    ", "* S    #   G#  #"]
FLAT += [f"{walls[:6]}S{walls[6:]}G " for walls in strings("#  ", [13])] + ["# S    # G  ### "]
MAZES = [(maze, maze.replace("S ", "So")) for maze in FLAT]
GRIDS = [(grid(maze), grid(path)) for maze, path in MAZES]
WORDS = strings(ascii_lowercase, range(2, 9))
COMMANDS = ["hop", *strings(["hop", "spin", "twice", "and"], [2, 3, 4], between=" ")]
KINDS = {
    "mazes": MAZES,
    "grids": GRIDS,
    "walls of bars": [(maze.replace("\n", "|"), path.replace("\n", "|")) for maze, path in GRIDS],
    "reversal": [("text", "txet"), *((word, word[::-1]) for word in WORDS)],
    "letters": [(word, word[1:] + "z") for word in WORDS],
    "classes": [(word, "yes" if "a" in word else "no") for word in WORDS],
    "bits": [("0", "1"), *((bits, bits[0]) for bits in strings("01", [2, 3, 4], between=" "))],
    "three bits": [(bits, bits[0]) for bits in strings("01", [3], between=" ")],
    "zeros": [(f"00{digits}", f"12{digits}") for digits in strings("0123456789", [79])],
    "dots": [(f".{digits}", f"1{digits}") for digits in strings("..123456789", [80])],
    "commands": [(command, command.upper()) for command in COMMANDS],
    "lists": [(numbers, numbers[::-1]) for numbers in strings("123", [3], between=",")],
    "tags": [(word, "O") for word in strings("ab", [2, 3], between=" ")],
}


def read(path, text=None, **reading):
    if text is not None:
        path.write_bytes(text.encode())
    return [problem[:2] for problem in read_written([path], Reading(**reading))]


def prompts(path, text=None, reading=Reading()):  # noqa: B008
    if text is not None:
        path.write_bytes(text.encode())
    file = open_prompts(path, reading)
    found = [problem.prompt for _, problem in rows_of(file, reading, answered=False)]
    assert len(found) == file.count
    return found


@pytest.mark.parametrize("header", [None, ("puzzle", "solution"), ("x", "y"), ("start", "end")])
@pytest.mark.parametrize("kind", KINDS)
def test_two_columns_are_read_as_written_with_any_header_or_none(kind, header, tmp_path):
    pairs = KINDS[kind]
    rows = [header, *pairs] if header else pairs
    for dialect in {}, {"delimiter": "\t"}, {"delimiter": ";"}, {"quoting": csv.QUOTE_ALL}:
        path = write_csv(tmp_path / "t.csv", rows, **dialect)
        assert read(path) == pairs
        assert prompts(path) == [prompt for prompt, _ in pairs]


@pytest.mark.parametrize("header", [[], ["prompt"], ["quizzes"]])
@pytest.mark.parametrize("name", ["t.csv", "t.txt"])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("reversal", "lists")])
def test_a_single_column_loses_no_prompt(kind, name, header, tmp_path):
    given = [prompt for prompt, _ in KINDS[kind]]
    assert prompts(write_csv(tmp_path / name, [[cell] for cell in header + given])) == given


@pytest.mark.parametrize("kind", ["mazes", "grids", "three bits", "zeros", "commands"])
def test_a_single_column_may_have_an_unusual_name(kind, tmp_path):
    given = [prompt for prompt, _ in KINDS[kind]]
    assert prompts(write_csv(tmp_path / "t.csv", [[cell] for cell in ["board", *given]])) == given


@pytest.mark.parametrize("pairs", [MAZES, GRIDS, KINDS["zeros"]], ids=["mazes", "grids", "zeros"])
def test_every_format_keeps_every_space_and_digit(pairs, tmp_path):
    names = ["source", "question", "answer", "rating"]
    rows = [["made up", *pair, 4] for pair in pairs]
    frame = pd.DataFrame(rows, columns=names)
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_json(tmp_path / "t.json")
    windows = [[str(cell).replace("\n", "\r\n") for cell in row] for row in [names, *rows]]
    paths = [
        write_csv(tmp_path / "t.csv", windows),
        write_csv(tmp_path / "t.tsv", [names, *rows], delimiter="\t"),
        write_workbook(tmp_path / "t.xlsx", Sheet=[names, *rows]),
        write_jsonl(tmp_path / "t.jsonl", [dict(zip(names, r, strict=True)) for r in windows[1:]]),
        tmp_path / "t.parquet",
        tmp_path / "t.json",
    ]
    for path in paths:
        assert read(path) == pairs
    for path in paths[:3]:
        assert [tuple(row.cells[1:3]) for row in open_prompts(path, Reading())] == pairs
    for data in pairs, frame:
        with as_file(data, "data") as path:
            assert read(path) == pairs


def test_other_tables_still_lose_the_spaces_around_their_cells(tmp_path):
    path = write_csv(tmp_path / "t.csv", [["text", "label"], [" a b ", " c"]])
    assert [row.cells for row in RowFile(path)] == [["a b", "c"]]


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ("abc,cba", [("abc", "cba")]),
        ("abc,cba\nab,ba\nba,ab", [("abc", "cba"), ("ab", "ba"), ("ba", "ab")]),
        ("abc,yes\nab,no\nb,no", [("abc", "yes"), ("ab", "no"), ("b", "no")]),
        ("1 0 1, 0\n1 1, 0\n", [("1 0 1", "0"), ("1 1", "0")]),
        ("abc, cba\nab, ba\n", [("abc", "cba"), ("ab", "ba")]),
        ('prompt, answer\na, "b, c"\n d, " e"\n', [("a", "b, c"), (" d", " e")]),
        ('a, "b, c"\nb, "c, a"\n', [("a", "b, c"), ("b", "c, a")]),
        (" S#, o#\n #S, #o\n", [(" S#", " o#"), (" #S", " #o")]),
        ("101,input\n110,carry", [("101", "input"), ("110", "carry")]),
        ("S  #,So #\nS# #,S# #", [("S  #", "So #"), ("S# #", "S# #")]),
        ("..3,.13\n123,123\n.21,321", [("..3", ".13"), ("123", "123"), (".21", "321")]),
        ("input,output,rating\n,,-\nab,ba,1\nba,ab,2\n", [("ab", "ba"), ("ba", "ab")]),
        ("x,y\n101,1", [("101", "1")]),
        ("start,end\nabc,cba\nbca,acb", [("abc", "cba"), ("bca", "acb")]),
        ("0,1\n#.S,#oS\n.#S,o#S", [("#.S", "#oS"), (".#S", "o#S")]),
        ("101|1\n11|0\n", [("101", "1"), ("11", "0")]),
        ("# parity\n101 1\n11 0\n", [("101", "1"), ("11", "0")]),
        ("#.S #oS\n.#S o#S\n", [("#.S", "#oS"), (".#S", "o#S")]),
        ('"x" "y"\n"1" "1 0" "1"\n"2" "1 1" "0"\n', [("1 0", "1"), ("1 1", "0")]),
        ("3,1,2;1,2,3\n2,1,1;1,1,2\n", [("3,1,2", "1,2,3"), ("2,1,1", "1,1,2")]),
        ("prompt,answer\na;b,c\nb;a,c\n", [("a;b", "c"), ("b;a", "c")]),
        (
            "Problems\n\nprompt,answer\n1,1\n10,1\n11,0\nSource: us\n",
            [("1", "1"), ("10", "1"), ("11", "0")],
        ),
        (
            "IN: hop OUT: HOP\r\n\r\nIN: hop, hop OUT: HOP HOP",
            [("hop", "HOP"), ("hop, hop", "HOP HOP")],
        ),
        ("a B-X\nb O\n\nb O\n", [(["a", "b"], ["B-X", "O"]), (["b"], ["O"])]),
    ],
)
def test_small_typed_files_are_read(text, pairs, tmp_path):
    assert read(tmp_path / "t.txt", text) == pairs


@pytest.mark.parametrize(
    ("text", "given"),
    [
        ("IN: hop twice\nIN: spin OUT: SPIN\nIN: hop OUT:", ["hop twice", "spin", "hop"]),
        ("IN: hop\n", ["hop"]),
        ("prompt\n3,1,2\n2,1,1\n", ["3,1,2", "2,1,1"]),
        ("numbers\n3,1\n2,1\n", ["3,1", "2,1"]),
        ("3,1,2\n2,1\n4,3,2,1\n", ["3,1,2", "2,1", "4,3,2,1"]),
        ("1 , 2\n3 , 4\n", ["1 , 2", "3 , 4"]),
        ("if a, then b\nif b, then c\n", ["if a, then b", "if b, then c"]),
        ("abcd\nxy\n", ["abcd", "xy"]),
        ("# small mazes\nprompt\n# S\n#S \n", ["# S", "#S "]),
        ("id,board\n7,# S\n9,#S \n", ["# S", "#S "]),
        (",board\n7,# S\n9,#S \n", ["# S", "#S "]),
        ("solution,board\n#oS,# S\n", ["# S"]),
        ("source,question,rating\nus,# S,1\n", ["# S"]),
    ],
)
def test_the_prompts_to_answer_are_found(text, given, tmp_path):
    assert prompts(tmp_path / "t.txt", text) == given


@pytest.mark.parametrize(
    ("header", "row", "reading"),
    [
        ("quizzes,solutions", "{p},{a}", {}),
        ("result,question", "{a},{p}", {}),
        ("answer,board", "{a},{p}", {}),
        ("prompt,index", "{p},{a}", {}),
        (",start,end", "{n}7,{p},{a}", {}),
        (",0,1", "{n},{p},{a}", {}),
        ("Unnamed: 0,start,end", "{n},{p},{a}", {}),
        ("start,end,puzzle_id", "{p},{a},p{n}", {}),
        ("", "{n},{p},{a}", {}),
        ("source,puzzle,solution", "us,{p},{a}", {}),
        ("solution,puzzle", "{p},{a}", {"text": "solution"}),
        ("one,two,three", "{a},us,{p}", {"text": "three", "target": "1"}),
        ("", "{a},{p}", {"target": "1"}),
        ("1,2", "{p},{a}", {"header": True}),
    ],
)
def test_the_two_columns_are_found_among_others(header, row, reading, tmp_path):
    lines = [row.format(n=n, p=prompt, a=answer) for n, (prompt, answer) in enumerate(MAZES)]
    path = tmp_path / "t.csv"
    path.write_text("\n".join([header, *lines]))
    assert read_written([path], Reading(**reading)) == [
        (*pair, f"{path}, line {n}") for n, pair in enumerate(MAZES, 2)
    ]


def test_a_doubtful_header_is_named_and_a_flag_decides(tmp_path, caplog):
    path = tmp_path / "t.csv"
    assert len(read(path, "hello,world\nab,ca\nac,fa\n")) == 2
    assert "is taken for the header" in caplog.text
    assert len(read(path, header=False)) == 3
    with pytest.raises(LoopfoldError, match="may be the header or a row"):
        prompts(path)
    assert prompts(path, reading=Reading(header=True)) == ["ab", "ac"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c\n4,2,3\n7,5,6", "columns a, b, c, name .* --text .* --target"),
        ("id,prompt\n1,ab\n2,ba", "no column 'completion'"),
        ("1 0 1\n0 1 1\n", "only one column"),
        ("prompt,answer\n1,1\n   ,0\n", "line 3: the prompt is empty"),
        ("# S,#oS\n#S ,#So\nS# ,S#o\n# S\n", "line 4: the completion is empty"),
        ("# S\n#S ,#So\nS# ,S#o\n", "line 1: the completion is empty"),
        ("IN: a OUT: A\nIN: b\n", "line 2: the completion is empty"),
        ("IN: a OUT: A\nIN: b OUT: B\nc OUT: C\n", "line 3 does not begin with IN:"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, message, tmp_path):
    with pytest.raises(LoopfoldError, match=message):
        read(tmp_path / "t.txt", text)


def test_digits_that_a_spreadsheet_rounded_are_not_learnt_in_silence(tmp_path, caplog):
    path = write_workbook(tmp_path / "t.xlsx", Sheet=[("puzzle", "solution"), (8.003e80, "1")])
    with pytest.raises(LoopfoldError, match="row 2: the prompt is stored as the number"):
        read(path)
    read(tmp_path / "t.csv", "puzzle,solution\n8.003E+80,8.163E+80\n")
    assert "line 2, column 'puzzle': a spreadsheet may have rounded" in caplog.text


def test_a_folder_is_read_in_order_with_its_repeats_up_to_the_limit(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": [2, 1], "completion": [1, 2]}])
    (tmp_path / "b.json").write_text(json.dumps([{"prompt": [[1], [2]], "completion": 10**30}] * 2))
    assert read(tmp_path) == [(["2", "1"], ["1", "2"]), *[([["1"], ["2"]], str(10**30))] * 2]
    monkeypatch.setattr(files, "MAX_ROWS", 2)
    with pytest.raises(LoopfoldError, match=r"b\.json: there are over 2 rows"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (" a\r\n b ", " a\n b "),
        (0, "0"),
        (Fraction(1, 2), "1/2"),
        ((10, "a b", " "), ["10", "a b", " "]),
        (range(2), ["0", "1"]),
        (np.float32(1.1), "1.1"),
        (np.array([[1, 0], [0, 1]]), [["1", "0"], ["0", "1"]]),
        ([torch.tensor([1, 0]), (np.int64(2), np.str_("#"))], [["1", "0"], ["2", "#"]]),
    ],
)
def test_pythons_values_become_text(value, text):
    assert as_written(value, value, "here") == (text, text, "here")
    assert as_written(value, None, "here").answer == ""


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (" \n", "is empty"),
        ([], "is empty"),
        ([[], [" "]], "is empty"),
        (np.zeros((1, 1, 1)), "has lists more than two deep"),
        ([1, [2]], "mixes symbols with lists"),
        ([{"a": 1}], "holds a dict"),
        (iter("ab"), "holds a str.*iterator"),
    ],
)
def test_a_value_that_is_no_problem_is_refused_with_its_place(value, message):
    with pytest.raises(LoopfoldError, match=f"here: the prompt {message}"):
        as_written(value, "1", "here")
    with pytest.raises(LoopfoldError, match=f"here: the completion {message}"):
        as_written("1", value, "here")
