"""Opens a model for the jobs that give it text."""

from pathlib import Path

from loopfold.config.schedule import Loops, loop_counts
from loopfold.data.tokenizer import Tokenizer
from loopfold.errors import LoopfoldError, require
from loopfold.models.folder import TOKENIZER, load
from loopfold.models.language import LanguageModel
from loopfold.training.hardware import Hardware


def open_text_model(folder: Path, device: str, loops: Loops) -> tuple[LanguageModel, Tokenizer]:
    model = load(folder).to(Hardware.choose(device).device)
    if model.tokenizer_json is None:
        raise LoopfoldError(
            f"{folder} has no {TOKENIZER}, so it takes only ids; put its tokenizer there"
        )
    tokenizer = Tokenizer.from_json(model.tokenizer_json, folder / TOKENIZER)
    require_fit(tokenizer, model, folder / TOKENIZER)
    require(
        loops is None or loop_counts(model.config, loops),
        f"--loops needs a stage with x, and the layout {model.config.layout!r} has none",
    )
    return model, tokenizer


def require_fit(tokenizer: Tokenizer, model: LanguageModel, source: object) -> None:
    require(
        tokenizer.size <= model.config.vocab_size,
        f"{source} has {tokenizer.size:,} tokens with its end token, and the model only "
        f"{model.config.vocab_size:,}; use the tokenizer that it was trained with",
    )
