"""Changes each setting of a tiny folder, and compares with the library that saved it."""

import json
import shutil

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Dropout, LayerNorm, Pooling
from torch.testing import assert_close

import loopfold
from loopfold import LoopfoldError
from loopfold.config.cost import cost
from loopfold.interop import tokenizers as foreign_tokenizers
from loopfold.models.relayout import relaid
from tests.interop.checkpoints import SIZES, TEXTS, edit, require_match, saved, with_tokenizer
from tests.support import python, write_jsonl

PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))
PROMPTS = {"prompts": {"query": "query: ", "other": "the : "}, "default_prompt_name": "query"}
OTHER_NAMES = {"gelu": "relu", "gelu_new": "silu", "mean": "max", "relative_shift": "factorized"}
OTHER_FAMILIES = {"layer_norm_eps": 0.1, "hidden_act": "silu", "position_embedding_type": "rotary"}


def flipped(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, float):
        return 0.3
    return OTHER_NAMES.get(value) if isinstance(value, str) else (value == 2 and 4) or None


def predicted(folder, texts):
    rows = [dict(zip(["text1", "text2"], t, strict=True)) if texts is PAIRS else t for t in texts]
    result = loopfold.predict(folder, write_jsonl(folder / "rows.jsonl", rows), quiet=True)
    return torch.tensor(result.get("embeddings") or result["predictions"])


@pytest.mark.parametrize("family", SIZES)
def test_each_key_of_a_config_is_honoured_or_named(family, tmp_path, caplog):
    theirs, path = saved(tmp_path, family, "ForMaskedLM"), tmp_path / "config.json"
    loopfold.load(tmp_path)
    assert not caplog.text
    original, matched = json.loads(path.read_text()), set()
    changes = {key: flipped(value) for key, value in original.items()} | {"pad_token_id": 0}
    for key, value in (OTHER_FAMILIES | changes).items():
        if value is None:
            continue
        path.write_text(json.dumps(original | {key: value}))
        caplog.clear()
        try:
            ours = loopfold.load(tmp_path)
        except LoopfoldError as error:
            assert (
                key in str(error)
                or "weights" in str(error)
                or "tied" in str(error)
                or "fit" in str(error)
            )
            continue
        if key not in caplog.text:
            changed = type(theirs)(type(theirs.config).from_pretrained(tmp_path)).eval()
            if changed.state_dict().keys() != theirs.state_dict().keys():
                continue  # the file's weights no longer fit its config
            changed.load_state_dict(theirs.state_dict())
            require_match(changed, ours, types=False)
            matched.add(key)
    assert matched & {"hidden_act", "activation", "hidden_activation"} and len(matched) > 5


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    home = tmp_path_factory.mktemp("checkpoints")
    saved(home / "reranker", num_labels=1)
    saved(home / "bare", head="Model")
    for name in ("reranker", "bare"):
        with_tokenizer(home / name)
    return home


@pytest.mark.parametrize("has_transformers", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        {"do_lower_case": False},
        {"strip_accents": False},
        {"tokenize_chinese_chars": False},
        {"model_input_names": ["input_ids", "attention_mask"]},
        {"tokenizer_class": "DistilBertTokenizer"},
        {"tokenizer_class": "PreTrainedTokenizerFast"},
        {"model_max_length": 10},
        {"model_max_length": 10, "truncation_side": "left"},
        {"added_tokens_decoder": {"19": {"content": "zoo", "special": False}}},
    ],
    ids=lambda change: "-".join(change),
)
def test_a_tokenizers_settings_overrule_its_file(
    change, has_transformers, folders, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(foreign_tokenizers, "find_spec", lambda name: has_transformers)
    folder = shutil.copytree(folders / "reranker", tmp_path / "theirs")
    edit(folder / "tokenizer_config.json", **change)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(TEXTS, TEXTS[::-1], padding=True, truncation=True, return_tensors="pt")
    expected = transformers.BertForSequenceClassification.from_pretrained(folder)(**inputs).logits
    loopfold.save(loopfold.load(folder), tmp_path / "ours")
    assert_close(predicted(tmp_path / "ours", PAIRS), expected[:, 0], atol=1e-4, rtol=0)
    assert "honour" not in caplog.text


def embedder(folders, *more, mode="mean", length=None, include_prompt=True, **settings):
    first = Transformer(str(folders / "bare"), max_seq_length=length)
    return SentenceTransformer(
        modules=[first, Pooling(16, mode, include_prompt), *more], device="cpu", **settings
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "cls"},
        {"mode": "max"},
        {"mode": "mean_sqrt_len_tokens"},
        {"mode": "weightedmean", "similarity_fn_name": "dot", "prompts": {"a": "the ", "b": ""}},
        {"mode": ("lasttoken", "cls", "mean"), "more": [Dense(48, 6), Normalize()]},
        {
            "mode": ("cls", "max"),
            "more": [Normalize(), Dropout(), Dense(32, 32, use_residual=True)],
        },
        {"more": [Dense(16, 6, False, torch.nn.GELU(), use_residual=True), LayerNorm(6)]},
        {"include_prompt": False, "mode": ("cls", "weightedmean", "mean"), **PROMPTS},
        {"length": 7},
        {"truncate_dim": 5, "more": [Normalize()]},
        PROMPTS,
    ],
    ids=lambda settings: "-".join(settings),
)
def test_a_sentence_model_embeds_as_its_library_does(settings, folders, tmp_path, caplog):
    settings = dict(settings)
    embedder(folders, *settings.pop("more", ()), **settings).save(
        str(tmp_path), create_model_card=False
    )
    theirs = SentenceTransformer(str(tmp_path), device="cpu")
    expected = theirs.encode(TEXTS, convert_to_tensor=True)
    loopfold.save(ours := loopfold.load(tmp_path), tmp_path / "ours")
    assert_close(predicted(tmp_path / "ours", TEXTS), expected, atol=1e-4, rtol=0)
    assert "honour" not in caplog.text
    assert cost(ours.config).parameters == sum(weight.numel() for weight in ours.parameters())

    loopfold.export(tmp_path / "ours", format="sentence-transformers", out=tmp_path / "out")
    again = SentenceTransformer(str(tmp_path / "out"), device="cpu")
    for name in ("prompts", "default_prompt_name", "similarity_fn_name"):
        assert getattr(again, name) == getattr(theirs, name)
    for prompt in (None, "the cafe "):
        assert_close(again.encode(TEXTS, prompt=prompt), theirs.encode(TEXTS, prompt=prompt))


def test_a_folded_embedder_keeps_its_layers_and_prompts(folders, tmp_path):
    modes = ("cls", "weightedmean", "lasttoken", "max")
    theirs = embedder(folders, Dense(64, 5), mode=modes, include_prompt=False, **PROMPTS)
    theirs.save(str(tmp_path), create_model_card=False)
    folded = relaid(loopfold.load(tmp_path), (1, 2))
    loopfold.save(folded, tmp_path / "ours")
    loopfold.export(tmp_path / "ours", format="sentence-transformers", out=tmp_path / "out")
    again = SentenceTransformer(str(tmp_path / "out"), device="cpu", trust_remote_code=True)
    assert again.prompts == theirs.prompts and again.get_embedding_dimension() == 5
    # Each token has the state that pooled it, and their modules take it from there.
    inputs = theirs.preprocess(TEXTS, prompt="the : ")
    states = folded(inputs["input_ids"], inputs["attention_mask"]).hidden
    inputs["token_embeddings"] = states[:, (torch.arange(inputs["input_ids"].shape[1]) + 1) // 2]
    expected = theirs[2](theirs[1](inputs))["sentence_embedding"]
    assert_close(again.encode(TEXTS, prompt_name="other", convert_to_tensor=True), expected)


def test_an_older_sentence_model_does_too(folders, tmp_path):
    embedder(folders).save(str(tmp_path), create_model_card=False)
    edit(tmp_path / "tokenizer_config.json", do_lower_case=False)
    edit(tmp_path / "config.json", architectures=["BertForMaskedLM"])
    (tmp_path / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 6, "do_lower_case": true}'
    )
    modes = {"pooling_mode_mean_tokens": False, "pooling_mode_mean_sqrt_len_tokens": True}
    pooling = json.dumps(modes | {"word_embedding_dimension": 16})
    (tmp_path / "1_Pooling" / "config.json").write_text(pooling)
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(
        TEXTS, convert_to_tensor=True
    )
    assert_close(predicted(tmp_path, TEXTS), expected, atol=1e-4, rtol=0)


def test_what_a_sentence_model_has_and_we_lack_is_named(folders, tmp_path, caplog):
    embedder(folders).save(str(tmp_path), create_model_card=False)
    edit(tmp_path / "sentence_bert_config.json", query_length=3)
    edit(tmp_path / "tokenizer_config.json", never_split=["a"])
    loopfold.load(tmp_path)
    for name in ("query_length", "never_split"):
        assert name in caplog.text


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Pooling(16), "module 2, Pooling, is not supported"),
        (Dense(16, 4, activation_function=torch.nn.Softsign()), "Softsign"),
        (Dense(16, 4, module_input_name="token_embeddings"), "module_input_name"),
    ],
    ids=["module", "activation", "input"],
)
def test_a_module_that_we_cannot_run_is_refused(module, message, folders, tmp_path):
    embedder(folders, module).save(str(tmp_path), create_model_card=False)
    with pytest.raises(LoopfoldError, match=message):
        loopfold.load(tmp_path)


@pytest.mark.parametrize("activation", [None, torch.nn.Identity(), torch.nn.Tanh()], ids=str)
def test_a_cross_encoder_keeps_its_activation(activation, folders, tmp_path, caplog):
    theirs = CrossEncoder(str(folders / "reranker"), activation_fn=activation, device="cpu")
    theirs.save(str(tmp_path), create_model_card=False)
    expected = theirs.predict(PAIRS, convert_to_tensor=True)
    assert_close(predicted(tmp_path, PAIRS), expected, atol=1e-4, rtol=0)
    assert "honour" not in caplog.text
    edit(tmp_path / "config_sentence_transformers.json", activation_fn="torch.nn.Softsign")
    with pytest.raises(LoopfoldError, match="activation_fn Softsign"):
        loopfold.load(tmp_path)


def test_the_script_that_asks_transformers_imports_no_torch(folders):
    script = foreign_tokenizers.__file__
    done = python("-X", "importtime", "-P", script, str(folders / "reranker"), check=True)
    assert "token_type_ids" in done.stdout and " torch.nn\n" not in done.stderr
