"""A user's loop, pool, unpool and halting rule train, save, decode, and are planned and checked."""

import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import loopfold
from loopfold import EncoderConfig, Loop, LoopfoldError, ModelConfig, StageConfig, Trace
from tests.support import VOCABULARY, logged, random_ids, randomised

EXAMPLE = Path(__file__).parents[1] / "examples/own_loop.py"
SMALL = {"width": 16, "context": 16, "batch_size": 2, "steps": 3, "vocab_size": 300}


def registered(base, module, name="mine", **constants):
    body = {"__annotations__": {"kind": str}, "kind": name, **constants}
    config = dataclass(frozen=True, kw_only=True)(type(name, (base,), body))
    loopfold.register_part(config)(module)
    return config()


@pytest.fixture
def hyper():
    return runpy.run_path(str(EXAMPLE))["Hyper"]()


def model_of(layout, **stage):
    config = ModelConfig(layout=layout, width=8, vocab_size=VOCABULARY, stages=StageConfig(**stage))
    torch.manual_seed(0)
    return randomised(config).eval()


class Weighing(nn.Module):
    def __init__(self, width, config, scales, ratio):
        super().__init__()
        self.score = nn.Linear(width, 1, bias=False)

    def forward(self, windows, real):
        weights = self.score(windows).masked_fill(~real[..., None], -torch.inf).softmax(2)
        return (weights * windows).sum(2), {"peak": weights.amax(2).mean()}


class Spreading(nn.Module):
    def __init__(self, width, config, scales, ratio):
        super().__init__()
        self.map, self.ratio = nn.Linear(width, ratio * width), ratio

    def forward(self, x):
        return self.map(x).unflatten(2, (self.ratio, -1)), {}


class ByChange(nn.Module):
    def __init__(self, width, config, scales):
        super().__init__()
        self.score = nn.Linear(width, 1)

    def forward(self, before, after, number):
        odds = self.score(after - before)[..., 0]
        return odds, {"loss": 0.01 * (-odds).sigmoid().mean()}


class AfterTwo(nn.Module):
    def __init__(self, width, config, scales):
        super().__init__()

    def forward(self, before, after, number):
        return torch.full(after.shape[:2], number == 1), {}


class Layer(nn.Module):
    def __init__(self, width, config, scales):
        super().__init__()
        self.map = nn.Linear(width, width)

    def forward(self, routing, x, scope):
        return self.map(self.map(x)), {"loss": self.map.bias.square().sum(), "passes": scope.number}


def test_each_kind_of_part_keeps_the_laws():
    loopfold.check_laws(registered(loopfold.PoolPart, Weighing))
    loopfold.check_laws(registered(loopfold.UnpoolPart, Spreading))
    loopfold.check_laws(registered(loopfold.HaltingPart, ByChange))


def test_the_laws_name_a_loop_that_looks_ahead():
    class Peeking(loopfold.LoopModule):
        def __init__(self, width, config, scales):
            super().__init__()

        def enter(self, state, entry, scope):
            return state + entry.mean(1, keepdim=True)

    with pytest.raises(LoopfoldError, match="a later token never changes"):
        loopfold.check_laws(registered(loopfold.LoopPart, Peeking))


def test_hyper_connections_equal_their_definition(hyper):
    model, ids = model_of("1x3", loop=Loop(part=hyper)), random_ids(2, 5)
    part, plain = model.trunk.stages[0].part, model_of("1x1")
    plain.load_state_dict(model.state_dict(), strict=False)
    streams = torch.stack([model.input(ids, None, None)] * 4, 2)
    for _ in range(3):
        x, trace = part.reads @ streams, Trace()
        plain.trunk(x, trace=trace)
        streams = part.mixes @ streams + part.writes * (trace.passes[0][1] - x)[:, :, None]
    assert_close(model(ids).logits, model.head(model.trunk.norm(streams.mean(2))))


def test_a_loops_own_state_follows_the_rows_that_go_on(hyper):
    loop = Loop(part=hyper, inject="add", damping=0.2, norm=True)
    model, ids, counts = model_of("1-1x4", loop=loop), random_ids(3, 5), [3, 1, 4]
    alone = [model(row[None], loops=n).logits for row, n in zip(ids, counts, strict=True)]
    assert_close(model(ids, loops=torch.tensor(counts)).logits, torch.cat(alone))


def test_an_encoder_takes_a_loop_and_a_pool_and_ignores_padding(hyper):
    stage = StageConfig(loop=Loop(part=hyper), pool=registered(loopfold.PoolPart, Weighing))
    encoder = EncoderConfig(head=loopfold.Head(task="classify", labels=("a", "b")))
    sizes = {"width": 8, "vocab_size": VOCABULARY}
    model = randomised(ModelConfig(layout="1-1x2/2", stages=stage, encoder=encoder, **sizes)).eval()
    ids = random_ids(1, 9)
    assert_close(model(ids, torch.arange(9)[None] < 4).logits, model(ids[:, :4]).logits)


def test_a_rule_may_be_a_plain_condition_in_any_loop():
    rule = registered(loopfold.HaltingPart, AfterTwo, weighs_losses=False)
    model, ids = model_of("1x5-1", loop=Loop(gate=rule)).float(), random_ids(2, 5)
    assert_close(model(ids, loops="auto").logits, model(ids, loops=2).logits)
    assert model.generate(ids, 6, loops="auto").equal(model.generate(ids, 6, loops=2))


def test_all_kinds_train_together_by_flags_and_decode(hyper, book, tmp_path):
    registered(loopfold.PoolPart, Weighing, "weighing")
    registered(loopfold.UnpoolPart, Spreading, "spreading")
    registered(loopfold.HaltingPart, ByChange, "change")
    parts = {"loop_part": "hyper", "pool": "weighing", "unpool": "spreading", "halting": "change"}
    parts |= {"layout": "1-1/2-1x3", "set": "loop.part.streams=2"}
    result = loopfold.train_lm(data=book, out=tmp_path, log_every=1, **parts, **SMALL)
    model = loopfold.load(tmp_path)
    planned = loopfold.plan(width=16, vocab_size=300, **parts)["parameters"]
    assert planned == result["parameters"] == sum(weight.numel() for weight in model.parameters())
    assert not model.trunk.stages[2].part.mixes.equal(torch.eye(2))
    for name in "hyper.spread", "weighing.peak", "change.loss":
        assert len(logged(tmp_path, name)) == 3
    ids = model.generate(random_ids(2, 3), 8)
    assert model(ids).logits[:, 2:-1].argmax(2).equal(ids[:, 3:])


@pytest.mark.parametrize("recompute", [False, True])
def test_a_parts_loss_is_summed_over_its_visits_and_trains(recompute):
    model = model_of("1x3", feed_forward=registered(loopfold.FeedForwardPart, Layer))
    bias, trace = model.trunk.stages[0].blocks[0].feed_forward.map.bias, Trace()
    assert model(random_ids(1, 4)).aux_loss == 0
    model.train().trunk.recompute = recompute
    loss = model(random_ids(1, 4), trace=trace).aux_loss
    assert_close(torch.autograd.grad(loss, bias)[0], 3 * 2 * bias)
    assert torch.stack(trace.figures["mine.passes"]).tolist() == [0, 1, 2]


def test_a_parts_macs_are_counted_by_running_it():
    class Scores(nn.Module):
        def __init__(self, width, config, scales):
            super().__init__()

        def forward(self, queries, keys, values, scope):
            return (queries @ keys.mT).tril() @ values, {}

    class ReadsValues(Layer):
        def forward(self, routing, x, scope):
            return super().forward(routing, x * float(x.sum() != 0), scope)

    registered(loopfold.AttentionPart, Scores, "scores")
    for module in Layer, ReadsValues:
        registered(loopfold.FeedForwardPart, module)
        sizes = {"width": 8, "vocab_size": 10, "context": 4096}
        plan = loopfold.plan("1", attention="scores", feed_forward="mine", **sizes)
        assert plan["macs_per_token"] == 2 * 4096 * 8 + 2 * 8 * 8 + 8 * 10


def test_a_part_that_needs_its_own_length_is_guessed_with_a_word(caplog):
    class Mixer(Layer):
        def forward(self, routing, x, scope):
            return self.map(x.mT).mT, {}

    registered(loopfold.FeedForwardPart, Mixer, "mixer")
    assert loopfold.plan("1", width=16, context=16, feed_forward="mixer")["macs_per_token"]
    assert "its MACs are guessed" in caplog.text


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x: x, r"a tensor and a dict, as in `return y, \{\}`, and not a tensor"),
        (lambda x: (x, None), r"and not \(Tensor, NoneType\)"),
        (lambda x: (x[..., :3], {}), r"of the shape \[2, 6, 16\], and not .* \[2, 6, 3\]"),
        (lambda x: (x, {"loss": x}), "one number as its 'loss'"),
    ],
)
def test_a_wrong_result_is_named(result, message):
    wrong = type("Wrong", (Layer,), {"forward": lambda self, routing, x, scope: result(x)})
    registered(loopfold.FeedForwardPart, wrong)
    with pytest.raises(LoopfoldError, match=f"forward of the part 'mine' must return .*{message}"):
        loopfold.plan("1", width=16, feed_forward="mine")


@pytest.mark.parametrize(
    ("hook", "wrong"),
    [
        ("start", lambda self, state, entry: state[0]),
        ("enter", lambda self, state, entry, scope: torch.cat([state, entry], 2)),
        ("leave", lambda self, state, entered, result, scope: (result[:, 1:], {})),
        ("read", lambda self, state: None),
    ],
)
def test_a_loop_of_another_shape_is_refused_before_training(hook, wrong, book, tmp_path):
    body = {"__init__": lambda self, *_: nn.Module.__init__(self), hook: wrong}
    registered(loopfold.LoopPart, type("Wrong", (loopfold.LoopModule,), body))
    with pytest.raises(LoopfoldError, match=f"{hook} of the part 'mine' must return"):
        loopfold.train_lm(data=book, out=tmp_path / "run", layout="1x2", loop_part="mine", **SMALL)
    assert not list(tmp_path.glob("run/[!.]*"))


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        ("2", {"loop_part": "hyper"}, "needs a stage with x"),
        ("2x2", {"halting": "hyper"}, "not a kind for --halting"),
        ("1-1/2-1", {"pool": "meen"}, "choose from mean"),
        ("2x2", {"loop_part": "hyper", "loop_order": "aabbcc"}, "has no passes"),
    ],
)
def test_a_part_in_the_wrong_place_is_refused(layout, options, message, hyper):
    with pytest.raises(LoopfoldError, match=message):
        loopfold.plan(layout, **options)
