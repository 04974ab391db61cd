"""Several sources in one run, and tokens that exist already."""

import json
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch

import loopfold
from loopfold import LoopfoldError
from loopfold.data.text.store import Mixture, Split, Store, open_store
from loopfold.data.text.tokenizer import given_tokenizer
from loopfold.data.text.windows import MixedWindows, Windows
from tests.support import TINY, prose, write_jsonl

SMALL = TINY | {"layout": "1", "experts": None, "steps": 4, "save_every": 2}
DOCUMENTS = [prose(4, seed)[:60] for seed in range(5)]


@pytest.fixture
def sums(tmp_path):
    path = tmp_path / "sums.txt"
    path.write_text("".join(f"{n}+{n}={2 * n}\n" for n in range(300)))
    return path


def test_sources_get_their_shares_evenly_and_repeat_no_row_too_soon():
    splits = (Split(np.arange(1000) + 1000 * n, [[0, 1000]], -1, 1) for n in range(3))
    stores = [Store(None, split, split, {}) for split in splits]
    windows = MixedWindows(Mixture(stores, "abc", (0.3, 0.1, 0.6)), 1, Windows)
    rows = windows.shuffled(0, range(1000))[:, 0].tolist()
    for first in range(0, 1000, 10):
        assert Counter(row // 1000 for row in rows[first : first + 10]) == {0: 3, 1: 1, 2: 6}
    assert len(set(rows)) == 1000 and windows.shuffled(0, range(7, 9))[:, 0].tolist() == rows[7:9]


def test_a_mixture_scores_each_source_and_resumes_exactly(book, sums, tmp_path, fail_at_step):
    options = SMALL | {"data": [book, sums], "weights": [3, 1]}
    result = loopfold.train_lm(out=tmp_path / "whole", **options)
    own = result["bits_per_byte_by_source"]
    assert result["bits_per_byte"] == pytest.approx(0.75 * own[str(book)] + 0.25 * own[str(sums)])
    assert loopfold.evaluate(tmp_path / "whole")["bits_per_byte_by_source"] == pytest.approx(own)
    assert f"Held-out score on {sums.name}" in (tmp_path / "whole/report.html").read_text("utf-8")
    with fail_at_step(3):
        loopfold.train_lm(out=tmp_path / "run", **options)
    assert loopfold.train_lm(out=tmp_path / "run", **options)["bits_per_byte_by_source"] == own
    with pytest.raises(LoopfoldError, match="another weights"):
        loopfold.train_lm(out=tmp_path / "run", **options | {"weights": [1, 1]})
    study = loopfold.compare(
        ["1", "2"],
        out=tmp_path / "study",
        seeds=1,
        **{k: v for k, v in options.items() if k != "layout"},
    )
    assert result["bits_per_byte"] in [row["score"] for row in study["ranking"]]


def test_prepared_stores_mix_with_each_other_and_with_text(book, sums, tmp_path):
    a, b, other = (tmp_path / name for name in ("a", "b", "other"))
    loopfold.prepare(data=book, out=a, vocab_size=300)
    loopfold.prepare(data=sums, out=b, tokenizer=str(a))
    loopfold.prepare(data=sums, out=other, tokenizer="bytes")
    options = SMALL | {"vocab_size": None}
    ready = loopfold.train_mlm(data=[a, b], out=tmp_path / "ready", **options)
    mixed = loopfold.train_mlm(data=[a, sums], out=tmp_path / "mixed", **options)
    assert ready["loss"] == mixed["loss"] and len(ready["loss_by_source"]) == 2
    with pytest.raises(LoopfoldError, match=r"other was prepared with another tokenizer than .*a;"):
        loopfold.train_lm(data=[a, other], out=tmp_path / "run", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1]}, "1 numbers for the 2 paths"),
        ({"weights": [1, 0]}, "weight of 0"),
        ({"weights": [1, -1]}, "at least 0"),
        ({"weights": [1, 1], "context": 4096}, "too short for one row"),
    ],
)
def test_weights_that_do_not_fit_are_refused(options, message, book, sums, tmp_path):
    with pytest.raises(LoopfoldError, match=message):
        loopfold.train_lm(data=[book, sums], out=tmp_path / "run", **SMALL | options)
    assert not (tmp_path / "run/run.json").exists()


def parquet(path, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


def llm_c(path, flat):
    header = np.array([20240520, 1, len(flat), *[0] * 253], "<u4")
    path.write_bytes(header.tobytes() + flat.astype("<u2").tobytes())


WRITERS = {
    "16.bin": lambda path, rows, flat: flat.astype("<u2").tofile(path),
    "32.bin": lambda path, rows, flat: flat.astype("<u4").tofile(path),
    "headed.bin": lambda path, rows, flat: llm_c(path, flat),
    "unended.npy": lambda path, rows, flat: np.save(path, flat[:-1]),
    "rows.npy": lambda path, rows, flat: np.save(path, np.asfortranarray(rows).astype(">i4")),
    "lists.parquet": lambda path, rows, flat: parquet(path, id=range(6), input_ids=[*rows, None]),
    "packed.parquet": lambda path, rows, flat: parquet(path, tokens=np.array_split(flat, 3)),
    "flat.parquet": lambda path, rows, flat: parquet(path, tokens=flat),
}


@pytest.mark.parametrize("name", WRITERS)
def test_token_files_give_the_store_of_their_text(name, tmp_path):
    tokenizer, texts = (
        given_tokenizer("bytes"),
        [text.encode("ascii", "replace").decode() for text in DOCUMENTS],
    )
    rows = tokenizer.encode(texts)
    (folder := tmp_path / "shards").mkdir()
    WRITERS[name](folder / name, rows, np.array([[*row, tokenizer.end] for row in rows]).flatten())
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": text} for text in texts])
    for data, out in (text, "a"), (folder, "b"):
        loopfold.prepare(data=data, tokenizer="bytes", out=tmp_path / out)
    a, b = open_store(tmp_path / "a").train, open_store(tmp_path / "b").train
    assert np.array_equal(a.tokens, b.tokens) and a.bytes_per_token == b.bytes_per_token == 1


@pytest.mark.parametrize(
    ("content", "tokenizer", "message"),
    [
        (np.arange(300), "bytes", "token 258 has the id 257, but .* from 0 to 256"),
        (np.arange(-1, 99), "bytes", "token 1 has the id -1"),
        (np.arange(99), None, "give the --tokenizer"),
        (np.ones(99), "bytes", "holds float64"),
        (np.array([torch.ones(1), None], object), "bytes", "cannot read token ids"),
    ],
)
def test_bad_token_files_are_refused(content, tokenizer, message, tmp_path):
    np.save(tmp_path / "ids.npy", content)
    with pytest.raises(LoopfoldError, match=message):
        loopfold.train_lm(data=tmp_path / "ids.npy", tokenizer=tokenizer, out=tmp_path / "run")
    assert not (tmp_path / "run/run.json").exists()


def test_separate_documents_holds_in_training_and_in_eval(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": prose(1, n)} for n in range(200)])
    apart = loopfold.train_lm(data=data, out=tmp_path / "run", separate_documents=True, **SMALL)
    assert loopfold.evaluate(tmp_path / "run")["bits_per_byte"] == pytest.approx(
        apart["bits_per_byte"]
    )
    config = json.loads((path := tmp_path / "run/config.json").read_text())
    path.write_text(json.dumps(config | {"separate_documents": False}))
    assert loopfold.evaluate(tmp_path / "run")["bits_per_byte"] != pytest.approx(
        apart["bits_per_byte"]
    )
