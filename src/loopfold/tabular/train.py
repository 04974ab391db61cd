"""`loopfold train table`"""

import logging

import torch

from loopfold.config.cost import cost
from loopfold.config.options import Result, takes
from loopfold.config.recipe import Budget
from loopfold.config.records import to_plain
from loopfold.config.sizing import DEFAULT_MINUTES
from loopfold.tabular.config import RECIPE, table_config
from loopfold.tabular.learner import TableLearner
from loopfold.tabular.objective import TablePrior
from loopfold.tabular.options import TrainTable
from loopfold.training import fit
from loopfold.training.run_folder import RunFolder
from loopfold.training.update import Updater

log = logging.getLogger(__name__)


@takes(TrainTable)
def train_table(options: TrainTable) -> Result:
    """Pretrains a table learner in the folder `out`, or resumes the run that is there."""
    config, recipe, _ = plan(options)
    budget = fit.budget_of(options, Budget(minutes=DEFAULT_MINUTES))
    hardware = fit.hardware_of(options, exact=True)
    rows = fit.micro_batch(config, 2 * config.context, options, hardware)
    settings = {"seed": options.seed, "model": to_plain(config), "recipe": to_plain(recipe)}
    if result := fit.earlier_result(RunFolder.open(options.out, settings), budget):
        return result
    with RunFolder.claim(options.out, settings) as run:
        torch.manual_seed(options.seed)
        model = TableLearner(config)
        model.trunk.recompute = options.recompute
        objective = TablePrior(model, recipe.batch_size, options.seed)
        log.info(
            "Training %s (%s parameters) on synthetic tables: %s.",
            *(config.layout, f"{cost(config).parameters:,}", fit.describe(hardware)),
        )
        run.update(settings=settings)
        at = fit.train(Updater(objective, recipe, hardware, rows), run, budget, options)
        return fit.record_result(run, config, at, "loss")


def plan(options: TrainTable) -> fit.Planned:
    config = table_config(options.layout, options.width, options.examples)
    return fit.Planned(config, fit.with_flags(RECIPE, options), {})
