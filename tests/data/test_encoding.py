# ruff: noqa: RUF001
import pytest

from loopfold import LoopfoldError
from loopfold.data.sources import open_text

PLAIN = "id,text\n" + "1,a plain row in English\n" * 50


def read(path, text, encoding):
    path.write_bytes((PLAIN + text).encode(encoding))
    with open_text(path) as file:
        return file.read().removeprefix(PLAIN)


@pytest.mark.parametrize(
    "text",
    [
        "Müller;Köln;Größe",
        "José,São Paulo,Brasília",
        "Søren,Ångström,Tromsø",
        "The café was naïve.",
        "Tea,£5.00",
        "20 °C, 5 km², ± 3 µg",
        "it’s “fine” – really…",
    ],
)
def test_a_western_spreadsheet_is_read(text, tmp_path, caplog):
    assert read(tmp_path / "t.csv", text, "cp1252") == text and not caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["a", "£5", "東京" * 3000, PLAIN + "café"], ids=range(4))
def test_unicode_as_windows_saves_it_is_read_however_little_there_is(text, encoding, tmp_path):
    (tmp_path / "t.txt").write_bytes(text.encode(encoding))
    with open_text(tmp_path / "t.txt") as file:
        assert file.read() == text


def test_too_little_utf_16_without_a_mark_is_refused(tmp_path):
    (path := tmp_path / "t.csv").write_bytes("a,b\n1,2".encode("utf-16-le"))
    with pytest.raises(LoopfoldError, match="--encoding"), open_text(path):
        pass


@pytest.mark.parametrize(
    ("text", "encoding", "guess"),
    [
        ("良い,1\n悪い,0", "shift_jis", "shift_jis"),
        ("東京", "shift_jis", ""),
        ("Bugün hava çok güzel, dışarı çıkalım", "cp1254", "windows-1254"),
        ("2,Yılmaz", "cp1254", "windows-1254"),
        ("да,1\nнет,0", "cp1251", "windows-1251"),
        ("2,Dvořák", "cp1250", "windows-1250"),
    ],
)
def test_another_code_page_is_refused_with_a_guess(text, encoding, guess, tmp_path):
    with pytest.raises(LoopfoldError, match=f"line 52 .*--encoding.*{guess}"):
        read(tmp_path / "t.csv", text, encoding)
