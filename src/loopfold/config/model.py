"""The config of a whole model, and the configs of what it reads."""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from loopfold.config.attention import Heads
from loopfold.config.encoder import EncoderConfig
from loopfold.config.kinds import KINDS
from loopfold.config.parts import FoldPart, PoolPart
from loopfold.config.records import MAX_SIZE, Between, Many, Record, Size, SizeOrZero, Weight
from loopfold.config.sampling import Generation
from loopfold.config.stage import Loop, Norm, StageConfig, StageShape, parse_layout
from loopfold.errors import require, require_range

MAX_WIDTH = 1 << 16
MAX_SYMBOLS = 10_000
MAX_TOKENS = 2048  # of a prompt with its answer
MAX_CELLS, MAX_CELLS_IN_LINES = 1 << 18, 1 << 14  # with attention on a grid, without and with lines

Unit = Literal["words", "characters"]
Init = Literal["zero-output", "moeut", "moeut-unit-experts", "gpt2", "bert"]


@dataclass(frozen=True, kw_only=True)
class Problems(Record):
    """How a reasoner's problems are written as tokens.

    An aligned answer is read on the prompt's own symbols. For a short one, the prompt is followed
    by a separator and blanks, at which the whole answer is read at once.
    """

    symbols: tuple[str, ...]  # their ids are their places here; the separator and the blank follow
    unit: Unit = "words"
    task: str | None = None  # None for the rows of a file
    max_length: Size = 12  # in training
    # The answer to a prompt of n symbols has room for slots + n × slots_per_symbol.
    slots: Annotated[float, Between(-MAX_TOKENS, MAX_TOKENS)] = 1.0
    slots_per_symbol: Weight = 0.0
    nested: bool = False  # the answer starts one place sooner, at the prompt's closing bracket
    aligned: bool = False
    spaces: bool = False  # a space is a character like any other, or part of a word in a list
    is_grid: bool = False  # line ends part a prompt's rows
    grid: tuple[Size, ...] = ()  # the rows and columns of a grid that is written on one line

    def check(self) -> None:
        require_range("the number of symbols", len(self.symbols), 1, MAX_SYMBOLS)
        require(len(set(self.symbols)) == len(self.symbols), "a symbol is listed twice")
        require(len(self.grid) in (0, 2), "a grid's shape is its rows and its columns")

    @property
    def separator(self) -> int:
        return len(self.symbols)

    @property
    def blank(self) -> int:
        """The id of the blank, which as an output ends the answer."""
        return len(self.symbols) + 1

    @property
    def vocab_size(self) -> int:
        return len(self.symbols) + 2

    def room(self, prompt_symbols: int) -> int:
        """Returns how many symbols the answer to a prompt of this length may have."""
        return max(1, math.ceil(self.slots + self.slots_per_symbol * prompt_symbols - 1e-6))


@dataclass(frozen=True, kw_only=True)
class Prompt(Record):
    """What an in-context learner reads: examples (x, y) of one function.

    Each y is predicted from its x and the examples before it.

    Attributes:
        dims: The dimensions of x.
        examples: The most examples that come before a query.
        tokens: "packed" makes one token of each example, and "interleaved" one of x and one of y.
            "cells" gives each coordinate of each x a state too, and lets examples see one another.
        frequencies: With cells, how many of the frequencies 1, 2, 4 ... embed y by sin and cos.
        scale: y is divided by it on the way in, and multiplied by it on the way out.
        binary: Whether y is 0 or 1. The head then has a logit for each.
        task: The name of the task that it was trained on.
    """

    dims: Annotated[int, Between(1, 1024)]
    examples: Annotated[int, Between(1, 4096)]
    tokens: Literal["packed", "interleaved", "cells"] = "packed"
    scale: float = 1.0
    binary: bool = False
    task: str | None = None
    frequencies: Annotated[int, Between(0, 16)] = 0

    def check(self) -> None:
        require(1e-30 < self.scale < 1e30, f"scale must be finite and above 0, not {self.scale}")

    @property
    def context(self) -> int:
        return 2 * self.examples + 1 if self.tokens == "interleaved" else self.examples + 1

    @property
    def inputs(self) -> int:
        """How many numbers a token holds."""
        return 3 * self.dims + 2 if self.tokens == "packed" else self.dims

    @property
    def outputs(self) -> int:
        return 2 if self.binary else 1


@dataclass(frozen=True, kw_only=True)
class DigitPositions(Record):
    """A learned vector for each place in a number, which is added to the digit there.

    Attributes:
        tokens: The ids of the digits.
        places: The number of vectors. A later digit takes the last.
        most_offset: Training shifts a row's places by up to this many.
        shuffled: Whether training permutes a row's places, so they only tell which digits match.
        from_end: Whether places count from a number's end, which only an encoder can see.
    """

    tokens: tuple[int, ...]
    places: Size = 128
    most_offset: SizeOrZero = 64
    shuffled: bool = False
    from_end: bool = False

    def check(self) -> None:
        require_range("the number of digit tokens", len(self.tokens), 1, 1024)
        require_range(
            f"with {self.places} places, most_offset", self.most_offset, 0, self.places - 1
        )


_DEFAULT_STAGES: Any = (StageConfig(),)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Record):
    """Describes a whole model. A layout and a width are enough for a `Trunk`.

        ModelConfig(layout="1-2x4e/2-1", width=256, vocab_size=4096)  # a language model

    Every derived value is filled in when the config is made, so make a new one for another width.

    Attributes:
        layout: Stages joined by "-", each BLOCKS[xLOOPS][e][/STRIDE]. "2x4e/2" is two blocks with
            experts, run four times on a sequence that is pooled by 2.
        width: The width of the residual stream.
        vocab_size: The number of tokens of a language model or an encoder.
        encoder: An `EncoderConfig`, with which tokens see both ways. Without it a model is causal.
        prompt: The `Prompt` of an in-context learner. It also sets the context.
        problems: The symbols of a reasoner's problems, which `train_reasoning` fills in.
        column_width: The width of a table learner's column network.
        context: The sequence length that the model is trained, scored and decoded at.
        stages: One `StageConfig` for all stages, or one for each.
        final_norm: The `Norm` after the last stage, or None.
        embed_scale: What embeddings are multiplied by. By default the square root of their width.
        learned_positions: Whether a learned vector for each position is added to the embeddings.
        digit_positions: `DigitPositions`, for arithmetic.
        bigrams: The rows of a language model's hashed table of embeddings for pairs of tokens.
        head_bias: Whether the output layer has a bias.
        tied_head: Whether a language model's or a reasoner's output layer is its embeddings.
        init: How weights start. With "zero-output" each sublayer starts by adding nothing. The
            others are those of the models that they name.
        start_token: The id that goes before a prompt which is given as text.
        prefix_token: The id that stands for an empty context in scoring, if not the start token.
        end_token: The id that ends a text.
        stop_tokens: Further ids that end a generation.
        generation: The model's own defaults for `generate`, as a dict.
        separate_documents: Whether, in training and scoring, no token reads past an end token.
    """

    layout: str
    width: Annotated[int, Between(2, MAX_WIDTH)]
    vocab_size: int = 0
    encoder: EncoderConfig | None = None
    prompt: Prompt | None = None
    problems: Problems | None = None
    column_width: Annotated[int, Between(0, MAX_WIDTH)] = 0
    context: int = 1024
    stages: Many[StageConfig] = _DEFAULT_STAGES
    final_norm: Norm | None = field(default_factory=Norm)
    embed_scale: Weight | None = None
    learned_positions: bool = False
    digit_positions: DigitPositions | None = None
    bigrams: SizeOrZero = 0
    head_bias: bool = False
    tied_head: bool = False
    init: Init = "zero-output"
    start_token: int | None = None
    prefix_token: int | None = None
    end_token: int | None = None
    stop_tokens: tuple[int, ...] = ()
    generation: Generation | None = None
    separate_documents: bool = False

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
        require(
            self.kind == "language" or not any(stage.adapter_rank for stage in self.stages),
            "adapters are for language models",
        )
        if self.separate_documents:
            require(self.kind == "language", "separate_documents is for language models")
            self.require_document_edges()
        KINDS[self.kind].check(self)

    @property
    def kind(self) -> str:
        """The kind of model that it describes, as a key of `KINDS`.

        It is not a field, so that `dataclasses.replace` can make a language model an encoder.
        """
        marks: dict[str, object] = {"table": self.column_width, "learner": self.prompt}
        marks |= {"reasoner": self.problems, "trunk": not self.vocab_size, "encoder": self.encoder}
        return next((name for name, mark in marks.items() if mark), "language")

    @property
    def has_cells(self) -> bool:
        """Whether a state holds cells beyond its `width`, one for each coordinate of an input."""
        return self.prompt is not None and self.prompt.tokens == "cells"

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
        """The parsed layout, with one shape for each stage."""
        return self._shapes  # type: ignore[attr-defined]

    def owner(self, stage: int) -> int:
        """Returns the stage that holds the blocks which `stage` runs."""
        shared = self.stages[stage].shares
        return stage if shared is None else self.owner(shared)

    def revisits_blocks(self, stage: int) -> bool:
        """Returns whether a loop, or another stage, may run this stage's blocks again."""
        owners = [self.owner(index) for index in range(len(self.stages))]
        return self.shapes[stage].looped or owners.count(owners[stage]) > 1

    @property
    def last_loop(self) -> int | None:
        """The index of the last stage that has passes, if any has."""
        return max(filter(self.has_passes, range(len(self.stages))), default=None)

    @property
    def can_go_on(self) -> bool:
        """Whether the last loop starts from zeros, and can go on from an earlier call's state."""
        if self.last_loop is None:
            return False
        loop = self.stages[self.last_loop].loop
        return loop.inject in ("add", "linear") and loop.inject_scale is None and not loop.part

    def pools(self, stage: int) -> bool:
        """Returns whether a stage runs on a shorter sequence than the one before it."""
        return self.shapes[stage].stride > (self.shapes[stage - 1].stride if stage else 1)

    def has_passes(self, stage: int) -> bool:
        """Returns whether a stage repeats its whole group of blocks."""
        return self.shapes[stage].looped and self.stages[stage].loop.order == "abcabc"

    def require_vocabulary(self, tokens: int, source: object) -> None:
        """Refuses a tokenizer, named by `source`, that has more tokens than the model."""
        require(
            tokens <= self.vocab_size,
            f"{source} has {tokens:,} tokens with its end token, and the model only "
            f"{self.vocab_size:,}; use the tokenizer that it was trained with",
        )

    def require_causal(self) -> None:
        """Refuses a layout or an attention that only an encoder can have."""
        self.require_full_length_output("a causal model")
        for attention, _ in (stage.parts for stage in self.stages):
            require(attention.can_be_causal, f"{attention.kind} attention is for encoders")

    def require_document_edges(self) -> None:
        """Refuses a model that cannot keep the documents of a packed row apart."""
        require(self.encoder is None, "an encoder cannot keep documents apart")
        for attention, _ in (stage.parts for stage in self.stages):
            require(
                attention.stops_at_documents,
                f"{attention.kind} attention does not say that it stops at a document's edge",
            )

    def require_full_length_output(self, by: str) -> None:
        """Refuses a layout that ends pooled. `by` names what needs a state for each token."""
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
            given = tuple(_suited(given[0], index, shapes) for index in range(len(shapes)))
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
            require(
                shape.looped or not (stage.loop.part or stage.loop.gate),
                f"{where} has no loop, so it takes no loop part or halting rule; write it with x",
            )
            require(
                not isinstance(stage.pool, FoldPart) or suits_fold(stage.pool, index, shapes),
                f"{where} has no fold of the direction that its pool is for",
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


def suits_fold(part: FoldPart, index: int, shapes: tuple[StageShape, ...]) -> bool:
    """Returns whether a stage begins with a pool, for a `PoolPart`, or else with an unpool."""
    before, own = [1, *(shape.stride for shape in shapes)][index : index + 2]
    return own > before if isinstance(part, PoolPart) else own < before


def _suited(stage: StageConfig, index: int, shapes: tuple[StageShape, ...]) -> StageConfig:
    """Returns the config for all stages without the loop and parts that do not suit this one."""
    shape = shapes[index]
    if isinstance(stage.pool, FoldPart) and not suits_fold(stage.pool, index, shapes):
        stage = replace(stage, pool="mean")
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
