"""`loopfold eval`, for a language model."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from loopfold.data.sources import find_files
from loopfold.data.store import Split, is_store, open_store, whole_split, write_tokens
from loopfold.data.tokenizer import Tokenizer
from loopfold.data.windows import Windows
from loopfold.errors import LoopfoldError, require
from loopfold.files import writing
from loopfold.inference.scoring import score, text_metrics
from loopfold.jobs.opening import with_tokenizer
from loopfold.jobs.options import Evaluate, Result
from loopfold.models.folder import Model
from loopfold.models.language import LanguageModel
from loopfold.progress import Report, progress
from loopfold.training.run_folder import RunFolder

TOKENS_AT_ONCE = 4096


def evaluate_on_text(opened: Model, options: Evaluate) -> Result:
    """Bits per byte and perplexity over every token, in windows of the model's context."""
    options.refuse("a language model", "task", "prompts", "baselines", "shifts", "max_loops", "out")
    model, tokenizer = with_tokenizer(opened, options.model)
    if not options.data or any(map(is_store, options.data)):
        return _score(model, _held_out(options, tokenizer), options)
    files = find_files(options.data)
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
        with progress("tokenising", options.quiet) as report:
            written = write_tokens(file, tokenizer, files, options.field, report)
        return _score(model, whole_split(file, tokenizer, *written), options)


def _held_out(options: Evaluate, tokenizer: Tokenizer) -> Split:
    require(len(options.data) <= 1, "a prepared folder must be the only --data")
    run = {} if options.data else RunFolder(options.model).record
    folder = options.data[0] if options.data else options.model / run.get("store", "")
    require(is_store(folder), f"{options.model} has no held-out text; name some in --data")
    store = open_store(folder)
    require(
        not run or store.source.items() <= run["settings"].items(),
        f"{folder} no longer holds the text of this run; name some in --data",
    )
    require(
        store.tokenizer.to_json() == tokenizer.to_json(),
        f"{folder} was prepared with another tokenizer than the model's; give the text itself",
    )
    return store.valid


def _score(model: LanguageModel, split: Split, options: Evaluate) -> Result:
    if options.loops == "auto":
        raise LoopfoldError("--loops auto is for in-context learners; give a count")
    windows = Windows(split, model.config.context)
    rows = max(1, TOKENS_AT_ONCE // windows.context)

    def batches(report: Report) -> Iterator[Tensor]:
        for number, batch in enumerate(windows.in_order(rows)):
            report(number * rows / len(windows), "")
            yield batch

    with progress("scoring", options.quiet) as report:
        nats, tokens = score(model, batches(report), split.end, options.loops)
    require(math.isfinite(nats), f"the loss of {options.model} is not finite; its weights diverged")
    text_bytes = round(tokens * split.bytes_per_token)
    return {**text_metrics(nats, tokens, text_bytes), "tokens": tokens, "bytes": text_bytes}
