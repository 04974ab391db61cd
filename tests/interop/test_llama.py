import pytest
import tokenizers
import torch
import transformers
from torch.testing import assert_close

import loopfold
from loopfold import LoopfoldError
from loopfold.config.cost import cost
from tests.interop.checkpoints import edit

SIZES = {
    **{"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "vocab_size": 300},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64},
}
KINDS = {
    "plain": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True, "rope_theta": 500.0, "rms_norm_eps": 0.01}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
}


def saved(folder, kind="plain"):
    family, settings = KINDS[kind]
    config = transformers.AutoConfig.for_model(family, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, float("norm" in name), 0.2)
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
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "rotary scaling 'llama3'"),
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
    edit(tmp_path / "generation_config.json", repetition_penalty=1.1)
    edit(tmp_path / "config.json", attention_chunk_size=4)
    loopfold.load(tmp_path)
    assert "repetition_penalty" in caplog.text and "attention_chunk_size" in caplog.text
