"""`loopfold eval` scores a language model here, on text or on zero-shot tasks."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

from torch import Tensor

from loopfold.config.options import Result
from loopfold.config.schedule import Auto, Depth, depth_of
from loopfold.data.sources import find_files
from loopfold.data.text.store import (
    Mixture,
    Split,
    by_source,
    is_store,
    kept_apart,
    open_store,
    temporary_split,
)
from loopfold.data.text.tokenizer import Tokenizer
from loopfold.data.text.windows import TextWindows, inputs_of, windows_to_learn
from loopfold.errors import LoopfoldError, require, require_extra
from loopfold.hardware import Hardware
from loopfold.language.options import LanguageScoring
from loopfold.language.scoring import mean_passes, report_left_out, score, text_metrics
from loopfold.models.language import LanguageModel
from loopfold.progress import ReportProgress, progress
from loopfold.training.corpus import require_tokenizer
from loopfold.training.run_folder import record_of

TOKENS_AT_ONCE = 4096
_COUNTS = "tokens", "bytes", "conversations_left_out"


def evaluate_language_model(model: LanguageModel, options: LanguageScoring) -> Result:
    """Scores bits per byte and perplexity over every token, in windows of the model's context."""
    require(
        options.sweep or not (options.max_loops or options.out),
        "for a language model, --max-loops and --out are for --sweep; give that too",
    )
    config = model.config
    model.config = replace(config, context=options.context) if options.context else config
    try:
        with Hardware.choose(str(model.device), options.precision).autocast():
            return _evaluate(model, options)
    finally:
        model.config = config


def _evaluate(model: LanguageModel, options: LanguageScoring) -> Result:
    tokenizer = model.corpus_tokenizer()
    depth = depth_of(model.config, options.loops, options.threshold)
    if options.tasks:
        require_extra("lm-eval", "--tasks", "lm_eval")
        from loopfold.language.zero_shot.tasks import evaluate_on_tasks

        return evaluate_on_tasks(model, options)
    if not options.data and "stores" in (run := record_of(options.model)):
        return _on_mixture(model, options, depth, run)
    with _text(options, tokenizer) as split:
        windows = _windows(split, model)
        if not options.sweep:
            return _score(model, windows, options, depth)
        from loopfold.language.sweep import sweep  # matplotlib is slow to import

        return sweep(model, windows, options, partial(_score, model, windows, options))


def _on_mixture(
    model: LanguageModel, options: LanguageScoring, depth: Depth, run: Result
) -> Result:
    """Scores the held-out text of each of a run's sources, and weighs them as training did."""
    options.refuse("scored on its sources unless --data is given", "sweep", "encoding")
    assert options.model.path
    folders, identity = [options.model.path / name for name in run["stores"]], run["settings"]
    stores = [open_store(folder) for folder in folders if is_store(folder)]
    require(
        [store.source for store in stores] == identity["source"],
        f"{options.model} no longer has the text of all its sources; name some in --data",
    )

    def of_split(split: Split) -> dict[str, float]:
        found = _score(model, _windows(split, model), options, depth)
        return {name: value for name, value in found.items() if name not in _COUNTS}

    mixture = Mixture(kept_apart(stores, run["sources"]), run["sources"], identity["weights"])
    scores = mixture.held_out_scores(of_split, "bits_per_byte")
    return {n: v for n, v in scores.items() if "/" not in n} | by_source(scores, "bits_per_byte")


def _text(options: LanguageScoring, tokenizer: Tokenizer) -> AbstractContextManager[Split]:
    if not options.data or any(map(is_store, options.data)):
        return nullcontext(_held_out(options, tokenizer))
    files = find_files(options.data)
    return temporary_split(tokenizer, files, options.field, options.encoding, options.quiet)


def _held_out(options: LanguageScoring, tokenizer: Tokenizer) -> Split:
    """Returns the held-out text of the token store in --data, or else of the run's own."""
    require(len(options.data) <= 1, "a prepared folder must be the only --data")
    options.refuse("scored on text that is tokenised already", "encoding")
    run = {} if options.data else record_of(options.model)
    home = options.model.path
    folder = options.data[0] if options.data else home and home / run.get("store", "")
    if not (folder and is_store(folder)):
        raise LoopfoldError(f"{options.model} has no held-out text; name some in --data")
    store = open_store(folder)
    require(
        not run or store.source.items() <= run["settings"].items(),
        f"{folder} no longer holds the text of this run; name some in --data",
    )
    require_tokenizer(store, tokenizer, folder)
    return store.valid


def _windows(split: Split, model: LanguageModel) -> TextWindows:
    windows = windows_to_learn(split, model.config.context, model.config)
    report_left_out([windows], model.config.context)
    return windows


def _score(
    model: LanguageModel, windows: TextWindows, options: LanguageScoring, depth: Depth
) -> Result:
    split = windows.split
    rows = max(1, TOKENS_AT_ONCE // windows.context)

    def batches(report: ReportProgress) -> Iterator[Tensor]:
        for number, batch in enumerate(windows.in_order(rows)):
            report(number * rows / len(windows), "")
            yield batch

    with progress("scoring", options.quiet) as report:
        nats, tokens = score(model, batches(report), split.end, depth)
    require(math.isfinite(nats), f"the loss of {options.model} is not finite; its weights diverged")
    text_bytes = round(tokens * split.bytes_per_token)
    result = {**text_metrics(nats, tokens, text_bytes), "tokens": tokens, "bytes": text_bytes}
    if windows.left_out:
        result["conversations_left_out"] = windows.left_out
    if isinstance(depth, Auto):
        sample = inputs_of(next(windows.in_order(rows, most=rows)), model.config.start_token)
        result["mean_passes"] = mean_passes(model, sample, depth)
    return result
