import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from torch.testing import assert_close

import loopfold
from loopfold import LoopfoldError
from loopfold.config.cost import cost
from loopfold.files import read_json
from loopfold.interop.load import open_model
from loopfold.kernels.cpu import native
from tests.interop.checkpoints import edit
from tests.support import randomised

SIZES = {
    **{"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "vocab_size": 300},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64},
}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 50.0, "original_max_position_embeddings": 16}
LLAMA_3 |= {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 2.0}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.1}
GRANITE |= {"logits_scaling": 2.0, "tie_word_embeddings": True, "rms_norm_eps": 0.01}
EXPERTS = {"kind": "softmax-moe", "experts": 4, "active": 2, "hidden": 8}
SQUARED_EXPERTS = EXPERTS | {"activation": "relu2", "gated": False}
KINDS = {
    "plain": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True, "rope_theta": 500.0, "rms_norm_eps": 0.01}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "llama3": ("llama", {"rope_parameters": LLAMA_3}),
    "qwen3": ("qwen3", {"head_dim": 12}),
    "gpt2": ("gpt2", {"bos_token_id": 2, "eos_token_id": 2}),
    "granitemoe": ("granitemoe", GRANITE),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "olmoe": ("olmoe", {"num_experts": 5, "num_experts_per_tok": 2, "eos_token_id": 2}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 9, "moe_intermediate_size": 8, "norm_topk_prob": True},
    ),
}


def saved(folder, kind="plain"):
    family, settings = KINDS[kind]
    unknown = ("intermediate_size", "num_key_value_heads") if family == "gpt2" else ()
    sizes = {name: size for name, size in SIZES.items() if name not in unknown}
    config = transformers.AutoConfig.for_model(family, **sizes, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, float("norm" in name or "ln_" in name), 0.2)
        weight.data = weight.data.bfloat16().float()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_logits_and_greedy_text_also_after_saving(kind, tmp_path):
    theirs, ids = saved(tmp_path / "theirs", kind), torch.randint(3, 300, (2, 9))
    loopfold.save(loopfold.load(tmp_path / "theirs"), tmp_path / "ours")
    ours = loopfold.load(tmp_path / "ours")
    assert_close(ours(ids).logits, theirs(ids).logits, atol=1e-4, rtol=1e-4)
    mask = (torch.arange(9) >= torch.tensor([[0], [4]])).long()
    expected = theirs.generate(ids, attention_mask=mask, max_new_tokens=12, pad_token_id=2)
    assert torch.equal(ours.generate(ids, 12, attention_mask=mask), expected)
    counted = sum(weight.numel() for weight in ours.parameters())
    assert (
        cost(ours.config).parameters == counted == theirs.num_parameters() + 64 * (kind == "qwen2")
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "lacks a setting"),
        ({"model_type": "olmoe", "clip_qkv": 8}, "clip_qkv"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"hidden_size": 60000, "intermediate_size": 10**6}, r"needs .* GB in float32"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rotary scaling 'linear'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rotary scaling 'yarn'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"model_type": "mistral", "sliding_window": 8}, "sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "mish"}, "mish"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"num_hidden_layers": 3}, "lacks the weights layers.2"),
        ({"tie_word_embeddings": True}, "lm_head differs"),
        ({"rope_scaling": 3}, "lacks a setting"),
    ],
)
def test_what_we_lack_is_refused_by_name(changes, message, tmp_path):
    saved(tmp_path)
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(LoopfoldError, match=message):
        loopfold.load(tmp_path)


def test_a_prompt_gets_the_tokenizers_start_token_and_every_end_token_stops(trained, tmp_path):
    theirs, backend = (
        saved(tmp_path),
        tokenizers.Tokenizer.from_file(str(trained / "tokenizer.json")),
    )
    start = [("<|endoftext|>", 0)]
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", None, start
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    prompt = "The<|endoftext|>Zoë"
    ids = torch.tensor([backend.encode(prompt).ids])
    new = theirs.generate(ids, max_new_tokens=8, eos_token_id=None)[0, ids.shape[1] :].tolist()
    edit(tmp_path / "generation_config.json", eos_token_id=[2, new[-1]])
    text = loopfold.generate(tmp_path, prompt, temperature=0, max_new_tokens=30)["text"]
    assert text == prompt + backend.decode(new[: new.index(new[-1])]).rstrip("\ufffd")


def test_rope_scaling_replaces_rope_parameters(tmp_path):
    saved(tmp_path, "tied")
    edit(tmp_path / "config.json", rope_scaling={"rope_type": "default"})
    theirs, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), torch.arange(9)[None]
    assert_close(loopfold.load(tmp_path)(ids).logits, theirs(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_only_settings_that_are_not_honoured_get_a_warning(kind, tmp_path, caplog):
    saved(tmp_path, kind)
    edit(tmp_path / "generation_config.json", num_beams=1)
    loopfold.load(tmp_path)
    assert not caplog.text
    edit(tmp_path / "generation_config.json", num_beams=4)
    edit(tmp_path / "config.json", attention_chunk_size=4)
    loopfold.load(tmp_path)
    assert "num_beams" in caplog.text and "attention_chunk_size" in caplog.text


def assert_exports_plainly(folder, architecture=None):
    ours, ids = loopfold.load(folder), torch.randint(3, 300, (2, 9))
    for _ in range(2):  # an export may replace an earlier one
        result = loopfold.export(folder, format="plain", out=folder / "plain")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "plain", output_loading_info=True
    )
    assert not any(report.values()) and not list((folder / "plain").glob("*.py"))
    assert getattr(theirs.config, "hidden_act", "silu") == "silu"  # which llama.cpp assumes
    assert type(theirs).__name__ == (architecture or result["architecture"])
    for model in theirs, loopfold.load(folder / "plain"):
        assert_close(model(ids).logits, ours(ids).logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_looped_model_of_each_family_exports_plainly(kind, tmp_path):
    saved(tmp_path / "theirs", kind)
    mark = "e" * loopfold.load(tmp_path / "theirs").config.shapes[0].experts
    options = {"layout": f"1{mark}-1x3{mark}", "set": "loop.repeat_scale=0.4", "steps": 0}
    loopfold.train_lm(init=tmp_path / "theirs", out=tmp_path / "looped", **options)
    assert_exports_plainly(tmp_path / "looped")


@pytest.mark.parametrize(
    ("layout", "stage", "architecture"),
    [
        ("1-2x2", {}, "Qwen3ForCausalLM"),
        (
            "2x2",
            {"loop": {"order": "aabbcc"}, "attention": {"kind": "dense", "query_key_norm": False}},
            "LlamaForCausalLM",
        ),
        (
            "2e",
            {
                "attention": {"kind": "dense"},
                "feed_forward": SQUARED_EXPERTS,
                "norm": {"placement": "pre"},
            },
            "Qwen3MoeForCausalLM",
        ),
    ],
)
def test_our_own_dense_models_export_plainly(layout, stage, architecture, tmp_path):
    config = loopfold.ModelConfig(layout=layout, width=16, vocab_size=300, stages=stage)
    loopfold.save(randomised(config, torch.float32), tmp_path)
    assert_exports_plainly(tmp_path, architecture)


@pytest.mark.parametrize(
    ("layout", "stage", "reason"),
    [
        ("1-1/2-1", {}, "folds"),
        ("1e", {}, "switchhead attention"),
        ("1x2", {"loop": {"inject": "add"}}, "injected"),
        ("1", {"norm": {"kind": "layer"}}, "final norm"),
    ],
)
def test_what_has_no_plain_form_says_why(layout, stage, reason, tmp_path):
    config = loopfold.ModelConfig(layout=layout, width=16, vocab_size=9, stages=stage)
    loopfold.save(loopfold.LanguageModel(config), tmp_path)
    with pytest.raises(LoopfoldError, match=f"no standard architecture has .*{reason}"):
        loopfold.export(tmp_path, format="plain", out=tmp_path / "plain")
    assert not (tmp_path / "plain").exists()


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("plain", {"hidden_act": "relu"}, "a gate of relu as SiLU"),
        ("gpt2", {"activation_function": "relu"}, "relu as GELU"),
        ("qwen3", {"rope_parameters": LLAMA_3}, "as unscaled"),
        ("qwen3_moe", {"norm_topk_prob": False}, "softmax over all"),
        ("olmoe", {"norm_topk_prob": True}, "softmax over the chosen"),
    ],
)
def test_what_other_runtimes_would_misread_has_no_plain_form(kind, changes, reason, tmp_path):
    saved(tmp_path, kind)
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(LoopfoldError, match=f"llama.cpp would run .*{reason}"):
        loopfold.export(tmp_path, format="plain", out=tmp_path / "plain")


@pytest.mark.parametrize("has_file", [True, False])
def test_a_plain_export_has_a_sentencepiece_model_that_splits_alike(has_file, tmp_path):
    saved(source := tmp_path / "theirs")
    texts = ["the other brother bothers the mother", "then there  were three é"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_prefix=source / "tokenizer",
        **{"model_type": "bpe", "vocab_size": 295, "byte_fallback": True, "minloglevel": 2},
        **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
    )
    tokenizer = transformers.LlamaTokenizer.from_pretrained(source, add_bos_token=True)
    tokenizer.add_tokens("<|turn|>", special_tokens=True)
    tokenizer.save_pretrained(source)
    original = (source / "tokenizer.model").read_bytes()
    if not has_file:
        (source / "tokenizer.model").unlink()
    loopfold.train_lm(init=source, layout="1x2", steps=0, out=tmp_path / "looped")
    loopfold.export(tmp_path / "looped", format="plain", out=(out := tmp_path / "plain"))
    written = (out / "tokenizer.model").read_bytes()
    assert (written == original) == has_file
    texts += ["other mothers, 中"]
    found, expected = (
        sentencepiece.SentencePieceProcessor(model_proto=m) for m in (written, original)
    )
    assert found.encode(texts) == expected.encode(texts)
    again = transformers.AutoTokenizer.from_pretrained(out)
    assert again([*texts, "a<|turn|>"]).input_ids == tokenizer([*texts, "a<|turn|>"]).input_ids
    added = read_json(out / "tokenizer_config.json")["added_tokens_decoder"]
    assert added["295"]["content"] == "<|turn|>"


@pytest.mark.skipif(not native.vectorised(torch.ones(1)), reason="needs vector instructions")
@pytest.mark.parametrize("kind", ["granitemoe", "qwen3_moe"])
def test_experts_that_stay_in_bfloat16_decode_to_the_same_bits(kind, tmp_path):
    saved(tmp_path, kind).bfloat16().save_pretrained(tmp_path)
    small, wide = (
        open_model(tmp_path, loopfold.LanguageModel, to_decode=True),
        loopfold.load(tmp_path),
    )
    assert small.trunk.stages[0].blocks[0].feed_forward.up.dtype == torch.bfloat16
    parts = torch.randint(300, (2, 60)).split([40, 14, *[1] * 6], 1)  # too many to fuse, then fewer
    with torch.no_grad():
        caches = small.new_cache(), wide.new_cache()
        assert all(
            small(p, cache=caches[0]).logits.equal(wide(p, cache=caches[1]).logits) for p in parts
        )
    assert all(binding.record for binding in caches[0].bound.values())
