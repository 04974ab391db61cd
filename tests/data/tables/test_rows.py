import csv
import datetime
import gzip
import io
import json
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from loopfold import LoopfoldError
from loopfold.data.tables.rows import RowFile, read_table
from tests.support import write_jsonl

NAMES = ["text", "label"]
ROWS = [
    ['"Fine, I suppose; or is it?', "1"],
    ['A café with a 5" step, and no rail', "0"],
    ["", "1"],
    ['It ends in a mark, as he said"', "0"],
    ['"Wholly quoted"', "1"],
]


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def read(path, content=None, header=None):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    file = RowFile(path, header)
    rows = [row.cells for row in file]
    assert len(rows) == file.count
    return file.names, rows


CLEAN = written([NAMES, *ROWS])
BARE = "".join("\t".join(row) + "\n" for row in [NAMES, *ROWS])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        BARE,
        BARE.encode("utf-8-sig"),
        gzip.compress(BARE.encode("utf-16")),
        written([NAMES, *ROWS], delimiter=";").encode("cp1252"),
        written([NAMES, *ROWS], delimiter="\t", quoting=csv.QUOTE_ALL),
        "sep=|\n" + written([NAMES, *ROWS], delimiter="|"),
        written([NAMES, *ROWS], doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL),
        BARE.replace('said"\t0', 'said"\t0\t'),
        json.dumps({name: dict(enumerate(row[i] for row in ROWS)) for i, name in enumerate(NAMES)}),
        "Given,Found\n" + CLEAN,
        "Reviews of 2020\n\n" + CLEAN.replace("\r\n", "\r\n\r\n") + ",\n",
        written([NAMES, *ROWS[:2], NAMES, *ROWS[2:]]),
        "".join(json.dumps({"text": text, "label": int(label)}) + "\n" for text, label in ROWS),
        json.dumps([dict(zip(NAMES, row, strict=True)) for row in ROWS], indent=1),
    ],
    ids=range(15),
)
def test_however_it_was_saved_it_reads_the_same(content, tmp_path):
    assert read(tmp_path / "rows.csv", content) == (NAMES, ROWS)


def test_parquet_and_workbooks_read_the_same(tmp_path):
    texts, labels = [text or None for text, _ in ROWS], [int(label) for _, label in ROWS]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts, "label": labels}), tmp_path / "p")
    book = openpyxl.Workbook()
    sheet = book.create_sheet("after an empty one")
    for row in [
        ["A title"],
        [],
        [None, *NAMES],
        *([None, *r] for r in zip(texts, labels, strict=True)),
    ]:
        sheet.append(row)
    book.save(tmp_path / "w.xlsx")
    assert read(tmp_path / "p") == read(tmp_path / "w.xlsx") == (NAMES, ROWS)


def test_a_workbooks_cells_read_as_a_csv_files_would(tmp_path, caplog):
    book = openpyxl.Workbook()
    book.active.append(["hidden"])
    book.active.sheet_state = "hidden"
    sheet = book.create_sheet("data")
    sheet.append([])
    sheet.append([None, 12, 2.5, "1.0", True, datetime.datetime(2024, 1, 31), None, "#N/A", "x"])
    book.create_sheet("notes").append(["a note"])
    book.save(tmp_path / "named wrongly.xls")
    file = RowFile(tmp_path / "named wrongly.xls", header=False)
    assert list(file) == [("row 2", ["12", "2.5", "1.0", "True", "2024-01-31", "x"])]
    assert file.names[0] == "column 2" and "only 'data' is read" in caplog.text


@pytest.mark.parametrize("spanned", [1, 2])
def test_an_ods_workbook_reads_the_same_and_its_merged_rows_are_named(spanned, tmp_path, caplog):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(
        f"<table:table-row>{''.join(map(cell.format, row))}</table:table-row>"
        for row in [NAMES, *ROWS]
    ).replace("office:", f'table:number-rows-spanned="{spanned}" office:', 1)
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="one">{rows}</table:table>')
    assert read(tmp_path / "t.ods") == (NAMES, ROWS)
    assert ("has merged rows" in caplog.text) == (spanned > 1)


@pytest.mark.parametrize(
    "content", ["text,label\nZażółć gęślą,1\n", '{"text": "Zażółć gęślą", "label": 1}']
)
def test_a_given_encoding_is_used(content, tmp_path):
    (tmp_path / "t").write_bytes(content.encode("cp1250"))
    assert read_table(tmp_path / "t", encoding="cp1250").columns == [("Zażółć gęślą",), ("1",)]


def test_a_quoted_cell_may_hold_lines_and_delimiters(tmp_path):
    rows = [["1", "two\nlines, with a comma"], ["0", "a\ttab"]]
    for delimiter in ",\t":
        content = written([["label", "text"], *rows], delimiter=delimiter)
        assert read(tmp_path / "t.csv", content)[1] == rows


def test_a_bare_mark_far_down_merges_no_rows(tmp_path):
    rows = [["0", "plain words"]] * 500 + [["1", '"It opens'], ["0", 'and closes"']]
    content = "label\ttext\n" + "".join("\t".join(row) + "\n" for row in rows)
    assert read(tmp_path / "t.tsv", content)[1] == rows


@pytest.mark.parametrize(
    ("content", "names", "count"),
    [
        ("gj04\t1\t\tThe sailors rode.\ngj04\t0\t*\tRode the the.\n", None, 2),
        ("good,What a film it was\nbad,Never again for me\ngood,Go and see it\n", None, 3),
        ("Quality,good\nNever again for me,bad\nGo and see it,good\n", None, 3),
        ("0,1\nI liked it a lot,1\nNot for me,0\n", "0", 2),
        ("What did you think of it?,Out of five\nI liked it a lot,5\nNot for me,1\n", "What", 2),
        ("Meinung;Urteil\nSehr gut, wirklich gut;gut\nNie wieder so etwas;mies\n", "Meinung", 2),
    ],
    ids=range(6),
)
def test_the_header_is_found(content, names, count, tmp_path):
    found, rows = read(tmp_path / "t.csv", content)
    assert found[0].startswith(names or "column 1") and len(rows) == count
    assert len(read(tmp_path / "t.csv", header=not names)[1]) == count + (1 if names else -1)


@pytest.mark.parametrize("header", ["", "review\n"])
@pytest.mark.parametrize("name", ["t.txt", "t.csv"])
@pytest.mark.parametrize(
    "texts",
    [
        ["Great film, loved it"],
        ["Great phone, I love it", "Bad, went back", "I paid $1,000 for it", "Slow, but it works"],
        [*(f"Day {day} was fine" for day in range(30)), "Good,but slow"],
        ["Great film, loved it", "Slow, but worth it", "Well, no"],
        ["No commas in this one", "One, two, three", "", "Fine; just fine", "The end."],
    ],
    ids=range(5),
)
def test_a_single_column_keeps_its_commas_and_its_empty_rows(texts, name, header, tmp_path):
    assert read(tmp_path / name, header + "\n".join(texts) + "\n\n")[1] == [[t] for t in texts]
    quoted = header + written([text] for text in [*texts, ""])
    assert read(tmp_path / "t.csv", quoted)[1] == [[text] for text in [*texts, ""]]


@pytest.mark.parametrize(
    "content",
    [
        "Zoë\tB-PER\nran\tO\n\t\n#\tO\n",
        "word\ttag\nZoë\tB-PER\nran\tO\n\n#\tO\n",
        "1 Zoë B-PER\n2 ran O\n\n1 # O\n",
        "-DOCSTART- -X- O\n\nZoë NNP B-PER\r\nran VBD O\n\n\n# SYM O",
    ],
)
def test_conll_is_known_by_its_content(content, tmp_path):
    sentences = [[["Zoë", "ran"], ["B-PER", "O"]], [["#"], ["O"]]]
    assert read(tmp_path / "train.txt", content) == (["tokens", "tags"], sentences)


def test_squad_gives_a_row_for_each_question(tmp_path):
    asked = [{"id": n, "question": "Who?", "answers": [{"text": "Zoë"}] * n} for n in (0, 1)]
    content = json.dumps({"data": [{"paragraphs": [{"context": "Zoë ran.", "qas": asked}]}]})
    names, rows = read(tmp_path / "dev.json", content)
    assert names == ["id", "context", "question", "answers"]
    assert rows == [["0", "Zoë ran.", "Who?", []], ["1", "Zoë ran.", "Who?", [{"text": "Zoë"}]]]


def test_conllu_gives_its_words_and_parts_of_speech(tmp_path):
    rows = [("1-2", "don't", "_"), ("1", "do", "AUX"), ("2", "n't", "PART")]
    lines = ["\t".join([n, word, "_", tag, *"______"]) for n, word, tag in rows]
    content = "\n".join(["# text = don't", *lines])
    assert read(tmp_path / "t.conllu", content)[1] == [[["do", "n't"], ["AUX", "PART"]]]


def test_a_key_that_comes_late_is_a_column(tmp_path):
    path = write_jsonl(tmp_path / "t.jsonl", [{"text": "a"}] * 300 + [{"note": 1.5}])
    names, rows = read(path)
    assert (names, rows[0], rows[-1]) == (["text", "note"], ["a", ""], ["", "1.5"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "text,label\n", "no rows"),
        ("t.csv", "text,label\nfine,1\nwell, no,0\n", "line 3 has 3 cells"),
        ("t.csv", 'text,label\n"a, b",1\n"open,0\nnext,1\n', "line 3: a quotation mark"),
        ("t.conll", "Zoë\tB-PER\nran\n", "line 2: 'ran' has no tag"),
        ("t.xlsx", b"PK\x03\x04 and no more", "as an xlsx workbook"),
        ("t.xls", b"\xd0\xcf\x11\xe0 and so on", "save it as xlsx"),
        ("t.json", '{"data": [{"paragraphs": [{}]}]}', "looks like SQuAD"),
        ("t.jsonl", '{"text": ' + "[" * 50 + "]" * 50 + "}", "nested over 32 deep"),
    ],
    ids=range(8),
)
def test_what_cannot_be_read_is_explained(name, content, message, tmp_path):
    with pytest.raises(LoopfoldError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize(
    "further",
    [
        [["Start Date", "How old are you?", "Again?"], ['{"ImportId":"a"}'] * 3],
        [["Start Date", "How old are you?", "Again?"]],
        [["", "Open-Ended Response", "Response"]],
        [],
    ],
    ids=range(4),
)
def test_a_surveys_further_headers_are_skipped(further, tmp_path):
    names = ["StartDate", "Q1", "Q2"]
    rows = [["2024-03-01", "unknown", "Maybe"]]
    rows += [[f"2024-03-0{n} 10:00:00", f"3{n}", ["No", "Yes"][n % 2]] for n in range(1, 7)]
    assert read(tmp_path / "t.csv", written([names, *further, *rows])) == (names, rows)


@pytest.mark.parametrize(("sales", "count"), [("1,200", 4), ("250", 5), ("5000", 5)])
def test_a_last_row_named_total_is_left_out_only_if_it_adds_up(sales, count, tmp_path):
    rows = [["firm", "sales", "grew"], *([f"Firm {c}", 300, "yes"] for c in "abcd")]
    assert len(read(tmp_path / "t.csv", written([*rows, ["Total", sales, ""]]))[1]) == count


@pytest.mark.parametrize(
    "above", ["Reviews of 2020\n\ntext", "# from the shop\ntext", "reviewBody"]
)
def test_a_list_of_texts_may_have_a_title_and_a_name(above, tmp_path):
    assert read(tmp_path / "t.csv", f"{above}\nI liked it\nNo\n")[1] == [["I liked it"], ["No"]]
