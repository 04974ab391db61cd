"""Opens a model for the jobs that run it."""

from pathlib import Path

from loopfold.config.schedule import loop_counts
from loopfold.data.tokenizer import Tokenizer
from loopfold.errors import LoopfoldError, require
from loopfold.models.folder import TOKENIZER, Model, load
from loopfold.models.language import LanguageModel
from loopfold.models.learner import LoopsOrAuto
from loopfold.training.hardware import Hardware


def open_model(folder: Path, device: str, loops: LoopsOrAuto) -> Model:
    model = load(folder).to(Hardware.choose(device).device)
    require(
        loops is None or loop_counts(model.config, None if loops == "auto" else loops),
        f"--loops needs a stage with x, and the layout {model.config.layout!r} has none",
    )
    return model


def with_tokenizer(model: Model, folder: Path) -> tuple[LanguageModel, Tokenizer]:
    if not isinstance(model, LanguageModel):
        raise LoopfoldError(f"{folder} reads examples and not text; give a language model")
    if model.tokenizer_json is None:
        raise LoopfoldError(
            f"{folder} has no {TOKENIZER}, so it takes only ids; put its tokenizer there"
        )
    tokenizer = Tokenizer.from_json(model.tokenizer_json, folder / TOKENIZER)
    require_fit(tokenizer, model, folder / TOKENIZER)
    return model, tokenizer


def require_fit(tokenizer: Tokenizer, model: LanguageModel, source: object) -> None:
    require(
        tokenizer.size <= model.config.vocab_size,
        f"{source} has {tokenizer.size:,} tokens with its end token, and the model only "
        f"{model.config.vocab_size:,}; use the tokenizer that it was trained with",
    )
