"""`loopfold train lm`"""

from dataclasses import fields, replace
from pathlib import Path

from loopfold.config import overrides
from loopfold.config.model import ModelConfig
from loopfold.config.options import ModelOptions, Result, TextRunOptions, TrainLM, takes
from loopfold.config.recipe import Recipe
from loopfold.errors import flag, require, require_range
from loopfold.interop.loading import load
from loopfold.interop.opening import with_tokenizer
from loopfold.models.folder import digest, with_weights
from loopfold.models.language import LanguageModel
from loopfold.training.corpus import Corpus
from loopfold.training.text_job import TextRun

# Of the model's flags, those that suit weights which exist already.
_FREE = ("context", "dropout", "expert_dropout", "window", "min_loops")
_FIXED = ("layout", "preset", "tokenizer", "vocab_size")
RATE_TIMES_WIDTH = 0.1


@takes(TrainLM)
def train_lm(options: TrainLM) -> Result:
    """Trains a language model in the folder `out`, or resumes the run that is there."""
    return (TextRun(options) if options.init is None else _FromModel(options, options.init)).train()


class _FromModel(TextRun):
    """The shape, the tokenizer and the first weights are another model's."""

    default_recipe = Recipe(optimizer="adamw", weight_decay=0.01)

    def __init__(self, options: TrainLM, init: Path) -> None:
        for name in (*_FIXED, *(field.name for field in fields(ModelOptions))):
            require(
                name in _FREE or getattr(options, name) is None,
                f"--init brings its own model and tokenizer; leave out {flag(name)}",
            )
        self.first, self.tokenizer = with_tokenizer(load(init), init)
        config = self.first.config
        if config.learned_positions:
            require_range(f"for {init}, context", options.context, 1, config.context)
        super().__init__(options)
        self.length = options.context
        if self.length is None:
            self.length = self.stored.get("context") or min(config.context, self.default_context())
        require_range("context", self.length, 1)
        self.settings |= {"init": digest(self.first), "context": self.length}
        self.init = init

    def spelt_out(self, width: int) -> TextRunOptions:
        return replace(self.options, context=self.length)

    def default_rate(self, config: ModelConfig) -> float:
        """A new model's rate would undo what this one knows."""
        return RATE_TIMES_WIDTH / config.width

    def corpus(self) -> Corpus:
        return Corpus(self.options, tokenizer=self.tokenizer)

    def row_length(self, config: ModelConfig) -> int:
        assert self.length
        return self.length

    def config(self, width: int, vocab_size: int, end_token: int | None = None) -> ModelConfig:
        old = self.first.config
        changed = overrides.override_stages(old.layout, old.stages, self.options)
        stages = tuple(  # a draw of loops would otherwise bring an injection with it
            replace(new, loop=replace(new.loop, inject=stage.loop.inject))
            for new, stage in zip(changed, old.stages, strict=True)
        )
        known = old.end_token, *old.stop_tokens
        ends = [end for end in dict.fromkeys([*known, self.tokenizer.end]) if end is not None]
        return replace(
            old,
            stages=stages,
            context=max(old.context, self.row_length(old)),
            end_token=ends[0],
            stop_tokens=tuple(ends[1:]),  # it learns to end a text with the one that parts them
        )

    def new_model(self, config: ModelConfig) -> LanguageModel:
        model = with_weights(LanguageModel, config, self.first.state_dict(), self.init)
        self.first.to("meta")  # only its config is needed from here on
        return model
