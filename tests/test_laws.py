"""The seven laws, over randomly drawn layouts and parts."""

import random
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import loopfold
from loopfold import ModelConfig, StageConfig
from loopfold.config.cost import cost
from loopfold.kernels import reference
from loopfold.nn import experts
from loopfold.nn.attention import softmax as attention
from loopfold.nn.sequence import BlockContext, SequenceInfo
from tests.support import (
    TINY,
    VOCABULARY,
    gradients,
    loss_of,
    python,
    random_config,
    random_ids,
    randomised,
)

any_model = pytest.mark.parametrize("seed", range(40))


def build(seed):
    torch.manual_seed(seed)
    return randomised(random_config(seed))


def same(actual, expected):
    assert_close(actual, expected, rtol=1e-7, atol=1e-9)


@pytest.fixture
def use_reference(monkeypatch):
    def plain(x, chosen, gates, first, second, rows, relay):
        return reference.expert_product(x, chosen, gates, first, second, rows)

    def switch():
        monkeypatch.setattr(attention, "expert_product", plain)
        monkeypatch.setattr(experts, "expert_product", plain)

    return switch


def by_hand(model, ids, loops):
    """The definitions, with no schedule and with folds as loops over states."""
    config = model.config
    x = model.input(ids, None, None)
    latest, stride = {1: x}, 1
    for index, (shape, stage) in enumerate(zip(config.shapes, model.trunk.stages, strict=True)):
        size = -(-ids.shape[1] // shape.stride)
        if shape.stride > stride:
            x = pool_by_hand(x, shape.stride // stride, stage.fold)
        elif shape.stride < stride:
            x = unpool_by_hand(x, stride // shape.stride, size, stage.fold.weight)
            x = x + latest.get(shape.stride, 0)
        stride = shape.stride
        frame = SequenceInfo(torch.tensor([0]), torch.tensor([size]), size, stride)
        blocks = model.trunk.stages[config.owner(index)].blocks
        passes = (loops or shape.loops) if shape.looped else 1
        loop = config.stages[index].loop
        x = latest[stride] = stage_by_hand(x, stage, blocks, loop, shape.looped, passes, frame)
    return model.head(model.trunk.norm(x))


def stage_by_hand(entry, stage, blocks, loop, looped, passes, frame):
    def scope(block, earlier_passes):
        scaled = earlier_passes and loop.repeat_scale is not None
        return BlockContext(frame, frame, scales=stage.repeat_scales[block] if scaled else None)

    z = {"none": entry, "multiply": torch.ones_like(entry)}.get(loop.inject, entry * 0)
    if loop.order == "aabbcc":
        for number, block in enumerate(blocks):
            for done in range(passes):
                z = block(z, scope(number, done))[0]
        return z
    for done in range(passes):
        before = z
        for number, block in enumerate(blocks):
            if loop.inject != "none" and (number == 0 or not looped):
                if loop.inject == "linear":
                    z = torch.cat([z, entry], -1) @ stage.inject.weight.T
                else:
                    z = z + entry if loop.inject == "add" else z * entry
            if loop.positions and number == 0:
                z = z + stage.positions.weight[:: frame.stride][: frame.size]
            z = block(z, scope(number, done))[0]
        z = (1 - loop.damping) * stage.norm(z) + loop.damping * before
    return z


def pool_by_hand(x, r, fold):
    states, weight = [], fold.weight
    for last in range(0, x.shape[1], r):
        members = x[:, max(0, last - r + 1) : last + 1]
        if weight is None:
            states.append(members.amax(1) if fold.kind == "max" else members.mean(1))
        else:
            flat = members.flatten(1)
            states.append(flat @ weight[:, -flat.shape[1] :].T * r / members.shape[1])
    return torch.stack(states, 1)


def unpool_by_hand(x, r, size, weight):
    maps = [torch.eye(x.shape[2], dtype=x.dtype)] * r if weight is None else weight.chunk(r)
    return torch.stack([x[:, i // r] @ maps[i % r].T for i in range(size)], 1)


@any_model
def test_1_a_model_equals_its_steps_written_out(seed):
    model, ids = build(seed).eval(), random_ids(2, 1 + seed % 17)
    for loops in (None, 4):
        same(model(ids, loops=loops).logits, by_hand(model, ids, loops))


@any_model
def test_2_cached_decoding_equals_the_full_pass(seed):
    model, ids, rng = build(seed).eval(), random_ids(3, 26), random.Random(seed)
    mask = torch.arange(26) >= torch.tensor([[0], [3], [10]])  # rows in different phases
    cuts = sorted(rng.sample(range(1, 26), 6))
    for padding, edges in ((None, range(1, 26)), (None, cuts), (mask, cuts), (mask, range(1, 26))):
        cache, pieces = model.new_cache(), []
        for a, b in zip([0, *edges], [*edges, 26], strict=True):
            part = None if padding is None else padding[:, a:b]
            pieces.append(model(ids[:, a:b], part, cache=cache).logits)
        real = slice(None) if padding is None else padding
        same(torch.cat(pieces, 1)[real], model(ids, padding).logits[real])


@pytest.mark.parametrize("layout", ["1/2-1", "1-1x2/3-1", "1/2-1e/6-1/2-1"])
def test_1_and_2_hold_for_max_pooling(layout):
    config = ModelConfig(
        layout=layout, width=12, vocab_size=VOCABULARY, stages=StageConfig(pool="max")
    )
    model, ids = randomised(config).eval(), random_ids(2, 14)
    logits, cache = model(ids).logits, model.new_cache()
    same(logits, by_hand(model, ids, None))
    same(
        torch.cat([model(part, cache=cache).logits for part in ids.split([1, 4, 1, 8], 1)], 1),
        logits,
    )


@any_model
def test_3_a_later_token_changes_no_earlier_output(seed):
    model, ids = build(seed).eval(), random_ids(1, 14)
    variants = ids.repeat(14, 1)
    variants.diagonal().add_(1).remainder_(VOCABULARY)  # row t differs at token t
    logits, base = model(variants).logits, model(ids).logits[0]
    for t in range(14):
        same(logits[t, :t], base[:t])
        assert not torch.equal(logits[t, t], base[t])


@any_model
def test_4_a_row_does_not_depend_on_padding_or_other_rows(seed):
    model, ids = build(seed).train(), random_ids(4, 15)
    place = torch.arange(15)
    mask = torch.stack([place < 15, place < 6, place >= 14 - seed % 9, place % 3 != 0])
    batch = model(ids.masked_fill(~mask, -100), mask.long())
    alone = [model(row[real][None]) for row, real in zip(ids, mask, strict=True)]
    same(batch.logits[mask], torch.cat([output.logits[0] for output in alone]))
    same(batch.aux_loss, torch.stack([output.aux_loss for output in alone]).mean())


@any_model
def test_5_fast_paths_equal_the_reference(seed, use_reference):
    """The kernel's own tests hold each path to this in its own precision."""
    model, ids = build(seed).train(), random_ids(2, 13)
    fast = gradients(model, loss_of(model(ids)))
    model.trunk.recompute = True
    recomputed = gradients(model, loss_of(model(ids)))
    model.trunk.recompute = False
    use_reference()
    plain = gradients(model, loss_of(model(ids)))
    same(fast, plain)
    same(recomputed, plain)


def test_6_a_saved_model_gives_the_same_outputs_in_a_new_process(tmp_path):
    ids, expected = random_ids(2, 11), []
    for seed in range(20):
        model = build(seed).float().eval()
        loopfold.save(model, tmp_path / str(seed))
        expected.append(model(ids).logits)
    script = (
        "import loopfold, torch;"
        f"torch.save([loopfold.load(str(s))(torch.tensor({ids.tolist()})).logits"
        " for s in range(20)], 'logits.pt')"
    )
    python("-c", script, cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "logits.pt"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(4))
def test_6_an_interrupted_run_ends_with_the_same_bits(seed, book, tmp_path, fail_at_step):
    rng = random.Random(seed)
    options = TINY | {
        "data": book,
        "steps": 9,
        "seed": seed,
        "layout": rng.choice(["2x3e", "1x2e/3-1", "1-1x3e/2-1x2"]),
        "optimizer": ["muon", "adamw"][seed % 2],
        "min_loops": 1,
        "window": 2,
        "dropout": 0.1,
        "expert_dropout": 0.2,
        "micro_batch": 3,
        "save_every": 3,
    }
    loopfold.train_lm(out=tmp_path / "whole", **options)
    with fail_at_step(rng.randrange(3, 9)):
        loopfold.train_lm(out=tmp_path / "resumed", **options)
    loopfold.train_lm(out=tmp_path / "resumed", **options)
    whole, resumed = (tmp_path / name / "model.safetensors" for name in ("whole", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()


@any_model
def test_7_the_plan_counts_the_real_parameters_and_products(seed, use_reference):
    config = replace(random_config(seed), context=24)  # a multiple of every stride
    model, planned = randomised(config).eval(), cost(config, loops=2)
    assert planned.parameters == sum(weight.numel() for weight in model.parameters())

    use_reference()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(random_ids(1, 24), loops=2)
    assert planned.macs_per_token == pytest.approx(counter.get_total_flops() / 2 / 24, abs=0.51)

    cache = model.new_cache()
    model(random_ids(1, 24), loops=2, cache=cache)
    numbers = sum(store.data.numel() for store in cache.stores.values())
    assert planned.cache_bytes_per_token == pytest.approx(4 * numbers / 24, abs=0.51)
