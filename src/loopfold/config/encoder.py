"""What makes a model an encoder: its folds, its input map and its head."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from loopfold.config.records import Between, Record, Share, Size, SizeOrZero
from loopfold.config.stage import Norm
from loopfold.errors import require, require_range

MAX_LABELS = 100_000
CLS_TYPE = 2  # the token type that relative attention counts as the same as any other

_OF_EMBEDDER = (
    *("summary", "more_summaries", "summary_layers", "unit_summary", "summary_width"),
    *("text_prefix", "prefix_tokens", "pools_prompt", "prompts", "similarity"),
)

TaskKind = Literal["classify", "regress", "tag", "answer", "choose"]
HeadKind = Literal[TaskKind, "masked", "replaced"]  # the last two are for pretraining
HeadActivation = Literal["tanh", "relu", "gelu", "gelu_tanh", "silu"]
# "sqrt" is the states' sum over the square root of their number, and in "weighted" the nth token
# counts n times.
Summary = Literal["first", "mean", "max", "sqrt", "weighted", "last"]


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
class SummaryLayer(Record):
    """A step from an embedder's summary to its embedding. Only a dense one has settings."""

    kind: Literal["dense", "norm", "unit"] = "dense"  # a layer norm, or scaling to length 1
    width: Size | None = None  # that of its input, unless given
    bias: bool = False
    activation: Literal[HeadActivation, "sigmoid"] | None = None
    residual: bool = False  # its input is added, through a linear map if the widths differ

    def check(self) -> None:
        has_settings = self.width or self.bias or self.activation or self.residual
        require(self.kind == "dense" or not has_settings, f"a {self.kind} layer has no settings")

    def parameters(self, inputs: int) -> int:
        if self.kind != "dense":
            return 2 * inputs if self.kind == "norm" else 0
        outputs = self.width or inputs
        matrices = 2 if self.residual and outputs != inputs else 1
        return (matrices * inputs + self.bias) * outputs


@dataclass(frozen=True, kw_only=True)
class NamedPrompt(Record):
    name: str
    text: str


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(Record):
    head: Head | None = None
    separate_cls: bool = True  # no fold pools the first token
    query_only: bool = True  # the block after a pool still reads the unpooled states
    # "any" pools padding too, as Funnel's authors do. An imported Funnel has "all", which gives
    # what transformers gives for each row alone, and so equals "ignore".
    padding: Literal["ignore", "any", "all"] = "ignore"
    truncate: bool = False  # a pool drops a row's last states, to make up for the separate first
    # The decoder's skip leaves a first stage in the aabbcc order after as many visits as that has
    # blocks, as in transformers' Funnel, and not at its end.
    early_skip: bool = False
    embed_width: Size | None = None  # if given, embeddings are projected from it to the width
    token_types: SizeOrZero = 0  # rows of a learned table
    embed_norm: Norm | None = None
    embed_dropout: Share = 0.0
    summary: Summary = "first"  # how the states make `pooled`
    more_summaries: tuple[Summary, ...] = ()  # these are joined to it
    summary_layers: tuple[SummaryLayer, ...] = ()  # it then goes through these
    unit_summary: bool = False
    summary_width: Size | None = None  # if given, `pooled` is then cut to so many numbers
    text_prefix: str | None = None  # goes before each text that is embedded
    prefix_tokens: SizeOrZero = 0  # with `pools_prompt` off, the first tokens that no summary reads
    pools_prompt: bool = True
    # These two are kept for sentence-transformers, whose callers choose a prompt by its name.
    prompts: tuple[NamedPrompt, ...] = ()
    similarity: Literal["cosine", "dot", "euclidean", "manhattan"] = "cosine"
    max_length: Size | None = None  # at which texts are cut; the context, unless given

    def check(self) -> None:
        require(self.separate_cls or not self.truncate, "truncate needs separate_cls")
        for name in ("summary_width", "more_summaries", "summary_layers"):
            require(
                not (getattr(self, name) and self.head and not self.head.per_token),
                f"a head for whole texts reads the whole summary, so it takes no {name}",
            )
        require(
            not (self.pools_prompt and self.prefix_tokens), "prefix_tokens needs pools_prompt off"
        )

    def summary_widths(self, width: int) -> list[int]:
        """The width of the summary of states so wide, and then after each of its layers."""
        widths = [width * (1 + len(self.more_summaries))]
        for layer in self.summary_layers:
            widths.append(layer.width or widths[-1])
        return widths

    @property
    def summarises_first_only(self) -> bool:
        return self.summary == "first" and self.pools_prompt and not self.more_summaries

    @property
    def reads_padding(self) -> bool:
        return self.padding == "any"

    @property
    def pools_each_token_once(self) -> bool:
        return not (self.truncate or self.reads_padding)

    @property
    def reads_first_only(self) -> bool:
        return self.head is not None and not self.head.per_token and self.summarises_first_only

    def task_head(self, abstains: bool | None = None) -> Head | None:
        """None if it only embeds. `abstains` overrules the head's own setting."""
        head = self.head
        if abstains is not None:
            require(head and head.task == "answer", "--abstain is for models that answer questions")
            head = head and replace(head, abstains=abstains)
        return None if head is None or head.pretrains else head

    def without_task(self) -> "EncoderConfig":
        """Without the head, or whatever else makes its embeddings."""
        usual = EncoderConfig()
        return replace(self, head=None, **{name: getattr(usual, name) for name in _OF_EMBEDDER})

    def states(self, tokens: int, stride: int) -> int:
        """How many states a row has at a stride."""
        if self.truncate:
            return max(-(-tokens // stride), min(tokens, 2))
        apart = int(self.separate_cls)
        return apart + math.ceil((tokens - apart) / stride)
