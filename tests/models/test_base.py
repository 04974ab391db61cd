"""What every model has: a tokenizer and a `repr`."""

import copy
import pickle

import pytest
import torch

import loopfold
from loopfold import LoopfoldError, ModelConfig
from loopfold.data.text.tokenizer import given_tokenizer


@pytest.fixture
def model():
    config = ModelConfig(layout="1x2", width=16, vocab_size=260, start_token=256, end_token=256)
    model = loopfold.LanguageModel(config).eval()
    model.tokenizer_json = given_tokenizer("bytes").to_json()
    return model


def test_a_prompt_is_encoded_as_the_command_does(model, tmp_path):
    ids = model.tokenizer.encode("a\r\nb")
    assert ids == [256, *b"a\nb"] == model.tokenizer.encode("<|endoftext|>a\nb")
    for weight in model.parameters():
        torch.nn.init.normal_(weight)
    model.head.weight.data[128:] = 0  # so that it writes whole characters
    loopfold.save(model, tmp_path)
    said = loopfold.generate(tmp_path, prompt="one", max_new_tokens=6, temperature=0)["text"]
    rows = model.generate(torch.tensor([model.tokenizer.encode("one")]), 6)
    assert model.tokenizer.decode(rows) == model.tokenizer.decode(rows[0].tolist()) == said


def test_an_encoders_text_gets_its_special_tokens():
    tokens = given_tokenizer("bytes").for_encoder(0)
    model = loopfold.Encoder(ModelConfig(layout="1", width=16, vocab_size=tokens.size))
    model.tokenizer_json = tokens.json
    ids = model.tokenizer.encode("a<mask>")
    assert ids == [tokens.first, ord("a"), tokens.mask, tokens.separator]
    assert model.tokenizer.decode(ids) == "a"


def test_the_tokenizer_follows_its_json_and_survives_copies(model):
    ids = model.tokenizer.encode("a<mask>")
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert other.tokenizer.encode("a<mask>") == ids
    model.tokenizer_json = given_tokenizer("bytes").for_encoder(0).json
    assert len(model.tokenizer.encode("a<mask>")) == 3
    model.tokenizer_json = None
    assert model.tokenizer is None


def test_the_tokenizer_takes_one_text_at_a_time(model):
    assert model.tokenizer.decode([]) == "" and model.tokenizer.decode(torch.tensor(97)) == "a"
    with pytest.raises(LoopfoldError, match="one text"):
        model.tokenizer.encode(["a"])
    with pytest.raises(LoopfoldError, match="row by row"):
        model.tokenizer.decode([[1, 2], [3, 4]])
    with pytest.raises(LoopfoldError, match="integers"):
        model.tokenizer.decode([-100])


def test_the_repr_begins_with_the_layout_loops_and_experts():
    stage = loopfold.StageConfig(feed_forward=loopfold.SigmaMoE(experts=6, active=2))
    config = ModelConfig(layout="1-2x4e/2-1", width=16, vocab_size=9, stages=stage)
    first = repr(loopfold.LanguageModel(config)).splitlines()[1].strip()
    assert first.startswith("layout='1-2x4e/2-1', loops=4, experts=2 of 6, width=16, parameters=")
