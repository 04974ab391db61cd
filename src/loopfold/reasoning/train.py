"""`loopfold train reasoning`"""

import math
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

from loopfold.config.attention import StickBreaking
from loopfold.config.encoder import EncoderConfig
from loopfold.config.model import DigitPositions, ModelConfig
from loopfold.config.options import Result, takes
from loopfold.config.overrides import from_layout, set_in_model
from loopfold.config.records import override
from loopfold.config.stage import StageConfig
from loopfold.data.sources import find_files, fingerprint
from loopfold.errors import require
from loopfold.reasoning.config import HEADS, RECIPE, WIDTH
from loopfold.reasoning.model import Reasoner, split
from loopfold.reasoning.objective import Answering
from loopfold.reasoning.options import TrainReasoning
from loopfold.reasoning.sources import FileSource, Generated, TaskSource, read_problems, write_split
from loopfold.reasoning.tasks import TASKS, BuiltIn
from loopfold.training.distributed.group import world
from loopfold.training.fit import fit_job
from loopfold.training.job import Job
from loopfold.training.loop import Position
from loopfold.training.run_folder import RunFolder

PLACES_PER_DIGIT = 3  # of the longest number in training, so three times as long a one has places


@takes(TrainReasoning)
def train_reasoning(options: TrainReasoning) -> Result:
    """Trains a reasoner in the folder `out`, or resumes the run that is there."""
    return fit_job(ReasoningJob(options))


class ReasoningJob(Job):
    options: TrainReasoning
    metrics = ("error", "accuracy")
    scores_passes = True
    prefers_float32 = True

    def __init__(self, options: TrainReasoning) -> None:
        super().__init__(options)
        self.source: TaskSource | FileSource
        if options.task is None:
            rows, valid = (
                read_problems(p, options.encoding) for p in (options.data, options.valid)
            )
            self.source, self.traits = FileSource(rows, valid, options.symbols), TASKS["parity"]
        else:
            task = Generated(options.task)
            max_length, self.traits = options.max_length or task.traits.max_length, task.traits
            self.source = TaskSource(task, max_length, options.symbols)
        self.config, self.recipe = self._config(), self.with_flags(RECIPE)

    def _config(self) -> ModelConfig:
        problems, given = self.source.format, self.options
        traits = self.traits._replace(
            **{
                name: getattr(given, name)
                for name in ("two_sided", "digit_positions", "nested")
                if getattr(given, name) is not None
            }
        )
        layout = given.layout or f"1x{math.ceil(traits.passes_per_length * problems.max_length)}"
        gated = traits.nested if given.copy_gate is None else given.copy_gate
        injects = "x" in layout.lower() and not gated
        options = replace(
            given,
            copy_gate=gated,
            attention=given.attention or "stick-breaking",
            heads=given.heads or (None if given.attention == "convolution" else HEADS),
            inject=given.inject or ("add" if injects else None),
        )
        config = from_layout(layout, options, given.width or WIDTH, problems.vocab_size)
        stages = tuple(
            replace(stage, loop=replace(stage.loop, norm=shape.looped and not gated))
            for stage, shape in zip(config.stages, config.shapes, strict=True)
        )
        if traits.two_sided and traits.digit_positions:
            stages = tuple(map(_with_matching_heads, stages))
        prompt = max(len(split(one.prompt, problems.unit)) for one in self.source.sample)
        both_ways = EncoderConfig(separate_cls=False, query_only=False)
        config = override(
            config,
            problems=replace(problems, nested=traits.nested),
            tied_head=traits.nested,
            stages=stages,
            context=traits.two_sided + prompt + problems.room(prompt),
            encoder=both_ways if traits.two_sided else None,
            digit_positions=self._digit_positions(traits) if traits.digit_positions else None,
        )
        config = set_in_model(config, given.settings)
        require(
            not any(stage.loop.is_drawn or stage.loop.order != "abcabc" for stage in config.stages),
            "a reasoner's loops follow its problems, so they take no draw and no other order",
        )
        return config

    def _digit_positions(self, traits: BuiltIn) -> DigitPositions:
        """The blanks count as digits, so that an answer's places match its prompt's."""
        problems = self.source.format
        digits = [n for n, symbol in enumerate(problems.symbols) if symbol.isdecimal()]
        require(digits, "--digit-positions needs symbols that are digits, and there are none")
        prompts = (split(one.prompt, problems.unit) for one in self.source.sample)
        runs = (run for prompt in prompts for run in groupby(prompt, str.isdecimal))
        longest = max((len(list(run)) for is_number, run in runs if is_number), default=1)
        return DigitPositions(
            tokens=(*digits, problems.blank),
            places=PLACES_PER_DIGIT * longest,
            most_offset=0,
            shuffled=True,
            from_end=traits.two_sided,
        )

    def settings(self) -> Result:
        files = {
            name: fingerprint(find_files(getattr(self.options, name))) for name in ("data", "valid")
        }
        data = {"task": self.source.identity, **files, "encoding": self.options.encoding}
        return data | super().settings()

    def prepare(self, run: RunFolder) -> Result:
        if isinstance(source := self.source, FileSource):
            world().on_rank_zero(lambda: write_split(run.path, source.sample, source.valid))
        return {}

    def objective(self) -> Answering:
        model = Reasoner(self.config)
        objective = Answering(model, self.source, self.recipe.batch_size, self.options.seed)
        require(objective.held_out, "the task has too few problems to test on; raise --max-length")
        for problem in chain(*objective.held_out.values()):  # an unknown symbol is refused now
            model.encode(problem)
        return objective

    def result(self, run: RunFolder, objective: Any, at: Position) -> Result:
        longer = {name: value for name, value in at.valid.items() if name == "longer_accuracy"}
        return super().result(run, objective, at) | longer

    def describe(self) -> str:
        problems = self.source.format
        data = problems.task or f"{len(self.source.sample):,} problems"
        symbols = " ".join(symbol.replace(" ", "␣") for symbol in problems.symbols[:40])
        symbols += " …" if len(problems.symbols) > 40 else ""
        return (
            f"Training {self.model_name} on {data} up to length {problems.max_length}, whose "
            f"symbols are the {problems.unit} {symbols}"
        )


def _with_matching_heads(stage: StageConfig) -> StageConfig:
    """Half of the heads, so that the others start on the neighbours."""
    if not isinstance(part := stage.attention, StickBreaking):
        return stage
    return replace(stage, attention=replace(part, matching_heads=part.shape[0] // 2))
