"""An objective with its command takes new files and one line of the command table."""

import ast
import json
from collections import Counter
from pathlib import Path

import torch

import loopfold
from loopfold import ModelConfig
from loopfold.cli.main import COMMANDS, Command, main
from loopfold.command import takes
from loopfold.config.kinds import KINDS
from loopfold.config.options import option
from loopfold.config.recipe import Recipe
from loopfold.training.fit import open_run, outcome
from loopfold.training.objective import Loss, Objective
from loopfold.training.options import RunOptions
from loopfold.training.setup import Setup, identity_of, recipe_for


class Copying(Objective):
    def batch(self, step, indices):
        return torch.tensor([[n % 7] * 4 for n in self.example_numbers(step, indices)])

    def forward(self, batch):
        logits = self.model(batch).logits.flatten(0, 1)
        total = torch.nn.functional.cross_entropy(logits, batch.flatten(), reduction="sum")
        return Loss(total, batch.numel(), torch.zeros(()))

    def validate(self, micro_batch):
        assert not self.model.training and not torch.is_grad_enabled()
        loss = self(self.batch(0, range(7)))
        return {"loss": float(loss.total / loss.count)}


class TrainCopy(RunOptions):
    """Learn to copy."""

    layout: str = option("", "1")
    flavour: str = option("", "plain")


@takes(TrainCopy)
def train_copy(options):
    config = ModelConfig(layout=options.layout, width=16, vocab_size=7, context=4)
    recipe = recipe_for(options, Recipe(learning_rate=0.05, warmup_steps=0))
    identity = {"flavour": options.flavour} | identity_of(options, config, recipe)
    setup = Setup(options, config, recipe, identity)
    with open_run(setup, options.budget()) as run:
        if run.result:
            return run.result
        objective = Copying(loopfold.LanguageModel(config), recipe.batch_size, options.seed)
        at = run.fit(objective, setup, options.budget(), setup.micro_batch(), "Copying")
        return run.finish(outcome(objective, at))


def test_a_new_objective_trains_resumes_and_reports(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(COMMANDS, "train copy", Command(TrainCopy, lambda: train_copy))

    def train(*flags):
        status = main(["train", "copy", "--out", str(tmp_path), "--json", *flags])
        out, err = capsys.readouterr()
        return json.loads(out or "{}") | {"status": status, "err": err}

    first, again, longer = train("--steps=4"), train("--steps=4"), train("--steps=20")
    assert "finished already" in again["err"] and "Resuming from step 4" in longer["err"]
    assert longer["loss"] < first["loss"] == again["loss"] and (tmp_path / "report.html").exists()
    assert "another model.layout" in train("--layout=2")["err"]
    assert "another flavour" in train("--flavour=other")["err"]


def test_every_kind_builds_a_model_of_that_kind():
    names = [name for name in KINDS if name != "trunk"]
    assert [KINDS[name].model_class().kind for name in names] == names


def test_no_two_classes_share_a_name():
    files = Path(loopfold.__file__).parent.rglob("*.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text("utf-8"))))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []
