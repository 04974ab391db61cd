from dataclasses import replace
from unittest import mock

import pytest
import torch

from loopfold.decoding import torch_decoder
from loopfold.kernels.gpu.graphs import Graph
from tests.support import needs_gpu, random_config, random_ids, randomised


@needs_gpu
@pytest.mark.parametrize("seed", range(4))
def test_a_graph_gives_the_same_tokens_through_loops_experts_and_folds(seed, monkeypatch, caplog):
    model = randomised(replace(random_config(seed), context=32), torch.float32).cuda()
    rows = 1 + 2 * (seed % 2)
    ids, mask = random_ids(rows, 7).cuda(), torch.arange(7) >= 3 * torch.arange(rows)[:, None]
    with mock.patch.object(Graph, "__call__", autospec=True, side_effect=Graph.__call__) as replays:
        found = model.generate(ids, 40, 1.0, attention_mask=mask, seed=0)
    monkeypatch.setattr(torch_decoder, "can_replay", lambda *_: False)
    assert torch.equal(found, model.generate(ids, 40, 1.0, attention_mask=mask, seed=0))
    assert replays.call_count > 10 and not caplog.text
