import copy
import pickle

import pytest
import torch

import loopfold
from loopfold import LoopfoldError
from loopfold.kernels.cpu import native
from loopfold.kernels.int8 import Int8Weight
from tests.support import python, random_config, random_ids, randomised
from tests.training.test_fast_path import MadeUpTokens


def test_it_scores_and_writes_nearly_as_in_float32(trained):
    exact, small = (loopfold.evaluate(trained, int8=int8)["loss"] for int8 in (False, True))
    assert small != exact and small == pytest.approx(exact, rel=0.005)
    options = {"prompt": "The captain", "temperature": 0, "max_new_tokens": 6}
    texts = (loopfold.generate(trained, int8=int8, **options)["text"] for int8 in (False, True))
    assert len(set(texts)) == 1


@pytest.mark.parametrize("seed", range(16))
@torch.no_grad()
def test_any_model_is_near_its_float32_self_on_both_paths(seed, tmp_path, monkeypatch):
    exact, ids = randomised(random_config(seed), torch.float32).eval(), random_ids(2, 20)
    loopfold.save(exact, tmp_path)
    model = loopfold.load(tmp_path, int8=True)
    found = [model(ids).logits, model(ids, cache=model.new_cache()).logits]
    assert model.generate(ids, 3).shape == (2, 23)
    monkeypatch.setattr(native, "kernel", lambda: None)
    expected = exact(ids).logits
    for logits in (*found, model(ids).logits):  # the median, since rounding may flip a route
        assert 0 < (logits - expected).abs().median() < 0.05 * expected.std()


def test_no_matrix_but_a_routers_stays_in_float32(trained):
    model = loopfold.load(trained, int8=True)
    before = model.generate(random_ids(1, 3).zero_(), 9)
    for name, weight in model.named_parameters():
        assert isinstance(weight, Int8Weight) == (weight.ndim > 1 and "router" not in name), name
    for same in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.to("cpu")):
        assert isinstance(same.head.weight, Int8Weight)
        assert torch.equal(same.generate(before[:, :3], 9), before)


def test_it_moves_and_is_shared_as_any_model(trained):
    model, ids = loopfold.load(trained, int8=True), random_ids(1, 3)
    kept = model(ids)
    with torch.inference_mode():
        assert model.head.weight.to("cpu") is model.head.weight and model.state_dict()
    assert torch.equal(model.to("cpu").share_memory()(ids).logits, kept.logits)
    with pytest.raises(LoopfoldError, match="cannot be changed"):
        model.head.weight.data = torch.zeros(model.head.weight.shape)


def test_without_the_kernel_it_says_so(trained, monkeypatch, caplog):
    monkeypatch.setattr(native, "kernel", lambda: None)
    assert loopfold.generate(trained, prompt="The", max_new_tokens=2, int8=True)["text"]
    assert caplog.text.count("int8 runs on the portable path") == 1


def test_training_and_saving_are_refused_with_the_remedy(trained, tmp_path):
    model = loopfold.load(trained, int8=True)
    for action in (
        model.train,
        lambda: model(random_ids(1, 4)).logits.sum().backward(),
        lambda: loopfold.fit(MadeUpTokens(model), out=tmp_path / "run", steps=1),
        lambda: loopfold.save(model, tmp_path / "run"),
    ):
        with pytest.raises(LoopfoldError, match="load it without int8=True"):
            action()
    assert not (tmp_path / "run").exists()


def test_only_a_language_model_loads_in_int8(encoder):
    with pytest.raises(LoopfoldError, match="shrink --int8"):
        loopfold.load(encoder, int8=True)


def test_loading_and_generating_import_nothing_heavy(trained):
    code = f"""import sys, torch
before = set(sys.modules)
import loopfold
for int8 in (False, True):
    loopfold.generate({str(trained)!r}, prompt="The", max_new_tokens=4, int8=int8)
print({{"torch._dynamo", "sympy", "triton", "pyarrow"}} & set(sys.modules) - before)
from torch.utils.flop_counter import flop_registry
print(torch.ops.loopfold.experts in flop_registry)"""
    done = python("-c", code)
    assert done.stdout.split() == ["set()", "True"], done.stderr


def test_eval_takes_a_context_and_a_precision(trained):
    usual, short, rough = (
        loopfold.evaluate(trained, **options)
        for options in ({}, {"context": 2}, {"precision": "bfloat16"})
    )
    assert short["tokens"] == usual["tokens"] and short["loss"] > usual["loss"] != rough["loss"]
    assert rough["loss"] == pytest.approx(usual["loss"], rel=0.02)
    with pytest.raises(LoopfoldError, match="two ways to round"):
        loopfold.evaluate(trained, int8=True, precision="bfloat16")
