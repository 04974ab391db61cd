import numpy as np
import pytest
import tokenizers
import torch

import loopfold
from loopfold import LoopfoldError
from loopfold.data.text.store import Split, open_store
from loopfold.data.text.tokenizer import END, given_tokenizer
from loopfold.data.text.windows import Windows
from tests.support import contents, prose


def prepared(out, **options):
    loopfold.prepare(out=out, **options)
    return open_store(out)


def test_the_byte_tokenizer_gives_each_byte_its_value_even_in_the_end_tokens_name():
    tokenizer, text = given_tokenizer("bytes"), f"\x00 é字\n\x7f\xad{END}"
    assert tokenizer.encode([text]) == [list(text.encode())]
    assert (tokenizer.decode(list(text.encode())), tokenizer.end) == (text, 256)


def test_streaming_gives_the_tokens_of_the_whole_text(book, tmp_path):
    store, text = prepared(tmp_path, data=book, vocab_size=300), book.read_text("utf-8")
    end = store.tokenizer.end
    assert store.train.tokens.tolist() == [end, *store.tokenizer.encode([text])[0], end]
    assert store.tokenizer.decode(store.train.tokens.tolist()) == text
    assert store.tokenizer.size == 300


def test_a_twentieth_is_held_out_and_no_token_is_a_target_in_both_splits(tmp_path):
    (tmp_path / "a.txt").write_bytes(prose(9000).encode())
    store = prepared(tmp_path / "out", data=tmp_path / "a.txt", tokenizer="bytes")
    spans = store.train.spans + store.valid.spans
    targets = sorted(at for start, stop in spans for at in range(start + 1, stop))
    assert len(set(targets)) == len(targets) == len(store.train.tokens) - len(store.train.spans)
    assert len(store.valid.spans) > 1
    assert len(store.valid) / len(targets) == pytest.approx(0.05, abs=0.001)


def test_a_validation_file_inside_the_data_folder_is_not_trained_on(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 99)
    (tmp_path / "b.txt").write_text("b" * 9)
    store = prepared(tmp_path / "out", data=tmp_path, valid=tmp_path / "b.txt", tokenizer="bytes")
    assert (len(store.train), len(store.valid)) == (100, 10)


def test_a_given_tokenizer_gets_an_end_token_and_may_be_large(tmp_path):
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(70_000)}, unk_token="w0")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.enable_truncation(8)
    backend.save(str(tmp_path / "given.json"))
    (tmp_path / "a.txt").write_text("w69999 " * 50)
    store = prepared(
        tmp_path / "out", data=tmp_path / "a.txt", tokenizer=str(tmp_path / "given.json")
    )
    assert store.train.tokens.tolist() == [70_000, *[69_999] * 50, 70_000]


def test_a_hub_name_is_fetched(monkeypatch, trained):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda name, allow_patterns, **_: asked.append((name, *allow_patterns)) or trained,
    )
    assert given_tokenizer("owner/model").size == 300
    assert [call[:2] for call in asked] == [("owner/model", "tokenizer.json")]


def test_preparing_again_changes_nothing_and_other_settings_are_refused(book, tmp_path):
    first = loopfold.prepare(data=book, out=tmp_path, vocab_size=300)
    before = contents(tmp_path)
    assert loopfold.prepare(data=book, out=tmp_path, vocab_size=300) == first
    with pytest.raises(LoopfoldError, match="another vocab_size"):
        loopfold.prepare(data=book, out=tmp_path, vocab_size=280)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("damage", [slice(10), slice(None, None, -1)], ids=["cut", "same size"])
def test_a_changed_store_is_refused(damage, book, tmp_path):
    loopfold.prepare(data=book, out=tmp_path, tokenizer="bytes")
    (tmp_path / "tokens.bin").write_bytes((tmp_path / "tokens.bin").read_bytes()[damage])
    with pytest.raises(LoopfoldError, match="damaged"):
        open_store(tmp_path)


@pytest.fixture
def windows():
    return Windows(Split(np.arange(500), [[0, 203], [250, 420]], end=-1, bytes_per_token=1), 10)


def test_scoring_windows_hold_each_target_once(windows):
    targets = torch.cat(list(windows.in_order(rows=7)))[:, 1:].flatten()
    assert targets[targets >= 0].tolist() == [*range(1, 203), *range(251, 420)]


def test_training_windows_are_shuffled_stay_in_their_spans_and_need_no_state(windows):
    n = len(windows)
    rows = windows.shuffled(3, range(2 * n))
    assert (rows.diff() == 1).all()
    assert ((rows < 203) | ((rows >= 250) & (rows < 420))).all()
    assert len(rows[:n, 0].unique()) >= n - 2 and len(rows[:n].unique()) > 350
    assert not torch.equal(rows[:n], rows[n:])
    assert torch.equal(windows.shuffled(3, range(5, 9)), rows[5:9])
    assert not torch.equal(windows.shuffled(4, range(n)), rows[:n])
