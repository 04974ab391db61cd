"""`loopfold train mlm` and `loopfold train electra`"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from loopfold.config.attention import Attention, Relative
from loopfold.config.encoder import CLS_TYPE, EncoderConfig, Head, HeadKind
from loopfold.config.model import ModelConfig
from loopfold.config.options import Result, takes
from loopfold.config.presets import RELEASED, preset
from loopfold.config.records import override
from loopfold.config.stage import StageConfig
from loopfold.data.text.store import Mixture
from loopfold.data.text.tokenizer import EncoderTokens, Tokenizer
from loopfold.encoders.config import with_decoder
from loopfold.encoders.objectives import MaskedTokens, Masker, ReplacedTokens
from loopfold.encoders.options import DEFAULT_CONTEXT, PRETRAINING, TrainElectra, TrainMLM
from loopfold.errors import require
from loopfold.models.encoder import Encoder
from loopfold.registry import OWN_PARTS
from loopfold.training.fit import fit_job
from loopfold.training.objective import Objective
from loopfold.training.text_job import TextJob

_encoder_tokens = lru_cache(2)(Tokenizer.for_encoder)  # which decodes every token


@takes(TrainMLM)
def train_mlm(options: TrainMLM) -> Result:
    """Pretrains an encoder on masked tokens in the folder `out`, or resumes the run there."""
    return fit_job(MaskedJob(options))


@takes(TrainElectra)
def train_electra(options: TrainElectra) -> Result:
    """Pretrains an encoder as ELECTRA's discriminator in `out`, or resumes the run there."""
    return fit_job(ElectraJob(options))


class MaskedJob(TextJob):
    options: TrainElectra
    default_recipe = PRETRAINING
    metrics: tuple[str, ...] = ("loss", "masked_accuracy")
    head: HeadKind = "masked"
    objective_class: type[MaskedTokens] = MaskedTokens

    def __init__(self, options: TrainElectra, stored: Result | None = None) -> None:
        require(
            options.preset is None or preset(options.preset).kind == "encoder",
            f"the preset {options.preset} is not an encoder; try funnel-b4-4-4",
        )
        super().__init__(options, stored)
        is_large = (options.preset or "").lower().removeprefix("funnel-") in RELEASED
        hide_masks = getattr(options, "hide_masks", False)  # ELECTRA has no such option
        self.choices = {
            "spans": options.masking == "spans" if options.masking else is_large,
            "hide_masks": bool(options.preset) if hide_masks is None else hide_masks,
        }

    def default_model(self, width: int) -> dict[str, Any]:
        return {"layout": self.options.defaults["layout"]}

    def default_context(self) -> int:
        return DEFAULT_CONTEXT

    def adapted(self, config: ModelConfig) -> ModelConfig:
        options = self.options
        if options.preset is not None or options.config is not None:
            config = with_decoder(config)
        usual = "learned" if options.config and config.learned_positions else "rotary"
        positions = options.positions or ("relative" if config.has_relative_attention else usual)
        require(
            options.attention in (None, "softmax", "dense") or positions != "relative",
            f"{options.attention} attention takes no relative positions",
        )
        encoder = override(
            config.encoder or EncoderConfig(),
            head=Head(task=self.head, activation="gelu_tanh"),
            separate_cls=options.separate_cls,
            query_only=options.query_only,
            token_types=0 if positions == "relative" else 2,
        )
        stages = config.stages
        if options.positions or options.config is None:
            stages = tuple(_with_positions(stage, positions) for stage in stages)
        return replace(
            config, encoder=encoder, stages=stages, learned_positions=positions == "learned"
        )

    def vocabulary(self, mixture: Mixture) -> int:
        return self._tokens(mixture).size

    def objective_on(self, mixture: Mixture) -> Objective:
        tokens, model = self._tokens(mixture), Encoder(self.config)
        model.tokenizer_json = tokens.json
        masker, batch_size = Masker(tokens, self.choices["spans"]), self.recipe.batch_size
        return self.objective_class(
            model, mixture, masker, batch_size, self.options.seed, self.choices["hide_masks"]
        )

    def _tokens(self, mixture: Mixture) -> EncoderTokens:
        return _encoder_tokens(
            mixture.tokenizer, CLS_TYPE if self.config.has_relative_attention else 0
        )


class ElectraJob(MaskedJob):
    metrics = (*MaskedJob.metrics, "detection_loss")
    head = "replaced"
    objective_class = ReplacedTokens


def _with_positions(stage: StageConfig, positions: str) -> StageConfig:
    attention: Any = stage.attention
    if attention.kind in ("stick-breaking", "convolution", *OWN_PARTS):  # they see to order
        return stage
    if (attention.kind == "relative") != (positions == "relative"):
        names = "heads", "head_size", "dropout", "query_key_norm"
        shared = {name: getattr(attention, name) for name in names}
        # SwitchHead has no relative form, so an expert block keeps only its feed-forward experts.
        attention = (
            Relative(**shared) if positions == "relative" else Attention(bias=True, **shared)
        )
    return replace(stage, attention=replace(attention, rotary=float(positions == "rotary")))
