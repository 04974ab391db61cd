"""`loopfold train table`"""

from loopfold.config.model import ModelConfig
from loopfold.config.options import Result, takes
from loopfold.config.overrides import set_in_model
from loopfold.tabular.config import RECIPE, table_config
from loopfold.tabular.learner import TableLearner
from loopfold.tabular.objective import TablePrior
from loopfold.tabular.options import TrainTable
from loopfold.training.fit import fit_job
from loopfold.training.job import Job


@takes(TrainTable)
def train_table(options: TrainTable) -> Result:
    """Pretrains a table learner in the folder `out`, or resumes the run that is there."""
    return fit_job(TableJob(options))


class TableJob(Job):
    prefers_float32 = True

    def __init__(self, options: TrainTable) -> None:
        super().__init__(options)
        config = table_config(options.layout, options.width, options.examples)
        self.config = set_in_model(config, options.settings)
        self.recipe = self.with_flags(RECIPE)

    def largest(self) -> tuple[ModelConfig, int]:
        return self.config, 2 * self.config.context  # the examples, and the rows to predict

    def objective(self) -> TablePrior:
        return TablePrior(TableLearner(self.config), self.recipe.batch_size, self.options.seed)

    def describe(self) -> str:
        return f"Training {self.model_name} on synthetic tables"
