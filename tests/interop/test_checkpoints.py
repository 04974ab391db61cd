"""Against transformers' own models, with random weights, so that nothing is downloaded."""

import errno
import itertools
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import loopfold
from loopfold import LoopfoldError
from loopfold.encoders.pair_tokenizer import PairTokenizer
from tests.interop.checkpoints import SIZES, UNTYPED, edit, require_match, saved

HEADS = [
    "Model",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
    "ForMultipleChoice",
    "ForMaskedLM",
]


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("family", SIZES)
def test_every_family_and_head_matches(family, head, tmp_path):
    theirs = saved(tmp_path / "theirs", family, head, num_labels=2 if "Question" in head else 3)
    loopfold.save(loopfold.load(tmp_path / "theirs"), tmp_path / "ours")
    ours = loopfold.load(tmp_path / "ours")
    require_match(theirs, ours, types=family not in UNTYPED)
    require_match(theirs, ours, types=False)


@pytest.mark.parametrize("family", ["Bert", "Albert", "Funnel"])
def test_pretraining_heads_match(family, tmp_path):
    require_match(saved(tmp_path, family, "ForPreTraining"), loopfold.load(tmp_path))


@pytest.mark.parametrize("head", ["Model", "BaseModel"])
@pytest.mark.parametrize(
    "settings",
    [
        {"block_repeats": [1, 2, 2], "num_decoder_layers": 1},
        {"block_sizes": [2, 1], "block_repeats": [2, 1]},
        {"block_sizes": [1, 1], "block_repeats": [3, 2]},
        {"pooling_type": "max"},
        {"attention_type": "factorized"},
        {
            "truncate_seq": False,
            "attention_type": "factorized",
        },  # their other type fails at 6 tokens
        {"separate_cls": False},
        {"pool_q_only": False},
        {"block_sizes": [1, 1], "hidden_act": "relu"},
    ],
    ids=str,
)
def test_every_form_of_funnel_matches(settings, head, tmp_path):
    theirs = saved(tmp_path, "Funnel", head, **settings)
    ours = loopfold.load(tmp_path)
    for tokens in (9, 10, 11, 12, 300):
        require_match(theirs, ours, tokens)


def test_an_imported_funnel_takes_the_shortest_rows(tmp_path):
    theirs = saved(tmp_path, "Funnel", attention_type="factorized")
    for tokens in (1, 2, 3, 4):
        require_match(theirs, loopfold.load(tmp_path), tokens)


def test_label_names_and_regression_carry_over(tmp_path):
    saved(tmp_path / "a", id2label={0: "no", 1: "yes"})
    assert loopfold.load(tmp_path / "a").config.encoder.head.labels == ("no", "yes")
    theirs, ours = saved(tmp_path / "b", num_labels=1), loopfold.load(tmp_path / "b")
    assert ours.config.encoder.head.task == "regress"
    require_match(theirs, ours)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("ModernBert", {"classifier_pooling": "mean", "mlp_bias": True}), ("MPNet", {})],
)
def test_newer_families_match_on_long_rows(family, settings, tmp_path):
    require_match(saved(tmp_path, family, **settings), loopfold.load(tmp_path), 300, types=False)


def test_shards_half_precision_and_old_pickles_load(tmp_path):
    theirs = saved(tmp_path / "old", head="ForMaskedLM").half()
    theirs.save_pretrained(tmp_path / "shards", max_shard_size="5KB")
    old = {
        k.replace("LayerNorm.weight", "LayerNorm.gamma"): v for k, v in theirs.state_dict().items()
    }
    torch.save(old, tmp_path / "old" / "pytorch_model.bin")
    (tmp_path / "old" / "model.safetensors").unlink()
    for name in ("shards", "old"):
        require_match(theirs.float(), loopfold.load(tmp_path / name))


def test_missing_and_extra_weights_are_never_silent(tmp_path, caplog):
    saved(tmp_path, head="ForTokenClassification")
    path = tmp_path / "model.safetensors"
    weights = {name: value.clone() for name, value in load_file(path).items()}
    save_file(weights | {"bert.pooler.dense.bias": torch.ones(16)}, path)
    loopfold.load(tmp_path)
    assert "left out pooler.dense" in caplog.text
    for changed, message in [
        (weights | {"crf.moves": torch.ones(2)}, "has no place for the weights crf.moves"),
        ({k: v for k, v in weights.items() if k != "classifier.bias"}, "lacks .* classifier.bias"),
        (weights | {"classifier.bias": torch.ones(7)}, "does not fit its config"),
    ]:
        save_file(changed, path)
        with pytest.raises(LoopfoldError, match=message):
            loopfold.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "deberta"}, "'deberta', which is not supported.*albert, bert, distilbert"),
        ({"architectures": ["BertLMHeadModel"]}, "BertLMHeadModel is not supported"),
        ({"position_embedding_type": "relative_key"}, "relative_key is not supported"),
        ({"hidden_act": "mish"}, "the activation mish"),
        ({"hidden_size": None}, "lacks a setting.*hidden_size"),
    ],
    ids=range(5),
)
def test_what_is_not_supported_is_named(change, message, tmp_path):
    saved(tmp_path)
    edit(tmp_path / "config.json", **change)
    with pytest.raises(LoopfoldError, match=message):
        loopfold.load(tmp_path)


@pytest.mark.parametrize("family", ["Bert", "Funnel"])
def test_a_bare_vocabulary_tokenises_and_cuts_as_theirs_does(family, tmp_path):
    saved(tmp_path, family)
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    special = special if family == "Bert" else [f"<{name[1:-1].lower()}>" for name in special]
    words = [*special, "<s>", "</s>", "a", "cafe", "##s", "!", "the"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    theirs = getattr(transformers, f"{family}Tokenizer").from_pretrained(tmp_path)
    ours = PairTokenizer(loopfold.load(tmp_path).tokenizer_json, "", limit=10)
    for texts in [
        ("The Cafés!", "a zoo"),
        ("a " * 9, "the " * 9),
        ("a " * 9, "!"),
        ("a " * 5, "! " * 4),
    ]:
        piece, _ = ours.fit(*(encoding.ids for encoding in ours.encode(texts)))
        expected = theirs(*texts, truncation=True, max_length=10, return_token_type_ids=True)
        assert (piece.ids, piece.types) == (expected["input_ids"], expected["token_type_ids"])


@pytest.mark.parametrize("family", ["DistilBert", "Funnel"])
def test_a_checkpoint_is_fine_tuned_for_another_task(family, tmp_path):
    saved(tmp_path, family)
    special = ["[UNK]", "[CLS]", "[SEP]", "<unk>", "<cls>", "<sep>"]
    (tmp_path / "vocab.txt").write_text("\n".join([*special, "zoe", "ran", "home"]))
    sentences = itertools.product(["Zoë B-PER\n", "ran O\n", "home O\n"], repeat=4)
    (tmp_path / "d.conll").write_text("\n".join(map("".join, sentences)), "utf-8")
    options = {"data": tmp_path / "d.conll", "steps": 40, "learning_rate": 0.02, "dropout": 0}
    assert loopfold.finetune(tmp_path, out=tmp_path / "run", **options)["f1"] == 1


def test_without_a_network_only_what_the_cache_settles_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    commit = "a" * 40
    for name, head in {"tiny": "ForSequenceClassification", "bare": "Model"}.items():
        home = tmp_path / f"models--someone--{name}"
        saved(home / "snapshots" / commit, head=head)
        (home / "refs").mkdir()
        (home / "refs" / "main").write_text(commit)
    assert loopfold.load("someone/tiny").config.layout == "2"
    with pytest.raises(LoopfoldError, match="someone/else is not a folder, and the Hugging Face"):
        loopfold.load("someone/else")
    with pytest.raises(LoopfoldError, match=r"whether someone/bare has a modules\.json"):
        loopfold.load("someone/bare")
    (home / ".no_exist" / commit).mkdir(parents=True)
    (home / ".no_exist" / commit / "modules.json").touch()
    assert loopfold.load("someone/bare").encoder_config.summary == "first"


def test_a_full_disk_is_not_blamed_on_the_hub(monkeypatch):
    full = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", full)
    with pytest.raises(LoopfoldError, match=r"No space left.*free some disk space"):
        loopfold.load("someone/tiny")
