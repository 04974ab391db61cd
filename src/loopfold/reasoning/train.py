"""`loopfold train reasoning` trains a reasoner on a task or on files of problems."""

from dataclasses import replace

from loopfold.command import takes
from loopfold.reasoning.options import TrainReasoning
from loopfold.reasoning.race import choose
from loopfold.reasoning.setup import Material, ReasonerSetup, lines_of
from loopfold.reasoning.sources import FileSource, write_split
from loopfold.reasoning.tokenizer import listed
from loopfold.report.result import RunResult
from loopfold.training.distributed.group import world
from loopfold.training.fit import open_run, outcome
from loopfold.training.run_folder import RunFolder, require_no_model
from loopfold.training.setup import Stored

SCORES = "error", "accuracy", "longer_accuracy", "symbol_accuracy", "loss"


@takes(TrainReasoning)
def train_reasoning(options: TrainReasoning) -> RunResult:
    """Trains a reasoner in the folder `out`, or resumes the run that is there.

    The result has the run's sizes, and the best model's held-out `accuracy` and `error` by exact
    match, its `symbol_accuracy` and its `loss`.
    """
    stored, budget = Stored.of(RunFolder(options.out).identity, options.out), options.budget()
    if not stored.config:
        require_no_model(options.out)  # before any race
    material = Material(options)
    choice = choose(options, material, stored.config, budget)
    chosen = ReasonerSetup.of(replace(options, **choice.flags), material, stored)
    setup, source = chosen.setup, chosen.source
    with open_run(setup, budget) as run:
        if run.result:
            return run.result
        micro_batch, objective = chosen.micro_batch(), chosen.objective()
        if isinstance(source, FileSource):
            world().on_rank_zero(lambda: write_split(run.path, source.sample, source.valid))
        at = run.fit(objective, setup, budget, micro_batch, _title(chosen), spent=choice.seconds)
        return run.finish(outcome(objective, at, SCORES))


def _title(chosen: ReasonerSetup) -> str:
    """Says what is trained, and how the problems are read."""
    (setup, source, _), problems = chosen, chosen.source.format
    data = problems.task or f"{len(source.sample):,} problems"
    size = f"up to length {problems.max_length}"
    if problems.is_grid:
        size = "in grids of up to {}x{}".format(*source.notation.shape(source.largest.prompt))
    answers = "one answer on each symbol" if problems.aligned else "the answer after the prompt"
    sides = "two sides" if setup.config.encoder else "one side"
    view = "heads for lines" if lines_of(setup.config) else sides
    return (
        f"Training {setup.model_name} on {data} {size}, with {answers} and {view}. The symbols "
        f"are the {problems.unit} {listed(problems.symbols)}"
    )
