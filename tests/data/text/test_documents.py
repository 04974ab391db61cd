import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

import loopfold
from loopfold import LoopfoldError
from loopfold.data.sources import find_files
from loopfold.data.text.documents import PIECE, read_pieces
from tests.support import prose

TEXT = prose(40)
RECORDS = [{"id": n, "text": prose(3, n)} for n in range(5)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
LONG_WINDOW = b"\x28\xb5\x2f\xfd\x00\xa8\x11\x00\x00hi"  # a zstd frame with a window of 2 GiB


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def parquet(records):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), sink)
    return sink.getvalue().to_pybytes()


@pytest.fixture
def read(tmp_path):
    def documents(name, data, field=None, encoding=None):
        (tmp_path / name).write_bytes(data)
        pieces = read_pieces(find_files([tmp_path / name]), field, encoding)
        return "".join(p.text + "\0" * p.ends_document for p in pieces).split("\0")[:-1]

    return documents


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_any_ordinary_saving_reads_as_the_clean_file(read, encoding, newline):
    assert read("a.txt", TEXT.replace("\n", newline).encode(encoding)) == [TEXT]
    saved = LINES.replace("\n", newline).encode(encoding)
    assert read("a.jsonl", saved) == [record["text"] for record in RECORDS]


def test_an_accent_at_the_very_end_decides_the_encoding(read):
    text = "plain " * 400_000 + "café"
    assert read("a.txt", text.encode("cp1252")) == [text]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.json", LINES.encode()),
        ("a.json.gz", gzip.compress(LINES.encode())),
        ("a.jsonl.zst", zstd(LINES.encode())),
        ("two-frames.jsonl.zst", zstd(LINES[:9].encode()) + zstd(LINES[9:].encode())),
        ("part-0001", zstd(LINES.encode())),
        ("gaps.jsonl", ("\n" + LINES.replace("\n", "\n \n") + '{"text": null}').encode()),
        ("array.json", json.dumps(RECORDS, indent=2).encode()),
        ("indented.json", "\n".join(json.dumps(r, indent=2) for r in RECORDS).encode()),
        ("content.jsonl", LINES.replace('"text"', '"content"').encode()),
        ("windows.jsonl", LINES.replace("\\n", "\\r\\n").encode()),
        ("a.parquet", parquet(RECORDS)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_formats(read, name, data):
    assert read(name, data) == [record["text"] for record in RECORDS]


def test_a_named_field(read):
    records = [{"text": "no", "body": "yes"}]
    assert read("a.jsonl", json.dumps(records[0]).encode(), "body") == ["yes"]
    assert read("a.parquet", parquet(records), "body") == ["yes"]


@pytest.mark.parametrize("text", ["{a brace} and more\nlines", "[1] a note", "\n\nblank first"])
def test_text_that_begins_like_json_is_text(read, text):
    assert read("a.txt", text.encode()) == [text]


@pytest.mark.parametrize("text", [prose(4000), "字" * 100_000], ids=["words", "no spaces"])
def test_a_long_document_comes_in_bounded_pieces(text, tmp_path):
    (tmp_path / "a").write_bytes(text.encode())
    pieces = list(read_pieces([tmp_path / "a"]))
    assert "".join(piece.text for piece in pieces) == text
    assert max(len(piece.text) for piece in pieces) < 3 * PIECE
    assert [piece.ends_document for piece in pieces] == [False] * (len(pieces) - 1) + [True]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.jsonl", LINES.encode()[:-12], "line 5: broken or cut-off JSON"),
        ("a.jsonl", LINES.encode() + '{"text": "é'.encode()[:-1], "line 6"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, "line 1: .*nested too deeply"),
        ("a.jsonl", b'{"body": "x"}', "line 1 has no field .*'body'.*--field"),
        ("a.jsonl", b'{"text": "x"}\n{"text": 3}', "line 2: 'text' holds 3"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:-20], "cut off"),
        ("a.txt.zst", zstd(TEXT.encode())[:-20], "cut off"),
        ("a.txt.zst", LONG_WINDOW, "compressed with --long"),
        ("a.parquet", parquet(RECORDS)[:-20], "as Parquet"),
        ("a.txt", TEXT.encode("utf-16")[:-1], "cut off"),
        ("a.txt", TEXT.encode() + b"\n\xe9", "line \\d+: .*save the file as UTF-8"),
        ("a.txt", "Все счастливые семьи похожи".encode("cp1251"), "save the file as UTF-8"),  # noqa: RUF001
        ("a.png", bytes(range(256)), "not a text file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_with_the_cause(read, name, data, message):
    with pytest.raises(LoopfoldError, match=f"{name}.*{message}"):
        read(name, data)


def test_a_folder_gives_its_text_files_in_order(tmp_path, caplog):
    for name in ("b.txt", "a.md", "deep/c.txt", ".hidden", ".git/x", "out/x"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    (tmp_path / "empty.txt").touch()
    loopfold.prepare(data=__file__, out=tmp_path / "tokens", tokenizer="bytes")
    (tmp_path / "cover.png").write_bytes(bytes(range(256)))
    found = find_files([tmp_path, tmp_path / "b.txt"], skip=[tmp_path / "out"])
    assert [path.name for path in found] == ["a.md", "b.txt", "c.txt"]
    assert "cover.png" in caplog.text and "b.txt is, is read once" in caplog.text


@pytest.mark.parametrize("text", ["—" * 20, "„Das ist groß“, sagte er.", "« un café\xa0» à l’été"])
def test_windows_1252_that_resembles_other_encodings(read, text):
    assert read("a.txt", text.encode("cp1252")) == [text]


@pytest.mark.parametrize(
    ("text", "saved_as", "given"),
    [
        ("Zażółć gęślą jaźń", "cp1250", "Windows-1250"),
        ("今日は天気がいい", "shift_jis", "shift_jis"),
        ("no mark", "utf-32-be", "utf-32-be"),
        ("a mark", "utf-8-sig", "utf8"),
        ("a mark", "utf-16", "utf-16"),
        ("a mark", "utf-16", "utf-16-le"),
        ("Ã© is valid UTF-8 too", "latin-1", "latin-1"),
    ],
)
def test_a_given_encoding_beats_detection(read, text, saved_as, given):
    assert read("a.txt", text.encode(saved_as), encoding=given) == [text]


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        (b"text", "klingon", "--encoding 'klingon' is unknown"),
        (b"text", "hex", "--encoding 'hex' is unknown"),
        (b"caf\xe9 noir", "utf-8", "a.txt is not utf-8.*--encoding"),
        ("text".encode("utf-16"), "latin-1", "a.txt is not a text file; check --encoding"),
    ],
)
def test_a_wrong_encoding_is_explained(read, data, encoding, message):
    with pytest.raises(LoopfoldError, match=message):
        read("a.txt", data, encoding=encoding)


def test_gzip_may_be_padded_with_zeros(read):
    assert read("a.txt.gz", gzip.compress(TEXT.encode()) + bytes(512)) == [TEXT]


def test_linked_folders_are_read_once(tmp_path):
    for name in ("data", "elsewhere"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "run.json").write_text("{}")
    (tmp_path / "data" / "more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "back").symlink_to(tmp_path / "data")
    assert [path.parent.name for path in find_files([tmp_path / "data"])] == ["more", "data"]


def test_a_file_that_is_named_twice_is_read_once_with_a_warning(book, caplog):
    assert find_files([book, book.parent]) == [book] and "more than once" in caplog.text
