"""`train lm --init` with another layout."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import loopfold
from loopfold import MLP, LoopfoldError, StageConfig
from tests.support import logged

IDS = torch.arange(24).view(2, 12)
SHORT = {"context": 16, "batch_size": 2}


def weights(model, stage, block):
    return model.trunk.stages[stage].blocks[block].state_dict()


def test_a_loop_starts_as_the_original_and_is_it_at_one_pass(convert):
    model = convert("4", "1-2x3-1")
    assert model(IDS).logits.equal(expected := convert.source(IDS).logits)
    torch.nn.init.ones_(model.trunk.stages[1].repeat_scales)
    assert model(IDS, loops=1).logits.equal(expected)
    assert not torch.allclose(model(IDS).logits, expected, atol=0.01)


@pytest.mark.parametrize(
    ("mlp", "sizes", "shape"),
    [
        ({"activation": "silu", "gated": True}, {}, (8, 4, 6)),
        ({"activation": "silu", "gated": True}, {"experts": 4}, (4, 2, 12)),
        ({"activation": "relu2"}, {"experts": 5, "ff_active": 2}, (5, 2, 24)),
        ({"activation": "gelu", "bias": True}, {"expert_width": 8, "ff_active": 6}, (12, 6, 8)),
        ({"activation": "gelu", "bias": True, "gated": True}, {"ff_active": 3}, (6, 3, 8)),
    ],
)
def test_upcycled_experts_start_as_the_mlp(mlp, sizes, shape, convert):
    model = convert("3", "1-2x2e", StageConfig(feed_forward=MLP(hidden=24, **mlp)), **sizes)
    part, trace = model.config.stages[1].feed_forward, loopfold.Trace()
    assert (part.experts, part.active, part.hidden) == shape
    assert_close(model(IDS, trace=trace).logits, convert.source(IDS).logits, atol=1e-5, rtol=1e-5)
    assert len(trace.visits[1].routes["feed_forward"].chosen.unique()) > part.active


def test_tied_blocks_are_means_or_evenly_spaced(convert):
    mean, spaced = convert("7", "1-2x3"), convert("7", "1-2x3", out="spaced", tie="spaced")
    old = [weights(convert.source, 0, block) for block in range(7)]
    assert_close(weights(mean, 1, 1), {k: (old[2][k] + old[4][k] + old[6][k]) / 3 for k in old[0]})
    assert_close([weights(spaced, 1, 0), weights(spaced, 1, 1)], [old[1], old[6]])
    assert_close(weights(convert("7", "3", out="dropped"), 0, 1), old[3])


def test_our_own_run_takes_another_loop_count(convert):
    stage = StageConfig(loop=loopfold.Loop(min_loops=3, inject="linear", norm=True), pool="linear")
    model = convert("1-1x4e/2-1", "1-1x2e/2-1", stage)
    assert model(IDS).logits.equal(convert.source(IDS, loops=2).logits)


def test_tying_distils_and_resumes_exactly(convert, book, tmp_path, fail_at_step):
    options = SHORT | {"data": book, "steps": 20, "learning_rate": 0.01}
    before, after = convert("4", "2x2", out="first"), convert("4", "2x2", **options)
    goal = convert.source(IDS).logits.log_softmax(2)
    near, far = (
        F.kl_div(m(IDS).logits.log_softmax(2), goal, reduction="sum", log_target=True)
        for m in (after, before)
    )
    assert near < far and logged(tmp_path / "new")[0] < 2  # the text's own loss is over 5
    with fail_at_step(13):
        convert("4", "2x2", out="resumed", **options)
    assert convert("4", "2x2", out="resumed", **options)(IDS).logits.equal(after(IDS).logits)
    with pytest.raises(LoopfoldError, match="another distill"):
        convert("4", "2x2", distill=False, **options)


def test_a_costly_model_is_validated_on_fewer_tokens(convert, book, monkeypatch):
    score, scored = loopfold.language.objective.score, []

    def counting(*arguments):
        nats, tokens = score(*arguments)
        scored.append(tokens)
        return nats, tokens

    monkeypatch.setattr("loopfold.language.objective.score", counting)
    monkeypatch.setattr("loopfold.language.convert.LEAST_SCORED_TOKENS", 32)
    convert("2", "2", data=book, **SHORT)
    monkeypatch.setattr("loopfold.language.convert.CPU_VALIDATION_MACS", 1)
    convert("2", "2", data=book, out="costly", **SHORT)
    assert scored[0] > 100 and 32 <= scored[1] <= 64


def test_no_steps_on_data_score_it_and_more_steps_open_the_loop(convert, book):
    convert("2", "1-1x2e", data=book, **SHORT)
    first = convert.result["bits_per_byte"]
    model = convert("2", "1-1x2e", data=book, steps=8, **SHORT)
    assert convert.result["bits_per_byte"] < first and model.trunk.stages[1].repeat_scales.all()
    router = model.trunk.stages[1].blocks[0].feed_forward.router.weight
    assert not router[0].equal(router[1])


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ("6", "2-2x2-3", {}, "the nearest is 2-2x2-2$"),
        ("6", "1-2x3-1", {}, "the nearest is 1-2x3-3$"),
        ("1", "1-1", {}, "the nearest is 1$"),
        ("2x2", "1-1", {}, "would change a loop's blocks"),
        ("2e", "2", {}, "write it with e"),
        ("1-1e", "2e", {}, "mix kinds"),
        ("2", "1/2", {}, "must end at stride 1"),
        ("2", "2x2", {"tie": "mean"}, "--tie is for"),
        ("2", "2x2", {"experts": 4}, "adds an e"),
        ("2", "2e", {"expert_width": 5}, "must divide"),
        ("2", "2e", {"expert_width": 8, "experts": 4}, "multiples of 3"),
        ("2", "2", {"learning_rate": 0.1}, "only converts"),
        ("2", "2", {"steps": 1}, "no data"),
    ],
)
def test_what_cannot_be_converted_is_refused(old, new, options, message, convert, tmp_path):
    with pytest.raises(LoopfoldError, match=message):
        convert(
            old,
            new,
            StageConfig(feed_forward=MLP(hidden=24)) if "e" not in old else StageConfig(),
            **options,
        )
    assert not (tmp_path / "new").exists()
