import random
import stat

import pytest

import loopfold
from loopfold import LoopfoldError
from loopfold.data import sources
from loopfold.data.text.store import open_store
from loopfold.language.options import TrainLM
from loopfold.training.corpus import Sources
from tests.language.chats import learnt_texts, turns
from tests.support import write_jsonl

TEXTS = [f"<{n:03}>" for n in range(100)]


def sides(store):
    for split in store.train, store.valid:
        ids = (split.tokens[start + 1 : stop].tolist() for start, stop in split.spans)
        yield "".join(map(store.tokenizer.decode, ids))


def prepared(tmp_path, **texts):
    files = {
        name: write_jsonl(tmp_path / f"{name}.jsonl", [{"text": text} for text in own])
        for name, own in texts.items()
    }
    loopfold.prepare(**files, tokenizer="bytes", out=tmp_path / "tokens")
    return sides(open_store(tmp_path / "tokens"))


@pytest.mark.parametrize("seed", range(3))
def test_copies_of_a_document_stay_on_one_side(seed, tmp_path):
    train, valid = prepared(tmp_path, data=random.Random(seed).sample(TEXTS * 4, 400))
    held_out = [text for text in TEXTS if text in valid]
    assert held_out and not any(text in train for text in held_out)
    assert sum(train.count(text) == 4 for text in TEXTS) >= 80


def test_copies_of_a_conversation_stay_on_one_side(tmp_path):
    records = [{"messages": turns(text, text + "!")} for text in TEXTS * 3]
    data, out = write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "tokens"
    loopfold.prepare(data=data, tokenizer="bytes", out=out)
    train, valid = (learnt_texts(out, side) for side in ("train", "valid"))
    assert valid and not set(train) & set(valid) and len(train) + 3 * len(valid) == 300
    assert {answer for _, answer in train + valid} == {f" {t}!<|endoftext|>" for t in TEXTS}


def test_a_valid_that_repeats_the_training_text_is_scored_on_the_rest(tmp_path):
    train, valid = prepared(tmp_path, data=TEXTS[:90], valid=TEXTS[80:])
    assert (train, valid) == ("".join(TEXTS[:90]), "".join(TEXTS[90:]))


def test_a_valid_that_is_all_training_text_gives_way_to_a_hold_out(tmp_path):
    train, valid = prepared(tmp_path, data=TEXTS, valid=TEXTS[:50])
    assert train + valid == "".join(TEXTS) and TEXTS[-1] in valid


@pytest.mark.parametrize("are_chats", [False, True])
def test_no_source_trains_on_what_another_holds_out(are_chats, tmp_path):
    def source(name, texts):
        records = [{"messages": turns("?", t)} if are_chats else {"text": t} for t in texts]
        return write_jsonl(tmp_path / name, records)

    data = source("a.jsonl", TEXTS), source("b.jsonl", random.Random(0).sample(TEXTS, 100))
    options = TrainLM(data=data, weights=(1, 1), tokenizer="bytes", out=tmp_path / "run")
    stores = Sources(options).mixture(tmp_path / "run").stores
    trains, valids = zip(*map(sides, stores), strict=True)
    held_out = [text for text in TEXTS if text in "".join(valids)]
    assert len(held_out) > 5 and not any(text in "".join(trains) for text in held_out)
    assert all(sum(text in train for text in TEXTS) > 85 for train in trains)


def test_a_store_is_as_private_as_its_text(tmp_path):
    (data := tmp_path / "diary.txt").write_text("Dear diary. " * 99)
    data.chmod(0o600)
    loopfold.prepare(data=data, out=tmp_path / "tokens")
    for name in "tokens.bin", "tokenizer.json":
        assert stat.S_IMODE((tmp_path / "tokens" / name).stat().st_mode) == 0o600


def test_any_edit_of_a_large_file_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_BLOCK", 4)
    (data := tmp_path / "large.txt").write_text("a" * 9 + "secret" + "a" * 5000)
    run = {"data": data, "tokenizer": "bytes", "out": tmp_path / "tokens"}
    loopfold.prepare(**run)
    assert sources.fingerprint([data]).startswith(f"{(sampled := sources.sampled_hash([data]))}-")
    data.write_text("a" * 9 + "XXXXXX" + "a" * 5000)
    assert sources.sampled_hash([data]) == sampled
    with pytest.raises(LoopfoldError, match="prepared with another data"):
        loopfold.prepare(**run)


def test_a_study_refuses_a_test_that_repeats_its_data(tmp_path):
    data, test = (
        write_jsonl(tmp_path / name, [{"text": text} for text in texts])
        for name, texts in [("data.jsonl", TEXTS[:90]), ("test.jsonl", TEXTS[80:])]
    )
    with pytest.raises(LoopfoldError, match="50% of --test is documents that --data"):
        loopfold.compare(
            ["1", "2"], data=data, test=test, tokenizer="bytes", steps=1, out=tmp_path / "s"
        )
