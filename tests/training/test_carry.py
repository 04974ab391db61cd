from collections import Counter

import pytest
import torch
from torch.testing import assert_close

import loopfold
from loopfold import CarriedState, LoopfoldError

WIDTH = 8


def looped():
    torch.manual_seed(0)
    stage = loopfold.StageConfig(loop=loopfold.Loop(inject="add", norm=True))
    config = loopfold.ModelConfig(layout="1x2", width=WIDTH, stages=(stage,), init="gpt2")
    return loopfold.Trunk(config)


class RunningMean(loopfold.Objective):
    def __init__(self):
        super().__init__(looped(), batch_size=4, seed=0)
        self.carried = CarriedState()

    def batch(self, step, indices):
        seeds = (100 * self.carried.began(step, index) + index for index in indices)
        rows = [torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(n)) for n in seeds]
        return torch.stack(rows), self.carried.slots(step, indices)

    def forward(self, batch):
        x, slots = batch
        errors = self.carried(self.model, x, slots).hidden - x.cumsum(1) / 5
        return loopfold.Loss(errors.square().sum(), errors.numel())

    def validate(self, micro_batch):
        return {"loss": 1.0}


def test_steps_go_on_where_the_last_ended():
    trunk, carried, x = looped(), CarriedState([3], noise=0), torch.randn(1, 5, WIDTH)
    for step, passes in enumerate([2, 4, 6, 2]):
        hidden = carried(trunk, x, carried.slots(step, range(1))).hidden
        assert_close(hidden, trunk(x, loops=passes).hidden)


def test_a_step_can_be_tried_again():
    trunk, carried, x = looped(), CarriedState([3]), torch.randn(1, 5, WIDTH)
    carried(trunk, x, carried.slots(0, range(1)))
    first, again = (carried(trunk, x, carried.slots(1, range(1))).hidden for _ in range(2))
    assert torch.equal(first, again) and not torch.allclose(first, trunk(x, loops=4).hidden)


def test_a_row_takes_each_lifetime_in_turn():
    carried = CarriedState([1, 2, 5])
    lives = Counter(carried.began(step, 0) for step in range(3 * 8))
    assert sorted(lives.values()) == [1, 1, 1, 2, 2, 2, 5, 5, 5]


def test_an_objective_of_ones_own_resumes_exactly(tmp_path, fail_at_step):
    options = {"steps": 8, "save_every": 2, "micro_batch": 2}
    loopfold.fit(whole := RunningMean(), out=tmp_path / "whole", **options)
    with fail_at_step(5):
        loopfold.fit(RunningMean(), out=tmp_path / "run", **options)
    loopfold.fit(resumed := RunningMean(), out=tmp_path / "run", **options)
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_a_loop_that_cannot_go_on_is_refused():
    trunk, carried = loopfold.Trunk(loopfold.ModelConfig(layout="2", width=WIDTH)), CarriedState()
    with pytest.raises(LoopfoldError, match="needs the injection add or linear"):
        carried(trunk, torch.randn(1, 5, WIDTH), carried.slots(0, range(1)))
    with pytest.raises(LoopfoldError, match="lifetimes must be whole numbers"):
        CarriedState([0])
