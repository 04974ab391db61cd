"""The config of a whole model, resolved as soon as it is made."""

from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from loopfold.config.encoder import EncoderConfig
from loopfold.config.layout import StageShape, parse_layout
from loopfold.config.parts import (
    MAX_SIZE,
    Convolution,
    Loop,
    Neighbours,
    Norm,
    Relative,
    SigmaMoE,
    StageConfig,
    SwitchHead,
)
from loopfold.config.prompt import Prompt
from loopfold.config.records import Record
from loopfold.errors import require, require_range

MAX_WIDTH = 1 << 16
MAX_VOCABULARY = 1 << 24

T = TypeVar("T")
Init = Literal["zero-output", "moeut", "moeut-unit-experts", "gpt2", "bert"]


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Record):
    """Layout, width and a vocabulary or a prompt are enough: all else has a derived default."""

    layout: str
    width: int
    vocab_size: int = 0  # of a language model or an encoder
    encoder: EncoderConfig | None = None  # without it the model is causal
    prompt: Prompt | None = None  # of an in-context learner, whose context it also sets
    column_width: int = 0  # of the network with which a table learner reads its columns
    context: int = 1024  # the length that it is trained, scored and decoded at
    stages: tuple[StageConfig, ...] = (StageConfig(),)  # one for all stages, or one for each
    final_norm: Norm | None = field(default_factory=Norm)
    embed_scale: float | None = None  # the square root of the embeddings' width
    learned_positions: bool = False
    head_bias: bool = False
    tied_head: bool = False  # a language model's head is its embeddings
    init: Init = "zero-output"
    start_token: int | None = None  # goes before a prompt that is given as text
    end_token: int | None = None
    stop_tokens: tuple[int, ...] = ()  # others that end a generation

    def check(self) -> None:
        require_range("width", self.width, 2, MAX_WIDTH)
        require_range("column_width", self.column_width, 0, MAX_WIDTH)
        if self.column_width:
            others = self.vocab_size, self.encoder, self.prompt
            require(not any(others), "a table learner takes no vocab_size, encoder or prompt")
        elif self.prompt is None:
            require_range("vocab_size", self.vocab_size, 1, MAX_VOCABULARY)
        else:
            require(not self.vocab_size, "give a vocab_size or a prompt, not both")
            require(self.encoder is None, "give an encoder or a prompt, not both")
            object.__setattr__(self, "context", self.prompt.context)
        require_range("context", self.context, 1, MAX_SIZE)
        require_range("embed_scale", self.embed_scale, 0)
        for name in ("start_token", "end_token"):
            require_range(name, getattr(self, name), 0, self.vocab_size - 1)
        for token in self.stop_tokens:
            require_range("stop_tokens", token, 0, self.vocab_size - 1)
        object.__setattr__(self, "_shapes", parse_layout(self.layout))
        object.__setattr__(self, "layout", "-".join(map(str, self.shapes)))
        object.__setattr__(self, "stages", self._resolved_stages())
        if self.embed_scale is None:
            object.__setattr__(self, "embed_scale", self.embed_width**0.5)
        if self.encoder:
            self._check_encoder(self.encoder)
        self._check_table()

    def _check_table(self) -> None:
        kinds = {stage.attention for stage in self.stages}
        if self.column_width or any(isinstance(kind, Neighbours) for kind in kinds):
            alike = len(kinds) == 1 and isinstance(kinds.pop(), Neighbours)
            require(
                self.column_width and alike and all(shape.stride == 1 for shape in self.shapes),
                "a table learner has a column_width, no folds, and the same neighbours attention "
                "in every stage",
            )

    def _check_encoder(self, encoder: EncoderConfig) -> None:
        require(
            not any(isinstance(stage.attention, Convolution) for stage in self.stages),
            "a convolution reads only earlier tokens, so it is not for encoders",
        )
        if encoder.head and encoder.head.per_token:
            self.require_full_length_output("a head for each token")
        if encoder.summary == "mean":
            self.require_full_length_output("a mean summary")
        if encoder.head and encoder.head.task == "masked" and not encoder.head.activation:
            require(self.embed_width == self.width, "this masked head needs a hidden layer")
        if self.learned_positions:
            require_range("with learned positions, max_length", encoder.max_length, 1, self.context)

    @property
    def embed_width(self) -> int:
        return (self.encoder and self.encoder.embed_width) or self.width

    @property
    def has_relative_attention(self) -> bool:
        return any(isinstance(stage.attention, Relative) for stage in self.stages)

    @property
    def shapes(self) -> tuple[StageShape, ...]:
        return self._shapes  # type: ignore[attr-defined]

    def owner(self, stage: int) -> int:
        """The stage that holds the blocks which `stage` runs."""
        shared = self.stages[stage].shares
        return stage if shared is None else self.owner(shared)

    def revisits_blocks(self, stage: int) -> bool:
        """Whether a loop, or another stage, may run this stage's blocks again."""
        owners = [self.owner(index) for index in range(len(self.stages))]
        return self.shapes[stage].looped or owners.count(owners[stage]) > 1

    def has_passes(self, stage: int) -> bool:
        return self.shapes[stage].looped and self.stages[stage].loop.order == "abcabc"

    def require_causal(self) -> None:
        self.require_full_length_output("a causal model")
        require(not self.has_relative_attention, "relative attention is for encoders")

    def require_full_length_output(self, by: str) -> None:
        require(
            self.shapes[-1].stride == 1,
            f"layout {self.layout!r} ends at stride {self.shapes[-1].stride}, but {by} "
            f"must end at stride 1; try {self.layout}-1",
        )

    def _resolved_stages(self) -> tuple[StageConfig, ...]:
        shapes = self.shapes
        require(
            len(self.stages) in (1, len(shapes)),
            f"layout {self.layout!r} has {len(shapes)} stages, but {len(self.stages)} are given",
        )
        given = self.stages
        if len(given) < len(shapes):
            given = tuple(_suited(given[0], shape, shapes) for shape in shapes)
        resolved: list[StageConfig] = []
        for index, (stage, shape) in enumerate(zip(given, shapes, strict=True)):
            where = f"stage {index} ({shape})"
            if stage.shares is not None:
                require_range(f"{where}: shares", stage.shares, 0, index - 1)
                other = shapes[stage.shares]
                require(
                    (other.blocks, other.experts) == (shape.blocks, shape.experts),
                    f"{where} cannot share the blocks of stage {stage.shares} ({other})",
                )
                stage = replace(
                    resolved[stage.shares], loop=stage.loop, pool=stage.pool, shares=stage.shares
                )
            require(
                shape.looped or not (stage.loop.window or stage.loop.min_loops),
                f"{where} has no loop, so it takes no window or min_loops; write it with x",
            )
            require_range(f"{where}: min_loops", stage.loop.min_loops, 1, shape.loops)
            resolved.append(stage.resolve(self.width, shape.experts))
        return tuple(resolved)


def _suited(stage: StageConfig, shape: StageShape, shapes: tuple[StageShape, ...]) -> StageConfig:
    """A config given for all stages, less what it says to stages of another kind."""
    if not shape.looped and any(other.looped for other in shapes):
        stage = replace(stage, loop=Loop())
    if len({other.experts for other in shapes}) == 1:
        return stage
    return replace(
        stage,
        attention=_part_if(stage.attention, SwitchHead, shape.experts),
        feed_forward=_part_if(stage.feed_forward, SigmaMoE, shape.experts),
    )


def _part_if(part: T, sparse_kind: type, experts: bool) -> T | None:
    return part if isinstance(part, sparse_kind) == experts else None
