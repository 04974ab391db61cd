"""How a reasoner's problems are written.

What an in-context learner reads.

The config of a whole model, resolved as soon as it is made.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from loopfold.config.attention import Heads
from loopfold.config.encoder import EncoderConfig
from loopfold.config.kinds import KINDS
from loopfold.config.records import MAX_SIZE, Between, Many, Record, Size, SizeOrZero, Weight
from loopfold.config.sampling import Generation
from loopfold.config.stage import Loop, Norm, StageConfig, StageShape, parse_layout
from loopfold.errors import require, require_range

MAX_SYMBOLS = 10_000
MAX_TOKENS = 2048  # of a prompt with its answer

Unit = Literal["words", "characters"]


@dataclass(frozen=True, kw_only=True)
class Problems(Record):
    """A prompt is followed by a separator and blanks, where the whole answer is read at once."""

    symbols: tuple[str, ...]  # their ids are their places here; the separator and the blank follow
    unit: Unit = "words"
    task: str | None = None  # None for the rows of a file
    max_length: Size = 12  # in training
    # The answer to a prompt of n symbols has room for slots + n × slots_per_symbol.
    slots: Annotated[float, Between(-MAX_TOKENS, MAX_TOKENS)] = 1.0
    slots_per_symbol: Weight = 0.0
    nested: bool = False  # the answer starts one place sooner, at the prompt's closing bracket

    def check(self) -> None:
        require_range("the number of symbols", len(self.symbols), 1, MAX_SYMBOLS)
        require(len(set(self.symbols)) == len(self.symbols), "a symbol is listed twice")

    @property
    def separator(self) -> int:
        return len(self.symbols)

    @property
    def blank(self) -> int:
        """As an output, it ends the answer."""
        return len(self.symbols) + 1

    @property
    def vocab_size(self) -> int:
        return len(self.symbols) + 2

    def room(self, prompt_symbols: int) -> int:
        return max(1, math.ceil(self.slots + self.slots_per_symbol * prompt_symbols - 1e-6))


@dataclass(frozen=True, kw_only=True)
class Prompt(Record):
    """Examples (x, y) of one function. Each y is predicted from its x and the examples before."""

    dims: Annotated[int, Between(1, 1024)]
    examples: Annotated[int, Between(1, 4096)]  # the most that come before a query
    tokens: Literal["packed", "interleaved"] = "packed"
    scale: float = 1.0  # of y, which is divided by it on the way in and multiplied on the way out
    binary: bool = False  # y is 0 or 1, and the head has a logit for each
    task: str | None = None  # what it was trained on

    def check(self) -> None:
        require(1e-30 < self.scale < 1e30, f"scale must be finite and above 0, not {self.scale}")

    @property
    def context(self) -> int:
        return self.examples + 1 if self.tokens == "packed" else 2 * self.examples + 1

    @property
    def inputs(self) -> int:
        """Numbers in a token."""
        return 3 * self.dims + 2 if self.tokens == "packed" else self.dims

    @property
    def outputs(self) -> int:
        return 2 if self.binary else 1


MAX_WIDTH = 1 << 16

Init = Literal["zero-output", "moeut", "moeut-unit-experts", "gpt2", "bert"]


@dataclass(frozen=True, kw_only=True)
class DigitPositions(Record):
    """A learned vector for each place in a number. See `nn.digits`."""

    tokens: tuple[int, ...]  # the ids of the digits
    places: Size = 128
    most_offset: SizeOrZero = 64  # by which training shifts a row's places
    shuffled: bool = False  # training permutes a row's places, so they only tell which digits match
    from_end: bool = False  # of each number, which only an encoder can see

    def check(self) -> None:
        require_range("the number of digit tokens", len(self.tokens), 1, 1024)
        require_range(
            f"with {self.places} places, most_offset", self.most_offset, 0, self.places - 1
        )


_DEFAULT_STAGES: Any = (StageConfig(),)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Record):
    """A layout and a width make a trunk, and a vocabulary a language model. All else is derived."""

    layout: str
    width: Annotated[int, Between(2, MAX_WIDTH)]
    vocab_size: int = 0  # of a language model or an encoder
    encoder: EncoderConfig | None = None  # without it the model is causal
    prompt: Prompt | None = None  # of an in-context learner, whose context it also sets
    problems: Problems | None = None  # of a reasoner, which sees both ways if it has an encoder
    column_width: Annotated[int, Between(0, MAX_WIDTH)] = 0  # of a table learner's column network
    context: int = 1024  # the length that it is trained, scored and decoded at
    stages: Many[StageConfig] = _DEFAULT_STAGES  # one for all, or one for each
    final_norm: Norm | None = field(default_factory=Norm)
    embed_scale: Weight | None = None  # the square root of the embeddings' width
    learned_positions: bool = False
    digit_positions: DigitPositions | None = None
    bigrams: SizeOrZero = 0  # rows of a language model's hashed table for pairs of tokens
    head_bias: bool = False
    tied_head: bool = False  # the head of a language model or a reasoner is its embeddings
    init: Init = "zero-output"
    start_token: int | None = None  # goes before a prompt that is given as text
    prefix_token: int | None = None  # stands for an empty context, if the start token does not
    end_token: int | None = None
    stop_tokens: tuple[int, ...] = ()  # others that end a generation
    generation: Generation | None = None
    separate_documents: bool = False  # in training and scoring, no token reads past an end token

    def check(self) -> None:
        if self.prompt:
            object.__setattr__(self, "context", self.prompt.context)
        require_range("context", self.context, 1, MAX_SIZE)
        for name in ("start_token", "prefix_token", "end_token"):
            require_range(name, getattr(self, name), 0, self.vocab_size - 1)
        for token in self.stop_tokens:
            require_range("stop_tokens", token, 0, self.vocab_size - 1)
        for token in self.digit_positions.tokens if self.digit_positions else ():
            require_range("the digit tokens", token, 0, self.vocab_size - 1)
        require(
            self.encoder or not (self.digit_positions and self.digit_positions.from_end),
            "only an encoder can count digits from a number's end",
        )
        object.__setattr__(self, "_shapes", parse_layout(self.layout))
        object.__setattr__(self, "layout", "-".join(map(str, self.shapes)))
        object.__setattr__(self, "stages", self._resolved_stages())
        if self.embed_scale is None:
            object.__setattr__(self, "embed_scale", self.embed_width**0.5)
        for stage in self.stages:
            for part in stage.parts:
                part.check_model(self)
        require(not self.bigrams or self.kind == "language", "bigrams are for language models")
        if self.separate_documents:
            require(self.kind == "language", "separate_documents is for language models")
            self.require_document_edges()
        KINDS[self.kind].check(self)

    @property
    def kind(self) -> str:
        """Its name in `KINDS`.

        It is no field, so that `dataclasses.replace` can give a language model's config an encoder.
        """
        marks: dict[str, object] = {"table": self.column_width, "learner": self.prompt}
        marks |= {"reasoner": self.problems, "trunk": not self.vocab_size, "encoder": self.encoder}
        return next((name for name, mark in marks.items() if mark), "language")

    @property
    def embed_width(self) -> int:
        return (self.encoder and self.encoder.embed_width) or self.width

    @property
    def document_openers(self) -> tuple[int, ...]:
        """The tokens that no later one reads past."""
        if not self.separate_documents or self.end_token is None:
            return ()
        return self.end_token, *self.stop_tokens

    @property
    def has_relative_attention(self) -> bool:
        return any(stage.parts[0].kind == "relative" for stage in self.stages)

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

    def pools(self, stage: int) -> bool:
        return self.shapes[stage].stride > (self.shapes[stage - 1].stride if stage else 1)

    def has_passes(self, stage: int) -> bool:
        return self.shapes[stage].looped and self.stages[stage].loop.order == "abcabc"

    def require_vocabulary(self, tokens: int, source: object) -> None:
        require(
            tokens <= self.vocab_size,
            f"{source} has {tokens:,} tokens with its end token, and the model only "
            f"{self.vocab_size:,}; use the tokenizer that it was trained with",
        )

    def require_causal(self) -> None:
        self.require_full_length_output("a causal model")
        for attention, _ in (stage.parts for stage in self.stages):
            require(attention.can_be_causal, f"{attention.kind} attention is for encoders")

    def require_document_edges(self) -> None:
        require(self.encoder is None, "an encoder cannot keep documents apart")
        for attention, _ in (stage.parts for stage in self.stages):
            require(
                attention.stops_at_documents,
                f"{attention.kind} attention does not say that it stops at a document's edge",
            )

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
                shape.looped or not (stage.loop.window or stage.loop.is_drawn),
                f"{where} has no loop, so it takes no window or drawn count; write it with x",
            )
            require(
                not stage.loop.scores_passes or (shape.looped and index == len(shapes) - 1),
                f"{where} takes no halting gate or pass_loss: those score each pass, so they are "
                "for a last stage with x",
            )
            require(
                shape.looped or stage.loop.repeat_scale is None,
                f"{where} has no loop, so it takes no repeat_scale; write it with x",
            )
            require_range(f"{where}: min_loops", stage.loop.min_loops, 1, shape.loops)
            resolved.append(stage.resolve(self.width, shape.experts, self.encoder is not None))
            if stage.pool == "attention":
                require(self.encoder, "pooling by attention looks ahead, so it is for encoders")
                require(
                    isinstance(resolved[-1].attention, Heads) or not self.pools(index),
                    f"{where} cannot pool by attention, since its attention has no heads",
                )
        return tuple(resolved)


def _suited(stage: StageConfig, shape: StageShape, shapes: tuple[StageShape, ...]) -> StageConfig:
    """From one config for all stages, the loop and the parts that suit this stage."""
    if not shape.looped and any(other.looped for other in shapes):
        stage = replace(stage, loop=Loop())
    if len({other.experts for other in shapes}) == 1:
        return stage
    return replace(
        stage,
        attention=_part_if(stage.attention, shape.experts),
        feed_forward=_part_if(stage.feed_forward, shape.experts),
    )


def _part_if(part: Any, experts: bool) -> Any:
    return part if part and part.has_experts == experts else None
