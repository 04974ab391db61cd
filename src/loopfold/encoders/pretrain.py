"""`loopfold train mlm` and `loopfold train electra`: pretrain an encoder on plain text."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from loopfold.command import takes
from loopfold.config.attention import Attention, Relative
from loopfold.config.encoder import CLS_TYPE, EncoderConfig, Head, HeadKind
from loopfold.config.model import ModelConfig
from loopfold.config.overrides import override_model
from loopfold.config.presets import RELEASED_FUNNELS, preset
from loopfold.config.records import override
from loopfold.config.relayout import with_decoder
from loopfold.config.stage import StageConfig
from loopfold.data.text.store import Mixture, by_source
from loopfold.data.text.tokenizer import Tokenizer
from loopfold.encoders.objectives import MaskedTokens, Masker, ReplacedTokens
from loopfold.encoders.options import (
    DEFAULT_CONTEXT,
    DEFAULT_LAYOUT,
    PRETRAINING,
    TrainElectra,
    TrainMLM,
)
from loopfold.errors import require
from loopfold.models.encoder import Encoder
from loopfold.report.result import RunResult
from loopfold.training.corpus import Sources
from loopfold.training.distributed.shards import building_own_shards
from loopfold.training.fit import open_run, outcome
from loopfold.training.run_folder import RunFolder
from loopfold.training.setup import Setup, Stored, reject_pass_loss
from loopfold.training.text_setup import (
    config_of,
    text_setup,
    title_of,
    widest_setup,
    with_defaults,
)
from loopfold.user_code import OWN_PARTS

_encoder_tokens = lru_cache(2)(Tokenizer.for_encoder)  # which decodes every token


@takes(TrainMLM)
def train_mlm(options: TrainMLM) -> RunResult:
    """Pretrains an encoder on masked tokens in the folder `out`, or resumes the run there.

    The result has the run's sizes, and the best model's held-out `loss` and `masked_accuracy`.
    """
    return _pretrain(options, MaskedTokens)


@takes(TrainElectra)
def train_electra(options: TrainElectra) -> RunResult:
    """Pretrains an encoder as ELECTRA's discriminator in `out`, or resumes the run there.

    The result is that of `train_mlm`, with the `detection_loss`.
    """
    return _pretrain(options, ReplacedTokens)


def _pretrain(options: TrainElectra, objective_class: type[MaskedTokens]) -> RunResult:
    stored = Stored.of(RunFolder(options.out).identity, options.out)
    draft = pretraining_setup(options, stored)  # its width and vocabulary wait for the tokens
    sources = Sources(options)

    with open_run(draft.with_data(sources.identity), options.budget(), has_tokenizer=True) as run:
        if run.result:
            return run.result
        draft.require_memory()  # before the text is tokenised, which may take long
        mixture = sources.mixture(run.tokens)
        setup = pretraining_setup(options, stored, mixture).with_data(sources.identity)
        config, choices, micro_batch = setup.config, setup.choices, setup.micro_batch()
        tokens = _encoder_tokens(
            mixture.tokenizer, CLS_TYPE if config.has_relative_attention else 0
        )

        torch.manual_seed(options.seed)
        with building_own_shards(options.shard):
            model, masker = Encoder(config), Masker(tokens, choices["spans"])
            model.tokenizer_json = tokens.json
            objective = objective_class(
                model, mixture, masker, setup.recipe.batch_size, options.seed, choices["hide_masks"]
            )
        title, stores = title_of(setup, mixture), sources.entries(run.tokens, mixture)
        at = run.fit(objective, setup, options.budget(), micro_batch, title, **stores)

        result = outcome(objective, at, ("loss", "masked_accuracy", "detection_loss"))
        return run.finish(result | by_source(at.best, "loss"))


def pretraining_setup(
    options: TrainElectra,
    stored: Stored,
    mixture: Mixture | None = None,
    threads: int | None = None,
) -> Setup:
    """Returns the model and the recipe of a run, which is a draft until there is a `mixture`."""
    require(
        options.preset is None or preset(options.preset).kind == "encoder",
        f"the preset {options.preset} is not an encoder; try funnel-b4-4-4",
    )
    is_large = (options.preset or "").lower().removeprefix("funnel-") in RELEASED_FUNNELS
    spans = options.masking == "spans" if options.masking else is_large
    hide_masks = options.hide_masks if isinstance(options, TrainMLM) else False
    hide_masks = bool(options.preset) if hide_masks is None else hide_masks
    own = mixture.tokenizer if mixture else None
    vocabulary = (_encoder_tokens(own, 0).size, own.end) if own else None

    def setup_at(width: int) -> Setup:
        filled = with_defaults(options, stored, DEFAULT_CONTEXT, width=width, layout=DEFAULT_LAYOUT)
        config = _as_encoder(config_of(filled, stored, vocabulary), options)
        config = override_model(config, options.overrides)
        reject_pass_loss(config)
        return text_setup(filled, config, stored, PRETRAINING, spans=spans, hide_masks=hide_masks)

    return widest_setup(setup_at, options, stored, mixture, threads)


def _as_encoder(config: ModelConfig, options: TrainElectra) -> ModelConfig:
    """Gives a config the head and the positions that pretraining needs."""
    if options.preset is not None or options.config is not None:
        config = with_decoder(config)
    usual = "learned" if options.config and config.learned_positions else "rotary"
    positions = options.positions or ("relative" if config.has_relative_attention else usual)
    require(
        options.attention in (None, "softmax", "dense") or positions != "relative",
        f"{options.attention} attention takes no relative positions",
    )
    task: HeadKind = "masked" if isinstance(options, TrainMLM) else "replaced"
    encoder = override(
        config.encoder or EncoderConfig(),
        head=Head(task=task, activation="gelu_tanh"),
        separate_cls=options.separate_cls,
        query_only=options.query_only,
        token_types=0 if positions == "relative" else 2,
    )
    stages = config.stages
    if options.positions or options.config is None:
        stages = tuple(_with_positions(stage, positions) for stage in stages)
    return replace(config, encoder=encoder, stages=stages, learned_positions=positions == "learned")


def _with_positions(stage: StageConfig, positions: str) -> StageConfig:
    attention: Any = stage.attention
    if attention.kind in ("stick-breaking", "convolution", *OWN_PARTS):  # these know positions
        return stage
    if (attention.kind == "relative") != (positions == "relative"):
        names = "heads", "head_size", "dropout", "query_key_norm"
        shared = {name: getattr(attention, name) for name in names}
        # SwitchHead has no relative form, so an expert block keeps only its feed-forward experts.
        attention = (
            Relative(**shared) if positions == "relative" else Attention(bias=True, **shared)
        )
    return replace(stage, attention=replace(attention, rotary=float(positions == "rotary")))
