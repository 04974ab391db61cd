import pytest
import torch
import transformers

import loopfold
from loopfold.config.sampling import Generation
from loopfold.interop.foreign_config import our_generation
from loopfold.language.options import Generate

SETTINGS = {
    "do_sample": True,
    "temperature": 0.5,
    "top_p": 0.9,
    "repetition_penalty": 1.5,
    "min_p": 0.1,
}
OURS = Generation(
    temperature=0.5, top_k=50, top_p=0.9, repetition_penalty=1.5, others='{"min_p": 0.1}'
)


@pytest.fixture
def theirs(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=40, num_hidden_layers=2, eos_token_id=None, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.generation_config.update(**SETTINGS)
    model.save_pretrained(tmp_path / "llama")
    return model


@pytest.mark.parametrize("drafts", [True, False])
def test_the_repetition_penalty_is_that_of_transformers(drafts, theirs, tmp_path):
    ids, model = torch.tensor([[5, 6, 7, 5, 6, 7, 5]]), loopfold.load(tmp_path / "llama")
    expected = theirs.generate(ids, do_sample=False, max_new_tokens=60)
    assert torch.equal(model.generate(ids, 60, drafts=drafts), expected)
    assert not torch.equal(model.generate(ids, 60, repetition_penalty=1), expected)


@pytest.mark.parametrize("form", ["transformers", "plain"])
def test_the_settings_survive_conversion_and_export(form, theirs, tmp_path):
    loopfold.train_lm(init=tmp_path / "llama", layout="1x2", steps=0, out=tmp_path / "tied")
    loopfold.export(tmp_path / "tied", format=form, out=tmp_path / "export")
    found = transformers.GenerationConfig.from_pretrained(tmp_path / "export")
    assert {name: getattr(found, name) for name in SETTINGS} == SETTINGS
    assert loopfold.load(tmp_path / "export").config.generation == OURS


def test_a_flag_goes_before_the_model_and_that_before_our_default():
    sampling = Generate("model", "a", top_p=1).sampling(OURS)
    assert (sampling.top_p, sampling.temperature, sampling.max_new_tokens) == (1, 0.5, 200)


def test_a_model_that_does_not_sample_is_greedy():
    assert our_generation({"do_sample": False, "top_k": 3}) == Generation(temperature=0)
    assert our_generation({"repetition_penalty": 1.3}).temperature == 0
    assert our_generation({"eos_token_id": 2}) is None
