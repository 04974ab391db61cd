import struct

import numpy as np
import pandas
import pytest

import loopfold
from loopfold import LoopfoldError
from loopfold.data.text.store import open_store
from tests.language.chats import learnt_texts
from tests.support import write_jsonl

IDS, END = list(range(1, 201)), 256


def stored(data, tmp_path):
    loopfold.prepare(data=data, tokenizer="bytes", out=tmp_path / "tokens")
    return open_store(tmp_path / "tokens").train.tokens.tolist()


@pytest.mark.parametrize(
    ("header", "dtype"),
    [
        ((), "<u2"),
        ((), "<u4"),
        ((), "<i8"),
        ((20240520, 1, 200), "<u2"),
        ((20240801, 7, 200), "<u4"),
    ],
)
def test_shards_of_any_width_are_the_corpus_and_their_notes_are_not(header, dtype, tmp_path):
    (folder := tmp_path / "shards").mkdir()
    first = np.array(header, "<u4").tobytes().ljust(1024 if header else 0, b"\0")
    (folder / "0.bin").write_bytes(first + np.array(IDS, dtype).tobytes())
    (folder / "README.md").write_text("These are shards. " * 99)
    assert stored(folder, tmp_path) == [END, *IDS, END]


def test_a_folder_with_as_much_text_as_ids_is_ambiguous(tmp_path):
    (folder := tmp_path / "both").mkdir()
    np.array(IDS, "<u2").tofile(folder / "0.bin")
    (folder / "story.txt").write_text("Once. " * 99)
    with pytest.raises(LoopfoldError, match=r"both text, such as story\.txt, and token ids"):
        stored(folder, tmp_path)


@pytest.mark.parametrize("name", ["", "a", "a.bin", "a.idx"])
def test_megatrons_index_gives_the_type_and_the_documents(name, tmp_path):
    (folder := tmp_path / "megatron").mkdir()
    np.array(IDS, "<i4").tofile(folder / "a.bin")
    sizes, offsets, firsts = [50, 30, 120], [0, 200, 320], [0, 2, 3]
    index = struct.pack("<9sQBQQ3i3q3q", b"MMIDIDX", 1, 4, 3, 3, *sizes, *offsets, *firsts)
    (folder / "a.idx").write_bytes(index)
    assert stored(folder / name, tmp_path) == [END, *IDS[:80], END, *IDS[80:], END]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_padding_is_dropped_and_only_labels_are_learnt(suffix, book, tmp_path):
    record = {
        "input_ids": [0, *b"q=a", END, END],
        "attention_mask": [0, 1, 1, 1, 1, 0],
        "labels": [-100, -100, -100, *b"a", END, END],
    }
    data = tmp_path / f"a.{suffix}"
    write_jsonl(data, [record]) if suffix == "jsonl" else pandas.DataFrame([record]).to_parquet(
        data
    )
    loopfold.prepare(data=book, valid=data, tokenizer="bytes", out=tmp_path / "tokens")
    assert learnt_texts(tmp_path / "tokens") == [("q=a<|endoftext|>", "a<|endoftext|>")]


def test_position_ids_part_a_packed_row(tmp_path):
    record = {"input_ids": IDS, "position_ids": [*range(80), *range(120)]}
    data = write_jsonl(tmp_path / "a.jsonl", [record])
    assert stored(data, tmp_path) == [END, *IDS[:80], END, *IDS[80:], END]


def test_a_mask_that_the_first_row_lacks_is_refused(tmp_path):
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"input_ids": IDS}, {"input_ids": IDS, "labels": IDS}]
    )
    with pytest.raises(LoopfoldError, match="line 2 has 'labels', which the first lacks"):
        stored(data, tmp_path)
