import math
from unittest import mock

import pytest
import torch

import loopfold
from loopfold import LoopfoldError
from loopfold.data.text.tokenizer import given_tokenizer
from loopfold.language.options import TrainLM
from loopfold.language.train import lm_setup
from loopfold.training.corpus import Sources
from loopfold.training.setup import Stored
from tests.support import TINY, prose


@pytest.mark.parametrize("text", ["é", prose(30, seed=5)], ids=["one letter", "several windows"])
def test_bits_per_byte_is_the_loss_of_every_token_over_the_files_bytes(text, trained, tmp_path):
    model, tokenizer = loopfold.load(trained), given_tokenizer(str(trained))
    ids, nats = torch.tensor([tokenizer.end, *tokenizer.encode([text])[0]]), 0
    for start in range(0, len(ids) - 1, 32):
        window = ids[start : start + 33]
        logits = model(window[None, :-1]).logits[0]
        nats += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()

    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    result = loopfold.evaluate(trained, data=tmp_path / "a.txt")
    assert (result["tokens"], result["bytes"]) == (len(ids) - 1, len(text.encode()))
    assert result["bits_per_byte"] == pytest.approx(nats / math.log(2) / result["bytes"], rel=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(nats / result["tokens"]), rel=1e-4)


def test_eval_takes_loops(trained):
    default, written, other = (loopfold.evaluate(trained, loops=n) for n in (None, 2, 1))
    assert default == written != other


def test_a_batch_of_prompts_gives_what_each_gives_alone(trained):
    prompts, greedy = ["The", "Zoë mended the harbour. A"], {"temperature": 0, "max_new_tokens": 9}
    texts = loopfold.generate(trained, prompts, **greedy)["texts"]
    assert texts == [loopfold.generate(trained, prompt, **greedy)["text"] for prompt in prompts]
    assert all(t.startswith(p) and t != p for t, p in zip(texts, prompts, strict=True))


def test_the_reported_seed_repeats_the_sample(trained):
    first = loopfold.generate(trained, "The", max_new_tokens=20)
    assert loopfold.generate(trained, "The", max_new_tokens=20, seed=first["seed"]) == first


def test_a_prompt_past_the_context_is_kept_and_the_user_is_told(trained, caplog):
    assert loopfold.generate(trained, prose(20), max_new_tokens=2)["text"].startswith(prose(20))
    assert "last 32 tokens" in caplog.text


def test_a_prepared_folder_trains_as_its_text_does(book, trained, tmp_path):
    loopfold.prepare(data=book, out=tmp_path / "store", vocab_size=300)
    options = TINY | {"data": tmp_path / "store", "out": tmp_path / "run", "steps": 60}
    with pytest.raises(LoopfoldError, match="tokenised already"):
        loopfold.train_lm(**options)
    loopfold.train_lm(**options | {"vocab_size": None})
    assert loopfold.evaluate(tmp_path / "run") == loopfold.evaluate(trained)


def test_text_shorter_than_the_context_trains_in_bfloat16(tmp_path):
    (tmp_path / "a.txt").write_bytes(prose(5).encode())
    options = {"layout": "1e", "steps": 2, "batch_size": 2, "precision": "bfloat16"}
    result = loopfold.train_lm(data=tmp_path / "a.txt", out=tmp_path / "run", **options)
    assert 0 < result["tokens"] < 4 * 256 and math.isfinite(result["bits_per_byte"])


def test_a_preset_brings_its_recipe_and_takes_overrides(book, tmp_path):
    small = {"context": 8, "batch_size": 1, "experts": 12, "attention_experts": 2}
    (tmp_path / "valid.txt").write_text("The captain.")
    run = tmp_path / "run"
    loopfold.train_lm(
        data=book, valid=tmp_path / "valid.txt", out=run, preset="moeut-44m", steps=1, **small
    )
    config = loopfold.load(run).config
    assert (config.layout, config.width, config.stages[0].feed_forward.experts) == ("2x8e", 412, 12)
    assert '"learning_rate": 0.00025' in (run / "metrics.jsonl").read_text()


def test_the_default_model_takes_overrides_and_its_command_spells_it_out(book, tmp_path):
    options = {"data": book, "out": tmp_path, "steps": 1, "context": 16, "vocab_size": 300}
    loopfold.train_lm(**options, ff_active=3)
    first, second = loopfold.load(tmp_path).config.stages
    assert (first.attention.kind, second.attention.experts) == ("convolution", 1)
    assert (second.feed_forward.active, second.feed_forward.experts) == (3, 6)
    assert "--layout 1e-2e --width 64" in (tmp_path / "run.json").read_text()


@pytest.mark.parametrize(
    ("options", "least", "expected"),
    [
        ({"minutes": 1e-4}, 10, (32_768, 16)),
        ({"minutes": 1e-4, "set": ["bigrams=0"], "batch_size": 4}, 10, (0, 4)),
        ({"minutes": 1e-4}, 10**6, (0, 8)),
        ({"minutes": 1}, 10, (0, 8)),
        ({"minutes": 1e-4, "layout": "1"}, 10, (0, 8)),
        ({"steps": 1}, 10, (0, 8)),
    ],
    ids=["long", "overridden", "short", "repeats its text", "own layout", "steps"],
)
def test_a_long_run_of_the_default_model_has_bigrams(options, least, expected, book, tmp_path):
    options = TrainLM(data=book, out=tmp_path, context=16, vocab_size=300, **options)
    mixture = Sources(options).mixture(tmp_path / "tokens")
    with mock.patch("loopfold.language.train.LONG_RUN_TOKENS", least):
        setup = lm_setup(options, Stored(), None, mixture, threads=1)
    assert (setup.config.bigrams, setup.recipe.batch_size) == expected
    resumed = lm_setup(options, Stored.of(setup.identity, tmp_path), None)
    for again in resumed, lm_setup(setup.options, Stored(), None):
        assert (again.config.bigrams, again.recipe.batch_size) == expected
