import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import loopfold
from loopfold import Learner, LoopfoldError, Prompt, Trunk
from loopfold.config.cost import cost
from loopfold.config.presets import paper_learner
from loopfold.icl.config import dense_learner
from loopfold.icl.learner import TOLERANCE
from tests.support import randomised

PROMPT = Prompt(dims=3, examples=6, scale=2)


def learner(layout="1x3", build=dense_learner, prompt=PROMPT):
    return randomised(build(prompt, layout, width=16, heads=2)).eval()


def prompts(rows=4):
    return torch.randn(rows, 7, 3).double(), torch.randn(rows, 7).double()


def papers_body(stage, h):
    """M of the paper, from the weights alone."""

    def norm(module, x):
        return F.layer_norm(x, (16,), module.weight, module.bias, 1e-5)

    h = h + stage.positions.weight[: h.shape[1]]
    for block in stage.blocks:
        heads, x = block.attention, norm(block.attention_norm, h)
        q, k, v = (
            part(x).unflatten(-1, (2, 8)).transpose(1, 2)
            for part in (heads.query, heads.key, heads.value)
        )
        scores = q @ k.mT / math.sqrt(8) + torch.full((14, 14), -math.inf).triu(1)
        h = h + heads.output((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        inner = block.feed_forward.up(norm(block.feed_forward_norm, h))
        h = h + block.feed_forward.down(F.gelu(inner, approximate="tanh"))
    return norm(stage.norm, h)


@pytest.mark.parametrize(("layout", "passes"), [("1x3", 3), ("2x2", 2), ("3", 1)])
def test_the_papers_learner_equals_its_definition(layout, passes):
    model, (xs, ys) = learner(layout, paper_learner), prompts()
    tokens = torch.zeros(4, 14, 3).double()
    tokens[:, ::2], tokens[:, 1::2, 0] = xs, ys
    embedded, z = model.input(tokens), 0
    for _ in range(passes):
        z = papers_body(model.trunk.stages[0], z + embedded)
    assert_close(model(xs, ys).predictions, model.head(z)[:, ::2, 0])


@pytest.mark.parametrize(
    ("name", "in_blocks", "in_all"),
    [("looped-linear", 790_272, 847_873), ("standard-relu-network", 9_477_632, 9_535_233)],
)
def test_presets_have_the_papers_parameters_and_start(name, in_blocks, in_all):
    model = Learner(loopfold.preset(name))
    stage = model.trunk.stages[0]
    assert sum(w.numel() for w in model.parameters()) == in_all == loopfold.plan(name)["parameters"]
    assert (
        sum(w.numel() for w in (*stage.blocks.parameters(), *stage.norm.parameters())) == in_blocks
    )
    for weight_name, weight in stage.named_parameters():
        if weight.ndim == 2:
            writes = "output" in weight_name or "down" in weight_name
            deviation = 0.02 / math.sqrt(2 * len(stage.blocks)) if writes else 0.02
            assert weight.std().item() == pytest.approx(deviation, rel=0.03)
    assert 0.2 < model.input.weight.abs().max() <= 20**-0.5


@pytest.mark.parametrize("build", [dense_learner, paper_learner])
@pytest.mark.parametrize("layout", ["1x3", "2", "1-1x2e/2-1"])
def test_a_prediction_sees_its_x_and_earlier_examples_only(layout, build):
    model, (xs, ys) = learner(layout, build), prompts()
    assert cost(model.config).parameters == sum(w.numel() for w in model.parameters())
    base = model(xs, ys).predictions
    xs[:, 4:], ys[:, 3:] = xs[:, 4:] + 1, ys[:, 3:] + 1
    changed = model(xs, ys).predictions
    assert_close(changed[:, :4], base[:, :4])
    assert (changed[:, 4:] != base[:, 4:]).all()


def test_each_pass_is_what_that_many_loops_give():
    model, (xs, ys) = learner(), prompts()
    expected = [model(xs, ys, loops).predictions for loops in range(1, 6)]
    assert_close(model.by_pass(xs, ys, 5), torch.stack(expected))


def test_auto_takes_each_prediction_where_it_settles():
    model, (xs, ys) = learner(), prompts()
    predictions, passes = model.answer(xs, ys, "auto")
    every = model.by_pass(xs, ys, 100)
    calm = every.diff(dim=0).abs() <= TOLERANCE * PROMPT.scale
    first = (calm[1:] & calm[:-1]).int().argmax(0) + 3
    assert passes.long().equal(first) and len(first.unique()) > 3 and first.max() < 100
    assert_close(predictions, every.gather(0, first[None] - 1)[0])
    assert_close(model.answer(xs[:1, :3], ys[:1, :3], "auto")[0], predictions[:1, :3])


def test_predict_takes_arrays_lists_and_tensors(tmp_path):
    model, (xs, ys) = learner().float(), (part.float() for part in prompts(1))
    expected = model(xs, ys).predictions[0].detach()
    loopfold.save(model, tmp_path)
    predict, x, y = loopfold.load(tmp_path).predict, xs[0], ys[0]
    assert_close(predict(x[:6], y[:6], x[[0, 6]])[1], expected[6])
    assert_close(predict(x[:2].numpy(), y[:2].tolist(), x[2:3].numpy()), expected[2:3].numpy())
    assert predict([], [], x[0].tolist()) == pytest.approx(expected[0].item(), abs=1e-6)
    assert predict(x[:2], y[:2], np.zeros((0, 3))).shape == (0,)
    padded = F.pad(x[:, :2], (0, 1))
    assert_close(predict(x[:4, :2], y[:4], x[4:, :2]), predict(padded[:4], y[:4], padded[4:]))


@pytest.mark.parametrize(
    ("xs", "ys", "queries", "message"),
    [
        (np.ones((7, 3)), np.ones(7), np.ones((1, 3)), "at most 6 examples, not 7"),
        (np.ones((2, 4)), np.ones(2), np.ones((1, 4)), "1 to 3 dimensions, not 4"),
        (np.ones((2, 3)), np.ones(3), np.ones((1, 3)), r"not \[2, 3\], \[3\] and \[1, 3\]"),
        (np.ones((2, 3)), np.ones(2), np.ones((1, 2)), "must have the shapes"),
        (np.ones((2, 3)), [1, np.nan], np.ones((1, 3)), r"ys\[1\] is not a finite"),
        (np.ones((2, 3)), np.ones(2), [[0, 1e300, 0]], r"queries\[0, 1\] is not a finite"),
        (np.ones((2, 3)), np.ones(2), [[0, 1e38, 0]], "too large"),
        ([[1, 2, 3], [1]], np.ones(2), np.ones((1, 3)), "xs must be an array of numbers"),
    ],
)
def test_predict_says_what_fits(xs, ys, queries, message):
    with pytest.raises(LoopfoldError, match=message):
        learner().float().predict(xs, ys, queries)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("layout", "build"), [("1-1x2e/2-1", dense_learner), ("1x3", paper_learner)]
)
def test_predict_reads_the_examples_once_and_answers_each_query_as_if_alone(layout, build, dtype):
    model = learner(layout, build).to(dtype)
    xs, ys, queries = torch.randn(6, 3), torch.randn(6), torch.randn(40, 3)
    alone = torch.stack([model.predict(xs, ys, query, loops=2) for query in queries])
    with mock.patch.object(Trunk, "forward", autospec=True, side_effect=Trunk.forward) as calls:
        assert_close(model.predict(xs, ys, queries, loops=2), alone, rtol=1e-3, atol=1e-3)
    assert sum(call.args[1].shape[:2].numel() for call in calls.call_args_list) <= 2 * len(xs) + 64
    model.register_forward_hook(lambda *call: call[2]._replace(predictions=call[2][0] + 100))
    assert_close(model.predict(xs, ys, queries, loops=2), alone + 100, rtol=1e-3, atol=1e-3)
