"""What lets a GPU run ahead, shown without one: no reads, fixed shapes, compiling and replays."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode

import loopfold
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.schedule import draw_loops
from loopfold.encoders.tasks import objective as packing
from loopfold.hardware import Hardware
from loopfold.kernels import experts, reference
from loopfold.kernels.cpu import native
from loopfold.language import scoring
from loopfold.language.objective import NextToken, TokenBatch
from loopfold.nn import experts as feed_forward
from loopfold.nn.attention import softmax as attention
from loopfold.tabular import objective as table_prior
from loopfold.training import fast_path
from loopfold.training.fast_path import Compiled, FastPath
from loopfold.training.objective import Objective
from loopfold.training.step import Updater, read_results
from tests.graphs import Reads, Recorded
from tests.support import OBJECTIVES, TINY, logged, random_config, randomised, run_job

CPU = Hardware.choose("cpu")


class MadeUpTokens(NextToken):
    def __init__(self, model):
        Objective.__init__(self, model, batch_size=0, seed=0)

    def batch(self, step, rows):
        windows = torch.arange(len(rows) * 13).view(-1, 13) * (step + 3) % 23
        return TokenBatch(windows, draw_loops(self.model.config, step))


@pytest.fixture(autouse=True)
def targets_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(scoring, "is_free_to_read", lambda _: False)


@pytest.fixture
def plain_operators(monkeypatch):
    """The native kernel writes unseen by torch, and the portable experts read their counts."""
    monkeypatch.setattr(native, "kernel", lambda: None)
    for module in (attention, feed_forward):
        monkeypatch.setattr(module, "expert_product", lambda *a: reference.expert_product(*a[:6]))


@pytest.fixture
def replaying(monkeypatch):
    def start():
        def choose(objective, recipe, hardware, budget):
            return FastPath(objective, hardware.device, compiles=False, replays=True)

        monkeypatch.setattr(FastPath, "choose", choose)
        monkeypatch.setattr(fast_path, "Graph", Recorded)
        monkeypatch.setattr(fast_path, "side_stream", nullcontext)
        Recorded.replays = 0

    return start


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_step_reads_nothing_back(name, jobs, tmp_path, monkeypatch):
    take, reads, steps = Updater._run_step, Reads(), []

    def watched(self, inputs):
        steps.append(inputs)
        with reads, mock.patch.object(torch.Tensor, "tolist", lambda _: reads.found.append("list")):
            return take(self, inputs)

    monkeypatch.setattr(Updater, "_run_step", watched)
    monkeypatch.setattr(table_prior, "VALIDATED", 1)
    run_job(**jobs[name], steps=2, save_every=9, out=tmp_path / "run")
    assert len(steps) == 2 and reads.found == []


def test_results_are_read_at_log_lines_alone(book, tmp_path):
    with mock.patch("loopfold.training.loop.read_results", wraps=read_results) as reading:
        loopfold.train_lm(data=book, out=tmp_path, steps=12, log_every=5, save_every=99, **TINY)
    assert [len(call.args[0]) for call in reading.call_args_list] == [5, 5, 2]


@pytest.mark.parametrize("seed", range(6))
def test_a_whole_step_runs_on_fake_tensors(seed, monkeypatch):
    """Odd seeds take the GPU's operators and mixed precision."""
    monkeypatch.setattr(experts, "uses_triton", lambda *_: seed % 2)
    hardware = replace(CPU, dtype=torch.bfloat16 if seed % 2 else torch.float32)
    with FakeTensorMode():
        objective = MadeUpTokens(loopfold.LanguageModel(random_config(seed)))
        monkeypatch.setattr(objective, "to", lambda _: objective)  # fake weights cannot be moved
        updater = Updater(objective, Recipe(batch_size=3), hardware, micro_batch=2)
        assert updater.step(0, 0.01).vector.shape == (4 + len(updater.weights),)


@pytest.mark.parametrize("name", ["lm", "electra", "icl", "finetune"])
def test_replayed_steps_equal_eager_ones(
    name, jobs, tmp_path, plain_operators, replaying, monkeypatch, caplog
):
    options = jobs[name] | {"steps": 8, "log_every": 1, "save_every": 9}
    options |= {"min_loops": 1, "micro_batch": 3} if name == "lm" else {}
    monkeypatch.setattr("loopfold.training.step.has_bfloat16", lambda device: False)  # rounding
    run_job(**options, out=tmp_path / "eager")
    replaying()
    monkeypatch.setattr(packing, "rounds_shapes", lambda model: True)
    run_job(**options, out=tmp_path / "replayed")
    assert Recorded.replays == 8 + fast_path.CHECKED_STEPS, caplog.text
    for figure in ("loss", "grad_norm", "tokens"):
        eager = logged(tmp_path / "eager", figure)
        assert logged(tmp_path / "replayed", figure) == pytest.approx(eager, rel=1e-4)


def test_inductor_compiles_each_block_whole_and_once_and_gives_the_eager_loss(monkeypatch):
    def losses(compiles):
        torch.manual_seed(0)
        stage = loopfold.StageConfig(loop=loopfold.Loop(min_loops=1))
        config = loopfold.ModelConfig(layout="1x3e/2-1", width=16, vocab_size=23, stages=stage)
        objective = MadeUpTokens(randomised(config, torch.float32))
        updater = Updater(objective, Recipe(batch_size=2), replace(CPU, compile=compiles), 2)
        steps = [updater.step(0, 0.01)]
        with torch._dynamo.config.patch(error_on_recompile=True):
            steps += [updater.step(number, 0.01) for number in range(1, 6)]
        assert updater.fast_path.name == ("compiled" if compiles else "eager")
        return [result.loss for result in read_results(steps)]

    torch.compiler.reset()
    counters.clear()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True))
    # Muon in bfloat16 would magnify the two paths' rounding.
    monkeypatch.setattr("loopfold.training.step.has_bfloat16", lambda device: False)
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):  # scalar code builds sooner
        assert losses(compiles=True) == pytest.approx(losses(compiles=False), rel=1e-4)
    assert counters["stats"]["unique_graphs"] == 3  # two kinds of block, and the loss


def test_compiled_blocks_have_no_graph_break_in_mixed_precision(
    book, tmp_path, monkeypatch, caplog
):
    def whole_graph(function, dynamic, options, compile=torch.compile):
        return compile(function, dynamic=dynamic, fullgraph=True, backend="aot_eager")

    monkeypatch.setattr(torch, "compile", whole_graph)
    options = TINY | {"data": book, "steps": 2, "precision": "bfloat16", "recompute": True}
    compiled, plain = (
        loopfold.train_lm(out=tmp_path / str(wanted), compile=wanted, dropout=0.1, **options)
        for wanted in (True, False)
    )
    assert compiled["bits_per_byte"] == pytest.approx(plain["bits_per_byte"], rel=0.01)
    assert "eagerly" not in caplog.text


def wrong_loss(self, function):
    return lambda *given: function(*given) * 2 if len(given) == 2 else function(*given)


def wrong_gradient(self, function):
    def compiled(x, *rest):
        return function(3 * x - 2 * x.detach(), *rest)

    return compiled


def failing(self, function):
    return mock.Mock(side_effect=OSError("no compiler\nand much more"))


@pytest.mark.parametrize(
    ("fault", "said"),
    [(wrong_loss, "its loss is"), (wrong_gradient, "gradients differ"), (failing, "(no compiler)")],
)
def test_a_faulty_path_is_named_and_the_run_goes_on_eagerly(
    fault, said, book, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(Compiled, "_compile", fault)
    options = TINY | {"data": book, "steps": 4, "save_every": 9}
    results = [
        loopfold.train_lm(out=tmp_path / str(c), compile=c, **options) for c in (True, False)
    ]
    assert results[0]["bits_per_byte"] == results[1]["bits_per_byte"]
    (message,) = [message for message in caplog.messages if "goes on eagerly" in message]
    assert said in message


@pytest.mark.parametrize(
    ("flag", "budget", "triton", "name"),
    [
        (None, Budget(minutes=2), True, "compiled and replayed as a CUDA graph"),
        (None, Budget(steps=10**10), True, "compiled and replayed as a CUDA graph"),
        (None, Budget(minutes=1), True, "replayed as a CUDA graph"),
        (None, Budget(steps=100), True, "replayed as a CUDA graph"),
        (True, Budget(steps=1), True, "compiled and replayed as a CUDA graph"),
        (False, Budget(minutes=60), True, "eager"),
        (None, Budget(minutes=60), False, "eager"),
    ],
)
def test_the_path_on_cuda_follows_the_flag_and_the_budget(flag, budget, triton, name, monkeypatch):
    monkeypatch.setattr(fast_path, "uses_triton", lambda *_: triton)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H100")
    config = loopfold.ModelConfig(layout="1e", width=16, vocab_size=23)
    hardware = Hardware(torch.device("cuda", 0), torch.float32, compile=flag)
    objective = MadeUpTokens(loopfold.LanguageModel(config))
    assert FastPath.choose(objective, Recipe(), hardware, budget).name == name
