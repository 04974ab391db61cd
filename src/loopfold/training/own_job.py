"""The job of an objective that a user has built."""

from loopfold.config.options import Result, argument, keyword
from loopfold.config.recipe import Recipe
from loopfold.config.records import Seed, override
from loopfold.errors import require
from loopfold.models.folder import read_safetensors
from loopfold.models.int8 import require_floats
from loopfold.models.stored import WEIGHTS
from loopfold.training.best import BestModel
from loopfold.training.job import Job
from loopfold.training.loop import Position
from loopfold.training.objective import Objective
from loopfold.training.options import RunOptions
from loopfold.training.run_folder import RunFolder


class Fit(RunOptions):
    objective: Objective = argument("What to train.", kw_only=False)
    recipe: Recipe | None = keyword("Keywords such as learning_rate override it.")
    seed: Seed | None = keyword("Of all that is drawn in training.")  # type: ignore[assignment]


class OwnJob(Job):
    scores_passes = True  # that is for the objective to say

    def __init__(self, options: Fit) -> None:
        own = self.own = options.objective
        require_floats(own.model, "train")
        super().__init__(override(options, seed=own.seed if options.seed is None else None))
        self.config, self.metrics = own.trunk.config, (own.metric,)
        self.recipe = self.with_flags(options.recipe or Recipe(batch_size=own.batch_size))
        self.choices = {"objective": type(own).__qualname__}
        self.has_trained = False

    def objective(self) -> Objective:
        self.own.batch_size, self.own.seed = self.recipe.batch_size, self.options.seed
        self.has_trained = True
        return self.own

    def describe(self) -> str:
        config = self.config
        size = f"{config.layout} at width {config.width} ({self._parameters():,} parameters)"
        return f"Training {size} on {type(self.own).__name__}"

    def micro_batch(self) -> int:
        """Its sequences' length is unknown, and its loss may compare the examples of a batch."""
        return self.options.micro_batch or self.recipe.batch_size

    def command(self) -> str:
        return ""

    def result(self, run: RunFolder, objective: Objective, at: Position) -> Result:
        scores = {name: value for name, value in at.valid.items() if name != "step"}
        return super().result(run, objective, at) | {"parameters": self._parameters(), **scores}

    def restore(self) -> None:
        """Leaves the objective trained and in eval mode, also if the run had finished before."""
        if not self.has_trained:
            run = RunFolder(self.options.out)
            weights = read_safetensors(run.path / WEIGHTS)
            require(
                _shapes(weights) == _shapes(self.own.model.state_dict()),
                f"{run.path} holds the weights of another module; use another out",
            )
            self.own.to(self.hardware.device)
            if state := run.checkpoints.load(lambda tensor: tensor):
                require(
                    _shapes(state["objective"]) == _shapes(self.own.state_dict()),
                    f"{run.path} holds the weights of another module; use another out",
                )
                self.own.load_state_dict(state["objective"])
            BestModel(run, self.own).restore()
        self.own.eval()

    def _parameters(self) -> int:
        return sum(weight.numel() for weight in self.own.model.parameters())


def _shapes(weights: Result) -> Result:
    return {name: getattr(value, "shape", None) for name, value in weights.items()}
