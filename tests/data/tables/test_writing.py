import os
import stat
import sys

import pytest

import loopfold
from loopfold import LoopfoldError
from loopfold.data.tables.writing import opened_sheet
from tests.support import contents, reviews, write_csv

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs pipes, links and modes")


def write(out, *cells):
    with opened_sheet(out) as sheet:
        sheet.write(cells)


def test_two_writers_of_one_file_each_leave_only_their_own_rows(tmp_path):
    out = tmp_path / "out.csv"
    with opened_sheet(out) as sheet:
        sheet.write(["slow"])
        write(out, "quick")
        assert out.read_text() == "quick\n"
    assert out.read_text() == "slow\n" and list(tmp_path.iterdir()) == [out]


@posix
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_is_written_through_and_permissions_stay(link, tmp_path):
    (tmp_path / "real.tsv").touch(0o640)
    link(tmp_path / "real.tsv", tmp_path / "out.tsv")
    write(tmp_path / "out.tsv", "a", "b")
    assert (tmp_path / "real.tsv").read_text() == "a\tb\n"
    assert stat.S_IMODE((tmp_path / "out.tsv").stat().st_mode) == 0o640


@posix
def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(tmp_path / "pipe", "a", "b")
        assert reader.read() == "a,b\n" and (tmp_path / "pipe").is_fifo()


def test_out_is_no_file_of_the_model_and_names_a_format(classifier, tmp_path):
    file, before = write_csv(tmp_path / "t.csv", [("text", "y"), *reviews(3)]), contents(classifier)
    for out, message in {
        classifier / "config.json": "a file of the model",
        file: "the input file",
        tmp_path / "out.npy": ".npy is for embeddings",
    }.items():
        with pytest.raises(LoopfoldError, match=message):
            loopfold.predict(classifier, file, out=out)
    assert contents(classifier) == before
