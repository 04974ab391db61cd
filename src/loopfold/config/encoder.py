"""What makes a model an encoder: its folds, its input map and its head."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from loopfold.config.records import Between, Record, Share, Size, SizeOrZero
from loopfold.config.stage import Norm
from loopfold.errors import require, require_range

MAX_LABELS = 100_000
CLS_TYPE = 2  # the token type that relative attention counts as the same as any other

TaskKind = Literal["classify", "regress", "tag", "answer", "choose"]
HeadKind = Literal[TaskKind, "masked", "replaced"]  # the last two are for pretraining
HeadActivation = Literal["tanh", "relu", "gelu", "gelu_tanh", "silu"]


@dataclass(frozen=True, kw_only=True)
class Head(Record):
    task: HeadKind
    labels: tuple[str, ...] = ()  # of classes or tags
    activation: HeadActivation | None = None  # of a hidden layer, if there is one
    dropout: Share = 0.0
    texts: Annotated[int, Between(1, 2)] | None = None  # 1, or 2 for a pair, if it is known
    # A regression's output is mean + deviation × the last layer's.
    mean: Annotated[float, Between(-1e30, 1e30)] = 0.0
    deviation: Annotated[float, Between(1e-30, 1e30)] = 1.0
    score_activation: Literal["sigmoid", "tanh"] | None = None  # from that output to a prediction
    abstains: bool = False  # a question may have no answer
    multi_label: bool = False  # a text may have any number of the classes
    norm: bool = False  # a layer norm follows the hidden layer, as it always does for masked tokens

    def check(self) -> None:
        require(
            self.task == "regress" or not self.score_activation, "only a score has an activation"
        )
        require(self.task == "classify" or not self.multi_label, "only classes can be multi_label")
        require(self.activation or not self.norm, "a head's norm needs a hidden layer's activation")
        labelled = self.task in ("classify", "tag")
        require(labelled or not self.labels, f"the task {self.task} takes no labels")
        require_range("the number of labels", len(self.labels), 2 if labelled else 0, MAX_LABELS)

    @property
    def per_token(self) -> bool:
        return self.task not in ("classify", "regress", "choose")

    @property
    def pretrains(self) -> bool:
        return self.task in ("masked", "replaced")

    def outputs(self, vocab_size: int) -> int:
        return {"masked": vocab_size, "answer": 2}.get(self.task, len(self.labels) or 1)


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(Record):
    head: Head | None = None
    separate_cls: bool = True  # no fold pools the first token
    query_only: bool = True  # the block after a pool still reads the unpooled states
    padding: Literal["ignore", "any", "all"] = "ignore"  # the last two pool padding states too
    truncate: bool = False  # a pool drops the last slots, to make up for the separate first
    embed_width: Size | None = None  # if given, embeddings are projected from it to the width
    token_types: SizeOrZero = 0  # rows of a learned table
    embed_norm: Norm | None = None
    embed_dropout: Share = 0.0
    # How the states make `pooled`. "sqrt" is their sum over the square root of their number.
    summary: Literal["first", "mean", "max", "sqrt"] = "first"
    unit_summary: bool = False
    summary_width: Size | None = None  # if given, `pooled` is then cut to so many numbers
    text_prefix: str | None = None  # goes before each text that is embedded
    max_length: Size | None = None  # at which texts are cut; the context, unless given

    def check(self) -> None:
        require(self.separate_cls or not self.truncate, "truncate needs separate_cls")
        require(
            not (self.summary_width and self.head and not self.head.per_token),
            "a head for whole texts reads the whole summary, so it takes no summary_width",
        )

    @property
    def reads_padding(self) -> bool:
        return self.truncate or self.padding != "ignore"

    @property
    def reads_first_only(self) -> bool:
        return self.head is not None and not self.head.per_token and self.summary == "first"

    def task_head(self, abstains: bool | None = None) -> Head | None:
        """None if it only embeds. `abstains` overrules the head's own setting."""
        head = self.head
        if abstains is not None:
            require(head and head.task == "answer", "--abstain is for models that answer questions")
            head = head and replace(head, abstains=abstains)
        return None if head is None or head.pretrains else head

    def without_task(self) -> "EncoderConfig":
        """Without the head, or whatever else makes its embeddings."""
        plain: dict[str, Any] = dict.fromkeys(["head", "summary_width", "text_prefix"])
        return replace(self, summary="first", unit_summary=False, **plain)

    def states(self, tokens: int, stride: int) -> int:
        """How many states a row has at a stride."""
        if self.truncate:
            return max(-(-tokens // stride), min(tokens, 2))
        apart = int(self.separate_cls)
        return apart + math.ceil((tokens - apart) / stride)
