from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from loopfold import MLP, Attention, ModelConfig, Norm, StageConfig
from loopfold.kernels.gpu.graphs import Graph
from loopfold.nn.decoding import fused_gpu, generation
from tests.support import VOCABULARY, needs_gpu, random_config, random_ids, randomised

BLOCKS = [
    (
        Attention(heads=4, key_heads=2, query_key_norm=False),
        MLP(activation="silu", gated=True),
        "rms",
    ),
    (
        Attention(heads=2, head_size=5, rotary=0.5, bias=True),
        MLP(activation="gelu", bias=True),
        "layer",
    ),
    (Attention(rotary=0), MLP(activation="relu2"), "rms"),
    (Attention(), MLP(activation="gelu_tanh"), "rms"),
    (Attention(), MLP(activation="relu"), "rms"),
]


@pytest.mark.parametrize(("attention", "mlp", "norm"), BLOCKS)
def test_a_fused_visit_equals_the_full_pass(attention, mlp, norm, device):
    stage = StageConfig(attention=attention, feed_forward=mlp, norm=Norm(kind=norm))
    config = ModelConfig(layout="1x2", width=24, vocab_size=VOCABULARY, stages=stage)
    model, ids = randomised(config, torch.float32).eval().to(device), random_ids(2, 302).to(device)
    mask, cache = torch.arange(302) >= torch.tensor([[0], [297]]), model.new_cache()
    with torch.no_grad():
        expected = model(ids, mask).logits[:, 300:]
        model(ids[:, :300], mask[:, :300], cache=cache)
        assert fused_gpu.can_decode(expected[:, :1])
        with mock.patch.object(type(model.trunk.stages[0].blocks[0].attention), "attend", None):
            found = [model(ids[:, [place]], cache=cache).logits for place in (300, 301)]
    assert_close(torch.cat(found, 1), expected, rtol=1e-4, atol=1e-4)


@needs_gpu
@pytest.mark.parametrize("seed", range(4))
def test_a_graph_gives_the_same_tokens_through_loops_experts_and_folds(seed, monkeypatch, caplog):
    model = randomised(replace(random_config(seed), context=32), torch.float32).cuda()
    rows = 1 + 2 * (seed % 2)
    ids, mask = random_ids(rows, 7).cuda(), torch.arange(7) >= 3 * torch.arange(rows)[:, None]
    with mock.patch.object(Graph, "__call__", autospec=True, side_effect=Graph.__call__) as replays:
        found = model.generate(ids, 40, 1.0, attention_mask=mask, seed=0)
    monkeypatch.setattr(generation, "can_replay", lambda *_: False)
    assert torch.equal(found, model.generate(ids, 40, 1.0, attention_mask=mask, seed=0))
    assert replays.call_count > 10 and not caplog.text
