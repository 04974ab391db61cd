"""Law 5 for decoding: the native visit equals the block, in float32."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from loopfold import MLP, ModelConfig, StageConfig
from loopfold.kernels.cpu import native
from loopfold.nn.block import Block
from loopfold.nn.decoding import fused_cpu
from tests.support import VOCABULARY, random_config, random_ids, randomised

pytestmark = pytest.mark.skipif(native.supported() == ("plain",), reason="no vector build")
WIDE = ModelConfig(layout="1-1x2e/2-1", width=200, vocab_size=VOCABULARY, tied_head=True)


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        fused_cpu.kernel_for(torch.zeros(1))  # the self-check runs a block
        yield


def decoded(model, ids, mask=None, edges=(3, 4, 5, 7, 8, 9), cache=None):
    cache, spans = cache or model.new_cache(), zip([0, *edges], [*edges, None], strict=True)
    parts = [(ids[:, a:b], None if mask is None else mask[:, a:b]) for a, b in spans]
    return torch.cat([model(*part, cache=cache).logits for part in parts], 1)


def check(model):
    ids, mask = random_ids(3, 12), torch.arange(12) >= torch.tensor([[0], [2], [5]])
    expected = model(ids, mask).logits[mask]
    with mock.patch.object(Block, "forward", side_effect=AssertionError("not native")):
        found = decoded(model, ids, mask)[mask]
    assert_close(found, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


@pytest.mark.parametrize("seed", range(40))
def test_any_model_decodes_natively_as_its_full_pass(seed):
    torch.manual_seed(seed)
    check(randomised(random_config(seed), torch.float32).eval())


@pytest.mark.parametrize("activation", ["relu2", "gelu_tanh"])
@pytest.mark.parametrize("instructions", native.supported()[:-1])
def test_each_build_on_several_threads(instructions, activation, monkeypatch):
    kernel = native.Kernel(instructions)
    monkeypatch.setattr(native, "kernel", lambda: kernel)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    fused_cpu.kernel_for(torch.zeros(1))
    stage = StageConfig(feed_forward=MLP(activation=activation))
    check(randomised(replace(WIDE, stages=stage), torch.float32).eval())


def test_weights_that_fit_bfloat16_are_read_in_it_and_no_bit_changes(monkeypatch):
    model, ids = randomised(WIDE, torch.float32).bfloat16().float().eval(), random_ids(2, 12)
    block = model.trunk.stages[0].blocks[0]
    block.attention.key.weight[-1, -1] += 1e-5
    from_copies = decoded(model, ids, cache=(cache := model.new_cache()))
    record = cache.bound[block].record
    assert (
        record.query.is_bf16 and cache.bound[model.head].record.is_bf16 and not record.key.is_bf16
    )
    monkeypatch.setattr(fused_cpu, "BF16_COPY_AFTER", None)
    assert torch.equal(decoded(model, ids), from_copies)


def test_a_new_cache_sees_changed_weights_and_a_copy_goes_its_own_way():
    model, ids = randomised(WIDE, torch.float32).bfloat16().float().eval(), random_ids(1, 12)
    decoded(model, ids, cache=(cache := model.new_cache()))
    other = copy.deepcopy(cache)
    assert torch.equal(model(ids, cache=other).logits, model(ids, cache=cache).logits)
    model.trunk.stages[0].blocks[0].feed_forward.up.weight.data.mul_(0.5)
    check(model)


def test_a_hook_still_runs():
    model, ids = randomised(WIDE, torch.float32).eval(), random_ids(1, 12)
    layer = model.trunk.stages[0].blocks[0].feed_forward.down
    layer.register_forward_hook(lambda module, given, output: 0 * output)
    assert_close(decoded(model, ids), model(ids).logits, rtol=1e-3, atol=1e-3)


def test_a_wrong_kernel_is_noticed_and_left_out(monkeypatch, caplog):
    kernel = native.Kernel(native.supported()[0])
    monkeypatch.setattr(kernel, "visit_block", lambda block, place, x: x)
    monkeypatch.setattr(native, "kernel", lambda: kernel)
    model, ids = randomised(WIDE, torch.float32).eval(), random_ids(1, 12)
    assert_close(decoded(model, ids), model(ids).logits, rtol=1e-3, atol=1e-3)
    assert caplog.text.count("failed a self-check") == 1
