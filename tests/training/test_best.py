"""A run's folder holds its best model, and its result describes that one."""

import json
import random
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import loopfold
from loopfold.encoders.tasks.objective import FineTuning
from tests.support import TINY, logged


class Scripted(loopfold.Objective):
    """Its score after each step is given. It trains a weight beside its model."""

    def __init__(self, scores, levels=None):
        torch.manual_seed(0)
        config = loopfold.ModelConfig(layout="1", width=8, vocab_size=5)
        super().__init__(loopfold.LanguageModel(config), batch_size=1)
        self.scale = torch.nn.Parameter(torch.ones(1))
        self.scores, self.levels, self.step, self.states = scores, levels, 0, {}

    def prepare(self, step, progress):
        self.step = step

    def status(self):
        return {"level": self.levels[self.step]} if self.levels else {}

    def batch(self, step, indices):
        return torch.tensor([[1, 2, 3]])

    def forward(self, batch):
        return loopfold.Loss((self.model(batch).logits * self.scale).square().sum(), 3)

    def validate(self, micro_batch):
        self.states.setdefault(self.step + 1, {n: w.clone() for n, w in self.state_dict().items()})
        return {"loss": self.scores[self.step]}


def fit(objective, out, steps=None):
    steps = steps or len(objective.scores)
    return loopfold.fit(objective, out=out, steps=steps, save_every=1, device="cpu")


def assert_holds(out, state):
    own = {name.removeprefix("model."): w for name, w in state.items() if name != "scale"}
    torch.testing.assert_close(load_file(out / "model.safetensors"), own, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("scores", "levels", "step"),
    [([3, 1, 2, 4], None, 2), ([1, 1, 2], None, 2), ([0.1, 3, 2, 4], [1, 2, 2, 2], 3)],
    ids=["lowest", "later of equals", "last level"],
)
def test_the_folder_the_result_and_the_objective_hold_the_best(scores, levels, step, tmp_path):
    result = fit(first := Scripted(scores, levels), tmp_path)
    assert (result["best_step"], result["loss"]) == (step, scores[step - 1])
    assert result["steps"] == len(scores)
    assert_holds(tmp_path, first.states[step])
    again = Scripted(scores, levels)
    assert fit(again, tmp_path) == result
    for objective in first, again:
        torch.testing.assert_close(objective.state_dict(), first.states[step], rtol=0, atol=0)


@pytest.mark.parametrize("deleted", [None, "checkpoints/best"])
def test_a_longer_budget_replaces_it_only_by_a_better_one(deleted, tmp_path):
    scores = [3, 1, 2, 4, 0.5]
    fit(first := Scripted(scores), tmp_path, 3)
    if deleted:
        shutil.rmtree(tmp_path / deleted)
    assert fit(Scripted(scores), tmp_path, 4)["best_step"] == 2
    assert_holds(tmp_path, first.states[2])
    last = Scripted(scores)
    assert fit(last, tmp_path, 5)["best_step"] == 5
    assert_holds(tmp_path, last.states[5])


def test_a_kill_before_its_checkpoint_leaves_the_best_with_its_own_score(tmp_path):
    fit(Scripted([3, 2]), tmp_path)
    killed = mock.patch("loopfold.training.checkpoints.Checkpoints.save", side_effect=SystemExit)
    with killed, pytest.raises(SystemExit):
        fit(first := Scripted([3, 2, 1, 1]), tmp_path)
    result = fit(Scripted([3, 2, 1.5]), tmp_path)
    assert result["loss"] == 1
    assert_holds(tmp_path, first.states[3])


def test_a_classifier_is_ranked_by_its_answers_and_a_regression_by_its_loss():
    unsure, right = {"loss": 0.3, "accuracy": 0.8}, {"loss": 0.5, "accuracy": 0.9}
    assert FineTuning.ranking_score(None, right) < FineTuning.ranking_score(None, unsure)
    assert FineTuning.ranking_score(None, {"loss": 0.3, "pearson": 0.9}) == 0.3


def test_eval_and_the_report_agree_with_the_result_after_overfitting(tmp_path):
    for seed, name in enumerate(["train.txt", "valid.txt"]):
        (tmp_path / name).write_text("".join(random.Random(seed).choices("abcdefgh ", k=200)))
    out, files = tmp_path / "run", {"data": tmp_path / "train.txt", "valid": tmp_path / "valid.txt"}
    options = TINY | {"tokenizer": "bytes", "vocab_size": None, "learning_rate": 0.03}
    result = loopfold.train_lm(**options | files, out=out, steps=60)
    scores = logged(out, "valid_bits_per_byte")
    assert result["bits_per_byte"] == min(scores) < 0.95 * scores[-1]
    assert loopfold.evaluate(out)["bits_per_byte"] == pytest.approx(min(scores), rel=1e-3)
    by_loops = dict(json.loads((out / "probe.json").read_text())["by_loops"])
    assert by_loops[1] == pytest.approx(loopfold.evaluate(out, loops=1)["bits_per_byte"], rel=1e-3)
