"""Reads a reasoner's problems, and derives a run's setup and its objective from them."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch

from loopfold.config.attention import Grid
from loopfold.config.model import ModelConfig
from loopfold.data.sources import find_files, fingerprint
from loopfold.errors import LoopfoldError, require
from loopfold.reasoning.augment import Augmentation
from loopfold.reasoning.carried import Carried
from loopfold.reasoning.curriculum import LengthCurriculum
from loopfold.reasoning.defaults import default_recipe, model_for, needs_blanks, with_flags
from loopfold.reasoning.files import Written, read_written
from loopfold.reasoning.model import Reasoner
from loopfold.reasoning.notation import Notation, infer_notation, parse_grid
from loopfold.reasoning.objective import ReasoningObjective
from loopfold.reasoning.options import TrainReasoning
from loopfold.reasoning.sources import FileSource, Source, TaskGenerator, TaskSource
from loopfold.reasoning.tasks import traits_of
from loopfold.training.setup import Setup, Stored, identity_of, recipe_for


class Material:
    """Holds a run's problems as they are written: its files' rows, or a sample of its task."""

    def __init__(self, options: TrainReasoning) -> None:
        self.task = None if options.task is None else TaskGenerator(options.task)
        self.traits = self.task.traits if self.task else traits_of(None)
        self.max_length = options.max_length or self.traits.max_length
        self.valid = read_written(options.valid, options.reading)
        self.written: list[Written] = (
            self.task.sample(self.max_length)
            if self.task
            else read_written(options.data, options.reading)
        )
        self._notations: dict[tuple[Any, ...], Notation] = {}
        self._sources: dict[Notation, Source] = {}

    def notation(self, options: TrainReasoning, stored: ModelConfig | None = None) -> Notation:
        """Returns how to read the problems. A run that resumes reads them as it did."""
        grid, aligned = parse_grid(options.grid), options.aligned
        if stored and stored.problems:
            kept = Notation.of(stored.problems)
            flags = (options.symbols, kept.unit), (aligned, kept.aligned), (grid or None, kept.grid)
            if all(given in (None, own) for given, own in flags):
                return kept
        if needs_blanks(options, with_flags(self.traits, options)):
            require(
                not (aligned or grid),
                "aligned answers take no gate, no --nested, no --digit-positions and no loss on "
                "each pass, and only the injection add or linear",
            )
            aligned = False
        if (key := (options.symbols, grid, aligned)) not in self._notations:
            self._notations[key] = infer_notation(self.written, *key)
        return self._notations[key]

    def source(self, notation: Notation) -> Source:
        if notation not in self._sources:
            self._sources[notation] = (
                TaskSource(self.task, self.max_length, self.written, notation)
                if self.task
                else FileSource(self.written, self.valid, notation)
            )
        return self._sources[notation]


class ReasonerSetup(NamedTuple):
    """This is a reasoner's setup, with where its problems come from."""

    setup: Setup
    source: Source
    augmentation: Augmentation | None

    @classmethod
    def of(cls, options: TrainReasoning, material: Material, stored: Stored) -> Self:
        """A run that resumes keeps its stored width and recipe, unless a flag overrides them."""
        source = material.source(material.notation(options, stored.config))
        width = options.width or (stored.config.width if stored.config else None)
        sized = replace(options, width=width)
        config = model_for(sized, source, with_flags(material.traits, options))
        recipe = recipe_for(options, stored.recipe or default_recipe(source))
        augmentation = None
        if options.augment:
            boxes = "box" in lines_of(config)
            augmentation = Augmentation(options.augment, source.notation, source.sample, boxes)
        identity = {
            "task": source.identity,
            "data": fingerprint(find_files(options.data)),
            "valid": fingerprint(find_files(options.valid)),
            **options.reading._asdict(),
            "augment": augmentation and augmentation.names,
            **identity_of(options, config, recipe),
        }
        return cls(Setup(options, config, recipe, identity), source, augmentation)

    def micro_batch(self) -> int:
        """Returns the problems of one forward pass, and names one that is too large for memory."""
        try:
            return self.setup.micro_batch()
        except LoopfoldError as error:
            needs, largest = str(error).partition(";")[0], self.source.largest
            raise LoopfoldError(
                f"{largest.place}: with this problem of {self.setup.config.context:,} symbols, "
                f"{needs}; leave it out, or use a smaller layout or --width, or --recompute"
            ) from None

    def objective(self) -> ReasoningObjective:
        """Returns a new model's objective, and refuses held-out problems that it cannot read."""
        setup, source, augmentation = self
        torch.manual_seed(setup.options.seed)
        model, kind = (
            Reasoner(setup.config),
            Carried if source.notation.aligned else LengthCurriculum,
        )
        objective = kind(model, source, setup.recipe.batch_size, setup.options.seed, augmentation)
        require(objective.held_out, "the task has too few problems to test on; raise --max-length")
        for group in objective.held_out.values():
            for problem in group:
                model.tokenizer.prompt(problem)
                model.tokenizer.answer(problem, 0)
        return objective


def lines_of(config: ModelConfig) -> set[str]:
    """Returns the lines of a grid that any of a model's heads read."""
    parts = (stage.attention for stage in config.stages)
    return {line for part in parts if isinstance(part, Grid) for line in part.lines}
