"""`loopfold train lm` trains a new language model on text, or goes on from a trained one."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from loopfold.command import takes
from loopfold.config import sizing
from loopfold.config.feed_forward import SigmaMoE
from loopfold.config.kinds import KINDS
from loopfold.config.model import ModelConfig
from loopfold.config.overrides import override_model
from loopfold.config.parts import SOFTMAX
from loopfold.config.recipe import Recipe
from loopfold.config.records import override
from loopfold.data.text.store import Mixture, by_source
from loopfold.data.text.windows import has_window
from loopfold.errors import require
from loopfold.language.convert import Conversion, convert_only
from loopfold.language.objective import ADAPTERS_RATE, DistilledNextToken, NextToken
from loopfold.language.options import TrainLM
from loopfold.models.language import LanguageModel
from loopfold.report.result import RunResult
from loopfold.training.corpus import Sources
from loopfold.training.distributed.group import world
from loopfold.training.distributed.shards import building_own_shards
from loopfold.training.fit import open_run, outcome
from loopfold.training.run_folder import RunFolder
from loopfold.training.setup import Setup, Stored, hardware_for
from loopfold.training.text_setup import (
    config_of,
    text_setup,
    title_of,
    widest_setup,
    with_defaults,
)

LONG_RUN_TOKENS = 2_000_000
LONG_RUN_BIGRAMS, LONG_RUN_BATCH = 32_768, 16
CHAT_ROW_STEP, MAX_CHAT_ROW, LEAST_CHAT_BATCH = 64, 8192, 4
TUNING = Recipe(optimizer="adamw", weight_decay=0.01)
RATE_TIMES_WIDTH = 0.1  # in tuning, since a new model's rate would undo what this one knows


@takes(TrainLM)
def train_lm(options: TrainLM) -> RunResult:
    """Trains a language model in the folder `out`, or resumes the run that is there.

    The result has the run's sizes, and the best model's held-out `bits_per_byte` and `perplexity`.
    """
    if not options.data:
        return RunResult(convert_only(options))
    identity = RunFolder(options.out).identity
    require(
        not (options.init and identity) or "init" in identity,
        f"{options.out} holds a run that did not start from --init; leave that out to continue "
        "the run, or use another --out",
    )
    conversion = None if options.init is None else Conversion(options, identity)
    stored = Stored.of(identity, options.out)
    draft = lm_setup(options, stored, conversion)  # its width and vocabulary wait for the tokens
    sources = Sources(options, conversion.tokenizer if conversion else None)

    with open_run(draft.with_data(sources.identity), options.budget(), has_tokenizer=True) as run:
        if run.result:
            return run.result
        draft.require_memory()  # before the text is tokenised, which may take long
        mixture = sources.mixture(run.tokens)
        setup = lm_setup(options, stored, conversion, mixture).with_data(sources.identity)
        micro_batch = setup.micro_batch()

        torch.manual_seed(options.seed)
        with building_own_shards(options.shard):
            objective = _objective(
                setup, conversion, mixture, _row_length(options, setup, stored, mixture)
            )
        if conversion and not (conversion.distills or options.lora):
            conversion.source.to("meta")  # This frees its weights, of which the model has copies.
        title, stores = title_of(setup, mixture), sources.entries(run.tokens, mixture)
        at = run.fit(objective, setup, options.budget(), micro_batch, title, **stores)

        result = outcome(objective, at, ("bits_per_byte", "perplexity"))
        left_out = {"conversations_left_out": objective.left_out} if objective.left_out else {}
        result |= by_source(at.best, "bits_per_byte") | left_out
        if options.lora:  # The folder is left at the model's size. A longer run goes on from that.
            run.update(rest={"position": asdict(replace(at, valid=at.best))})
            run.remove_checkpoints()
        return run.finish(result)


def lm_setup(
    options: TrainLM,
    stored: Stored,
    conversion: Conversion | None,
    mixture: Mixture | None = None,
    threads: int | None = None,
) -> Setup:
    """Returns the model and the recipe of a run, which is a draft until there is a `mixture`."""
    if conversion:
        return _tuning_setup(options, stored, conversion, mixture)
    context, recipe = _sizes_for_chats(options, Recipe(), _chat_length(mixture, MAX_CHAT_ROW))
    bigrams = stored.config.bigrams if stored.config else 0
    setup_at = partial(_new_model_setup, options, stored, mixture, context, recipe, bigrams)
    setup = widest_setup(setup_at, options, stored, mixture, threads)
    may_add_bigrams = _has_default_model(options) and not stored.config
    if mixture and may_add_bigrams and world().broadcast(_is_long_run(setup, mixture, threads)):
        recipe, bigrams = replace(recipe, batch_size=LONG_RUN_BATCH), LONG_RUN_BIGRAMS
        setup_at = partial(_new_model_setup, options, stored, mixture, context, recipe, bigrams)
        setup = widest_setup(setup_at, options, stored, mixture, threads)
    return setup


def _new_model_setup(
    options: TrainLM,
    stored: Stored,
    mixture: Mixture | None,
    context: int,
    recipe: Recipe,
    bigrams: int,
    width: int,
) -> Setup:
    """Returns the setup of a new model. The sizes and the recipe are defaults for the options."""
    model = {} if options.layout else _default_model(options, width)
    filled = with_defaults(options, stored, context, width=width, **model)
    if bigrams and _has_default_model(options) and ("bigrams",) not in options.overrides:
        filled = replace(filled, set=(*filled.set, f"bigrams={bigrams}"))
    vocabulary = (mixture.tokenizer.size, mixture.tokenizer.end) if mixture else None
    config = _as_language_model(config_of(filled, stored, vocabulary), options)
    return text_setup(filled, override_model(config, filled.overrides), stored, recipe)


def _has_default_model(options: TrainLM) -> bool:
    return not (options.layout or options.preset or options.config)


def _tuning_setup(
    options: TrainLM, stored: Stored, conversion: Conversion, mixture: Mixture | None
) -> Setup:
    """Returns the setup of a run whose shape, tokenizer and first weights are those of --init."""
    most = conversion.source.config.context
    context, recipe = _sizes_for_chats(options, TUNING, _chat_length(mixture, most))
    length = options.context or stored.length or min(most, context)
    config = conversion.config_to_train(length)
    require(
        not (conversion.distills and config.stages[-1].loop.scores_passes),
        "distillation scores only the last pass; give --no-distill",
    )
    filled, rate = replace(options, context=length), RATE_TIMES_WIDTH / config.width
    rate *= ADAPTERS_RATE if options.lora else 1
    setup = text_setup(filled, config, stored, recipe, length, rate, **conversion.identity)
    setup = replace(setup, is_tuning=True, frozen_bytes=conversion.frozen_bytes)
    return setup.with_data({"context": length})


def _default_model(options: TrainLM, width: int) -> dict[str, Any]:
    """Returns the options of the default model, which did best in runs of a few minutes."""
    if options.feed_forward or ("feed_forward", "kind") in options.overrides:
        return {"layout": "1-2", "outer": "convolution"}
    given = override(SigmaMoE(), active=options.ff_active, hidden=options.expert_width)
    experts = 2 * (given.resolve(width).active or 1)
    model = {"layout": "1e-2e", "outer": "convolution", "experts": experts}
    if options.attention in (None, SOFTMAX) and ("attention", "kind") not in options.overrides:
        model["attention_experts"] = options.attention_active or 1
    return model


def _as_language_model(config: ModelConfig, options: TrainLM) -> ModelConfig:
    require(
        config.kind == "language",
        f"{options.preset or 'the config'} is {KINDS[config.kind].noun}, and not a language "
        "model; for an encoder, use train mlm or electra",
    )
    config.require_causal()
    return override(config, separate_documents=options.separate_documents)


def _is_long_run(setup: Setup, mixture: Mixture, threads: int | None) -> bool:
    """Returns whether a table of bigrams pays: in a long run on a CPU that repeats no text."""
    hardware, minutes = hardware_for(setup.options), setup.options.budget().minutes
    if _chat_length(mixture, MAX_CHAT_ROW) or not minutes or hardware.device.type != "cpu":
        return False
    tokens = sizing.tokens_within(minutes, setup.config, hardware.speed(threads), world().size)
    return LONG_RUN_TOKENS <= tokens <= mixture.train_tokens


def _chat_length(mixture: Mixture | None, most: int) -> int:
    """Returns the length of a row that holds the longest conversation, or 0 if there is none."""
    stores = mixture.stores if mixture else ()
    longest = max(
        (store.train.answers.longest for store in stores if store.train.answers), default=0
    )
    return min(longest + -longest % CHAT_ROW_STEP, most)


def _sizes_for_chats(options: TrainLM, recipe: Recipe, chat_row: int) -> tuple[int, Recipe]:
    """Returns the default context and recipe. With longer rows, a step has fewer of them."""
    usual = sizing.derive_context(hardware_for(options).speed(), options.budget())
    if chat_row > usual and not options.context:
        rows = max(LEAST_CHAT_BATCH, recipe.batch_size * usual // chat_row)
        recipe = replace(recipe, batch_size=rows)
    return max(usual, chat_row), recipe


def _row_length(options: TrainLM, setup: Setup, stored: Stored, mixture: Mixture) -> int:
    """Returns the length of a row, which grows if the stored one holds no whole conversation."""
    length = setup.length or setup.config.context
    splits = (split for store in mixture.stores for split in (store.train, store.valid))
    if not stored.config or options.context or all(has_window(split, length) for split in splits):
        return length
    return max(
        length, _chat_length(mixture, setup.config.context if options.init else MAX_CHAT_ROW)
    )


def _objective(
    setup: Setup, conversion: Conversion | None, mixture: Mixture, row: int
) -> NextToken:
    """Builds the model, with the tokenizer of the text, and the objective that trains it."""
    chats = [store.tokenizer.chat for store in mixture.stores if store.train.answers]
    require(
        not (chats and setup.config.separate_documents),
        "--separate-documents is not for conversations, whose turns may end as documents do",
    )
    model = conversion.model(setup.config) if conversion else LanguageModel(setup.config)
    model.tokenizer_json = mixture.tokenizer.to_json()
    model.chat_template = model.chat_template or next(filter(None, chats), None)
    model.config = _stopping_after_answers(model.config, mixture)

    arguments = model, mixture, setup.recipe.batch_size, setup.options.seed, row
    if conversion is None:
        return NextToken(*arguments)
    if conversion.distills:
        objective: NextToken = DistilledNextToken(conversion.source, *arguments)
    else:
        objective = NextToken(*arguments)
    objective.stores_frozen = not conversion.options.lora
    if hardware_for(setup.options).device.type == "cpu":
        affordable = conversion.affordable_tokens(setup.length or row)
        objective.scored_tokens = min(objective.scored_tokens, affordable)
    return objective


def _stopping_after_answers(config: ModelConfig, mixture: Mixture) -> ModelConfig:
    """Adds the special tokens that end the data's answers to those that end a generation."""
    stops, tokenizer = dict.fromkeys(config.stop_tokens), mixture.tokenizer
    for split in (store.train for store in mixture.stores):
        for before, last in split.answers.endings(split.tokens) if split.answers else ():
            token = before if tokenizer.decode([last]).isspace() else last
            if tokenizer.marker_pattern.fullmatch(tokenizer.spelling(token)):
                stops[token] = None
    new = [token for token in stops if token in config.stop_tokens or token != config.end_token]
    return replace(config, stop_tokens=tuple(new))
