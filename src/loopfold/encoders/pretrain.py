"""`loopfold train mlm` and `loopfold train electra`"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from loopfold.config.encoder import CLS_TYPE, EncoderConfig, Head
from loopfold.config.model import ModelConfig
from loopfold.config.options import Result, takes
from loopfold.config.overrides import override
from loopfold.config.parts import Attention, Heads, Relative, StageConfig, SwitchHead
from loopfold.config.presets import preset
from loopfold.config.presets.funnel import RELEASED, with_decoder
from loopfold.config.recipe import Recipe
from loopfold.data.text.store import Store
from loopfold.data.text.tokenizer import EncoderTokens, Tokenizer
from loopfold.encoders.masking import Masker
from loopfold.encoders.objectives import MaskedTokens, ReplacedTokens
from loopfold.encoders.options import TrainElectra, TrainMLM
from loopfold.errors import require
from loopfold.models.encoder import Encoder
from loopfold.training.objective import Objective
from loopfold.training.text_job import TextRun

DEFAULT_CONTEXT = 128

_encoder_tokens = lru_cache(2)(Tokenizer.for_encoder)  # which decodes every token


@takes(TrainMLM)
def train_mlm(options: TrainMLM) -> Result:
    """Pretrains an encoder on masked tokens in the folder `out`, or resumes the run there."""
    return EncoderRun(options).train()


@takes(TrainElectra)
def train_electra(options: TrainElectra) -> Result:
    """Pretrains an encoder as ELECTRA's discriminator in `out`, or resumes the run there."""
    return EncoderRun(options).train()


class EncoderRun(TextRun):
    options: TrainElectra
    default_recipe = Recipe(batch_size=16)

    def __init__(self, options: TrainElectra, stored: Result | None = None) -> None:
        require(
            options.preset is None or preset(options.preset).encoder,
            f"the preset {options.preset} is not an encoder; try funnel-b4-4-4",
        )
        super().__init__(options, stored)
        self.kind: type[MaskedTokens] = ReplacedTokens
        self.hides_masks = False
        if isinstance(options, TrainMLM):
            self.kind, given = MaskedTokens, options.hide_masks
            self.hides_masks = bool(options.preset) if given is None else given
        self.metrics = self.kind.reported
        large = (options.preset or "").lower().removeprefix("funnel-") in RELEASED
        self.spans = options.masking == "spans" if options.masking else large
        self.settings |= {"spans": self.spans, "hide_masks": self.hides_masks}

    def default_model(self, width: int) -> dict[str, Any]:
        return {"layout": "4"}

    def default_context(self) -> int:
        return DEFAULT_CONTEXT

    def finish_config(self, config: ModelConfig) -> ModelConfig:
        options = self.options
        if options.preset is not None:
            config = with_decoder(config)
        positions = options.positions or ("relative" if config.has_relative_attention else "rotary")
        encoder = override(
            config.encoder or EncoderConfig(),
            head=Head(
                task="masked" if self.kind is MaskedTokens else "replaced", activation="gelu_tanh"
            ),
            separate_cls=options.separate_cls,
            query_only=options.query_only,
            token_types=0 if positions == "relative" else 2,
        )
        stages = tuple(_with_positions(stage, positions) for stage in config.stages)
        return replace(
            config, encoder=encoder, stages=stages, learned_positions=positions == "learned"
        )

    def vocabulary(self, store: Store) -> int:
        return self._tokens(store).size

    def objective(self, config: ModelConfig, store: Store) -> Objective:
        tokens, model = self._tokens(store), Encoder(config)
        self.equip(model, tokens.json)
        masker = Masker(tokens, self.spans)
        rows, seed = self.recipe(config).batch_size, self.options.seed
        if self.kind is ReplacedTokens:
            return ReplacedTokens(model, store, masker, rows, seed)
        return MaskedTokens(model, store, masker, rows, seed, self.hides_masks)

    def _tokens(self, store: Store) -> EncoderTokens:
        return _encoder_tokens(store.tokenizer, CLS_TYPE * self.smallest.has_relative_attention)


def _with_positions(stage: StageConfig, positions: str) -> StageConfig:
    attention = stage.attention
    assert isinstance(attention, Heads)
    shared = {
        name: getattr(attention, name)
        for name in ("heads", "head_size", "dropout", "query_key_norm")
    }
    if positions == "relative":
        if isinstance(attention, Relative):
            return stage
        # SwitchHead has no relative form, so an expert block keeps only its feed-forward experts.
        return replace(stage, attention=Relative(**shared))
    if not isinstance(attention, Attention | SwitchHead):
        attention = Attention(bias=True, **shared)
    return replace(stage, attention=replace(attention, rotary=float(positions == "rotary")))
