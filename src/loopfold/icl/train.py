"""`loopfold train icl`"""

import logging
from functools import cached_property
from pathlib import Path

from loopfold.config.cost import cost
from loopfold.config.model import ModelConfig
from loopfold.config.options import Result, takes
from loopfold.config.presets import preset_training
from loopfold.config.presets.looped import with_last_loop
from loopfold.config.records import to_plain
from loopfold.data.files.sources import fingerprint
from loopfold.errors import require, suggest
from loopfold.icl.config import tuned_recipe
from loopfold.icl.configure import model_and_curriculum, task_and_prompt
from loopfold.icl.curriculum import Curriculum
from loopfold.icl.learner import Learner
from loopfold.icl.objective import InContext
from loopfold.icl.openml import Tables, find_tables, read_split, table_name
from loopfold.icl.options import TrainICL
from loopfold.training.fit import fit_job
from loopfold.training.job import Job
from loopfold.training.loop import Position
from loopfold.training.run_folder import RunFolder

log = logging.getLogger(__name__)


@takes(TrainICL)
def train_icl(options: TrainICL) -> Result:
    """Trains an in-context learner in the folder `out`, or resumes the run that is there."""
    return fit_job(InContextJob(options))


class InContextJob(Job):
    options: TrainICL
    metrics = ("error",)
    prefers_float32 = True

    def __init__(self, options: TrainICL) -> None:
        super().__init__(options)
        self.task, self.prompt = task_and_prompt(options)
        self.config, self.curriculum = model_and_curriculum(options, self.prompt)
        symmetric, name = self.curriculum.symmetric, options.preset
        stored = RunFolder(options.out).record.get("settings", {}).get("recipe", {})
        default = preset_training(name)[0] if name else tuned_recipe(self.prompt, symmetric, stored)
        self.recipe = self.with_flags(default)
        self.choices = {"symmetric": symmetric, "curriculum": self.curriculum.curriculum}
        self.files, self.held_out = _tables(options)

    @cached_property
    def identity(self) -> str | None:
        return self.task.identity() if self.task else self.prompt.task

    def settings(self) -> Result:
        data = {
            "task": self.identity,
            "data": fingerprint(self.files),
            "encoding": self.options.encoding,
        }
        # The choices are stored as part of the syllabus.
        common = {name: one for name, one in super().settings().items() if name not in self.choices}
        return data | common | {"syllabus": to_plain(self.curriculum)}

    def largest(self) -> tuple[ModelConfig, int]:
        loops, window = Curriculum(self.curriculum, self.prompt).deepest()
        return with_last_loop(self.config, loops, window), self.config.context

    def check(self) -> None:
        dims, examples, encoding = self.prompt.dims, self.prompt.examples, self.options.encoding
        self.splits = [
            read_split(path, dims, examples, encoding) for path in self.files + self.held_out
        ]

    def prepare(self, run: RunFolder) -> Result:
        return {"held_out": [str(path.resolve()) for path in self.held_out]}

    def objective(self) -> InContext:
        model, source = Learner(self.config), self.task or Tables(self.splits[: len(self.files)])
        return InContext(model, source, self.curriculum, self.recipe.batch_size, self.options.seed)

    def describe(self) -> str:
        size = f"{cost(self.config).parameters:,} parameters"
        size += ", symmetric" if self.curriculum.symmetric else ""
        data = self.task.name if self.task else f"{len(self.files)} tables"
        width, dims = self.config.width, self.prompt.dims
        return f"Training at width {width} ({size}) on {data} in {dims} dimensions"

    def result(self, run: RunFolder, objective: InContext, at: Position) -> Result:
        if short := objective.curriculum.shortfall():
            log.warning(
                "The budget ended the curriculum at %s. Train for longer, or with another "
                "--curriculum or fewer --curriculum-steps.",
                ", ".join(short),
            )
        return super().result(run, objective, at)


def _tables(options: TrainICL) -> tuple[list[Path], list[Path]]:
    """Those to train on, and the one held out, if any."""
    files = find_tables(options.data)
    if options.hold_out is None:
        return files, []
    name = Path(options.hold_out).name
    held_out = [path for path in files if name in (path.name, table_name(path))]
    require(held_out, f"no table is named {name!r}; {suggest(name, map(table_name, files))}")
    require(len(held_out) < len(files), "no table is left to train on; give more in --data")
    return [path for path in files if path not in held_out], held_out
