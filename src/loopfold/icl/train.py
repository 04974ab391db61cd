"""`loopfold train icl`"""

import logging
from pathlib import Path

import torch

from loopfold.config.cost import cost
from loopfold.config.options import Result, takes
from loopfold.config.presets.looped import tuned_recipe, with_last_loop
from loopfold.config.records import to_plain
from loopfold.data.files.sources import fingerprint
from loopfold.errors import require, suggest
from loopfold.icl.configure import model_and_curriculum, task_and_prompt
from loopfold.icl.curriculum import Curriculum
from loopfold.icl.learner import Learner
from loopfold.icl.objective import InContext
from loopfold.icl.openml import Tables, find_tables, read_split, table_name
from loopfold.icl.options import TrainICL
from loopfold.training import fit
from loopfold.training.run_folder import RunFolder
from loopfold.training.update import Updater

log = logging.getLogger(__name__)


@takes(TrainICL)
def train_icl(options: TrainICL) -> Result:
    """Trains an in-context learner in the folder `out`, or resumes the run that is there."""
    task, prompt = task_and_prompt(options)
    config, curriculum = model_and_curriculum(options, prompt)
    recipe, budget = fit.recipe_and_budget(options, tuned_recipe(prompt, curriculum.symmetric))
    hardware = fit.hardware_of(options, exact=True)
    deepest = with_last_loop(config, *Curriculum(curriculum, prompt).deepest())
    rows = fit.micro_batch(deepest, deepest.context, options, hardware)
    files, held_out = _tables(options)
    settings = {
        "task": task.identity() if task else prompt.task,
        "data": fingerprint(files),
        "seed": options.seed,
        "model": to_plain(config),
        "recipe": to_plain(recipe),
        "syllabus": to_plain(curriculum),
    }
    if result := fit.earlier_result(RunFolder.open(options.out, settings), budget):
        return result
    splits = {path: read_split(path, prompt.dims, prompt.examples) for path in [*files, *held_out]}
    with RunFolder.claim(options.out, settings) as run:
        torch.manual_seed(options.seed)
        model = Learner(config)
        model.trunk.recompute = options.recompute
        source = task or Tables([splits[path] for path in files])
        objective = InContext(model, source, curriculum, recipe.batch_size, options.seed)
        log.info(
            "Training at width %d (%s parameters%s) on %s in %d dimensions: %s.",
            *(config.width, f"{cost(config).parameters:,}", ", symmetric" * curriculum.symmetric),
            *(task.name if task else f"{len(files)} tables", prompt.dims),
            fit.describe(hardware),
        )
        run.update(settings=settings, held_out=[str(path.resolve()) for path in held_out])
        updater = Updater(objective, recipe, hardware, rows, budget)
        at = fit.train(updater, run, budget, options)
        if short := objective.curriculum.shortfall():
            log.warning(
                "The budget ended the curriculum at %s. Train for longer, or with another "
                "--curriculum or fewer --curriculum-steps.",
                ", ".join(short),
            )
        return fit.record_result(run, model.config, at, "error")


def plan(options: TrainICL) -> fit.Planned:
    """What `train_icl` would build."""
    _, prompt = task_and_prompt(options)
    config, curriculum = model_and_curriculum(options, prompt)
    recipe, _ = fit.recipe_and_budget(options, tuned_recipe(prompt, curriculum.symmetric))
    others = {"symmetric": curriculum.symmetric, "curriculum": curriculum.curriculum}
    return fit.Planned(config, recipe, others)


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
