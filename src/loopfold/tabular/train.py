"""`loopfold train table` pretrains a table learner on synthetic tables."""

import torch

from loopfold.command import takes
from loopfold.config.overrides import override_model
from loopfold.report.result import RunResult
from loopfold.tabular.config import RECIPE, table_config
from loopfold.tabular.learner import TableLearner
from loopfold.tabular.objective import TablePrior
from loopfold.tabular.options import TrainTable
from loopfold.training.fit import open_run, outcome
from loopfold.training.setup import Setup, identity_of, recipe_for, reject_pass_loss


@takes(TrainTable)
def train_table(options: TrainTable) -> RunResult:
    """Pretrains a table learner in the folder `out`, or resumes the run that is there.

    The result has the run's sizes, and the best model's `loss` on held-out synthetic tables.
    """
    setup = table_setup(options)
    with open_run(setup, options.budget()) as run:
        if run.result:
            return run.result
        micro_batch = setup.micro_batch()
        torch.manual_seed(options.seed)
        objective = TablePrior(TableLearner(setup.config), setup.recipe.batch_size, options.seed)
        title = f"Training {setup.model_name} on synthetic tables"
        at = run.fit(objective, setup, options.budget(), micro_batch, title)
        return run.finish(outcome(objective, at, ["loss"]))


def table_setup(options: TrainTable) -> Setup:
    """Returns the model and the recipe of a run."""
    config = table_config(options.layout, options.width, options.examples)
    config, recipe = override_model(config, options.overrides), recipe_for(options, RECIPE)
    reject_pass_loss(config)
    length = 2 * config.context  # the examples, and the rows to predict
    return Setup(options, config, recipe, identity_of(options, config, recipe), length=length)
