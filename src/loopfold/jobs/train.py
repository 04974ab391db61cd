"""`loopfold train lm`"""

import logging
from dataclasses import replace

import torch

from loopfold.config.cost import cost
from loopfold.config.model import ModelConfig
from loopfold.config.presets import preset
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.records import to_plain
from loopfold.config.sizing import WIDTHS, derive_width
from loopfold.data.store import Store
from loopfold.jobs import configure
from loopfold.jobs.options import Result, TrainLM, takes
from loopfold.jobs.prepare import Corpus
from loopfold.jobs.running import (
    describe,
    earlier_result,
    micro_batch,
    recipe_and_budget,
    record_result,
    train,
)
from loopfold.models.folder import TOKENIZER, read_config
from loopfold.models.language import LanguageModel
from loopfold.training.hardware import Hardware
from loopfold.training.next_token import NextToken
from loopfold.training.run_folder import RECORD, RunFolder, locked
from loopfold.training.update import Updater

log = logging.getLogger(__name__)


@takes(TrainLM)
def train_lm(options: TrainLM) -> Result:
    """Trains a language model in the folder `out`, or resumes the run that is there."""
    recipe, budget = recipe_and_budget(options, Recipe())
    hardware = Hardware.choose(options.device, options.precision)
    # What can be refused is refused now, before the text is tokenised or anything is written.
    smallest = _config(options, WIDTHS[0], vocab_size=1)
    smallest.require_full_length_output()
    micro_batch(smallest, options, hardware)
    vocabulary = preset(options.preset).vocab_size if options.preset else None
    corpus = Corpus(options, vocabulary or configure.DEFAULT_VOCABULARY)
    settings = {**corpus.source, "seed": options.seed, "recipe": to_plain(recipe)}
    if result := earlier_result(_open_run(options, settings), budget, TOKENIZER):
        return result

    with locked(options.out):
        run = _open_run(options, settings)  # again, now that no one else can change it
        store = corpus.store(run.tokens)
        stored = run.record.get("settings", {}).get("model", {})
        width = stored.get("width") or _derive_width(options, store, recipe, budget, hardware)
        config = _config(options, width, store.tokenizer.size, store.tokenizer.end)
        updater = _updater(config, store, recipe, options, hardware)
        run.update(
            settings={**settings, "model": to_plain(config)},
            store=str(corpus.ready.resolve()) if corpus.ready else run.tokens.name,
        )
        at = train(updater, run, budget, options)
        result = record_result(run, config, at, "bits_per_byte", "perplexity")
    if at.best["bits_per_byte"] < 0.98 * at.valid["bits_per_byte"]:
        log.warning(
            "The held-out score was better at step %d, and that model is in %s. The run read its "
            "text %.0f times; more text or a shorter budget would help.",
            *(at.best["step"], run.best, at.tokens / len(store.train)),
        )
    return result


def _config(
    options: TrainLM, width: int, vocab_size: int, end_token: int | None = None
) -> ModelConfig:
    """`width` stands in for one that the options leave open."""
    if options.preset is not None:
        config = configure.from_preset(options.preset, options, vocab_size)
    else:
        layout = configure.DEFAULT_LAYOUT if options.layout is None else options.layout
        width = width if options.width is None else options.width
        config = configure.from_layout(layout, options, width, vocab_size)
    return replace(config, end_token=end_token)


def _open_run(options: TrainLM, settings: Result) -> RunFolder:
    run = RunFolder(options.out)
    if stored := run.record.get("settings", {}).get("model"):
        old = read_config(stored, run.path / RECORD)
        config = _config(options, old.width, old.vocab_size, old.end_token)
        settings = {**settings, "model": to_plain(config)}
    run.require_same(settings)
    return run


def _derive_width(
    options: TrainLM, store: Store, recipe: Recipe, budget: Budget, hardware: Hardware
) -> int:
    return derive_width(
        lambda width: _config(options, width, store.tokenizer.size),
        budget,
        recipe.batch_size,
        len(store.train),
        torch.get_num_threads() if hardware.device.type == "cpu" else None,
    )


def _updater(
    config: ModelConfig, store: Store, recipe: Recipe, options: TrainLM, hardware: Hardware
) -> Updater:
    rows = micro_batch(config, options, hardware)
    torch.manual_seed(options.seed)
    model = LanguageModel(config).to(hardware.device)
    model.tokenizer_json = store.tokenizer.to_json()
    model.trunk.recompute = options.recompute
    log.info(
        "Training %s at width %d (%s parameters) on %s tokens: %s.",
        *(config.layout, config.width, f"{cost(config).parameters:,}", f"{len(store.train):,}"),
        describe(hardware),
    )
    objective = NextToken(model, store, recipe.batch_size, options.seed)
    return Updater(objective, recipe, hardware, rows)
