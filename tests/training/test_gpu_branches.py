"""The branches that only a GPU takes, under Dynamo: on the meta device, with Triton's operators."""

from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close

import loopfold
from loopfold import Attention, Convolution, StageConfig, StickBreaking, SwitchHead, Window
from loopfold.config.sizing import Speed
from loopfold.hardware import is_out_of_memory
from loopfold.kernels import attention, experts
from loopfold.language.objective import TokenBatch
from loopfold.training import optimizers
from loopfold.training.fast_path import Compiled
from loopfold.training.step import Updater
from tests.support import run_job
from tests.training.test_fast_path import MadeUpTokens

ONE_EXPERT = StageConfig(attention=SwitchHead(experts=1, active=1))


@pytest.mark.parametrize(
    ("layout", "stages", "graphs", "products"),
    [
        ("1-2x4e/2-1", StageConfig(), 3, 4),  # two kinds of block, and the loss
        ("1e-2e", (StageConfig(attention=Convolution()), ONE_EXPERT), 3, 4),  # the default model
        ("2x2", StageConfig(attention=Attention(heads=4, key_heads=2)), 2, 0),
        ("2x2", StageConfig(attention=Window(span=8)), 2, 0),
        ("2x2", StageConfig(attention=StickBreaking()), 2, 0),
    ],
)
def test_each_kind_of_block_is_one_graph_that_calls_the_expert_kernel(
    layout, stages, graphs, products, monkeypatch
):
    seen = []

    def record(graph, inputs):
        seen.append(Counter(str(node.target) for node in graph.graph.nodes))
        return graph

    backend = aot_autograd(fw_compiler=record, bw_compiler=lambda graph, _: graph)

    def whole(function, dynamic, options, compile=torch.compile):
        return compile(function, dynamic=dynamic, fullgraph=True, backend=backend)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", whole)
    monkeypatch.setattr(experts, "uses_triton", lambda *_: True)
    config = loopfold.ModelConfig(layout=layout, width=16, vocab_size=23, stages=stages)
    objective = MadeUpTokens(loopfold.LanguageModel(config)).to("meta")
    batch = TokenBatch(torch.zeros(2, 301, dtype=torch.long, device="meta"), None)
    with Compiled(objective).in_place():
        objective(batch)
        objective(batch)
    assert len(seen) == graphs
    assert sum(calls["loopfold.routed.default"] for calls in seen) >= products
    assert any(calls["loopfold.top_k.default"] for calls in seen) == bool(products)


def test_compiled_code_is_not_taken_for_an_export():
    def flag(x):
        return x + experts.is_exporting()

    class Flag(torch.nn.Module):
        forward = staticmethod(flag)

    zero = torch.zeros(1)
    assert torch.compile(flag, backend="eager", fullgraph=True)(zero) == 0
    assert torch.export.export(Flag(), (zero,)).module()(zero) == 1


@pytest.mark.parametrize(("queries", "masked"), [(9, False), (9, True), (1, True)])
def test_grouped_heads_never_ask_for_a_kernel_that_a_gpu_lacks(queries, masked, monkeypatch):
    q, (k, v) = torch.randn(2, 6, queries, 8).double(), torch.randn(2, 2, 2, 9, 8).double()
    mask = torch.rand(2, 1, queries, 9) < 0.8 if masked else None
    expected = attention.attention(q, k, v, mask)
    assert not attention._fuses_groups(q.float().to("meta"), mask)
    monkeypatch.setattr(attention, "_fuses_groups", lambda *_: False)
    real = F.scaled_dot_product_attention
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=real) as calls:
        assert_close(attention.attention(q, k, v, mask), expected)
    (ours, theirs, *_), options = calls.call_args
    assert ours.shape[1] == theirs.shape[1] and not options.get("enable_gqa")


def test_devices_are_sized_in_their_true_order():
    def rate(name, kind="cuda", bfloat16=True):
        return Speed.of(kind, 1, name, bfloat16).macs_per_second

    names = "Tesla T4", "NVIDIA GeForce RTX 3060", "NVIDIA A10G", "NVIDIA GeForce RTX 3090", "H100"
    rates = [rate("", "mps"), *map(rate, names)]
    assert rates == sorted(set(rates)) and rate("H100", bfloat16=False) < rate("RTX 3090")
    widths = [loopfold.plan("4", device=name, minutes=5)["width"] for name in ("T4", "RTX 3090")]
    assert widths[0] < widths[1]


def test_a_table_batch_has_no_float64_which_mps_lacks(jobs, tmp_path, monkeypatch):
    take, dtypes = Updater._run_step, set()

    def watched(self, inputs):
        dtypes.update(part.dtype for bundle, _ in inputs.batches[0] for part in bundle)
        with mock.patch.object(torch.Tensor, "double", side_effect=TypeError):
            return take(self, inputs)

    monkeypatch.setattr(Updater, "_run_step", watched)
    monkeypatch.setattr("loopfold.tabular.objective.VALIDATED", 1)
    run_job(**jobs["table"], steps=1, out=tmp_path)
    assert dtypes == {torch.float32, torch.bool}


def test_a_step_is_skipped_where_the_optimiser_would_ignore_found_inf(monkeypatch):
    monkeypatch.setattr(optimizers, "HONOURS_FOUND_INF", ())
    weight = torch.ones(2, requires_grad=True)
    weight.grad, heedless = torch.ones(2), torch.optim.RMSprop([{"params": [weight], "share": 1}])
    optimizers.step_unless(torch.ones(()), heedless, torch.tensor(0.1))
    assert weight.tolist() == [1, 1]
    optimizers.step_unless(torch.zeros(()), heedless, torch.tensor(0.1))
    assert weight.max() < 1


def test_running_out_of_memory_on_mps_is_recognised():
    assert is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 9.1 GiB)"))
    assert not is_out_of_memory(RuntimeError("MPS does not support float64"))
