"""The configs of an encoder's folds, embeddings, pooled output and task head."""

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
Summary = Literal["first", "mean", "max", "sqrt", "weighted", "last"]


@dataclass(frozen=True, kw_only=True)
class Head(Record):
    """The output layer of an encoder, for one task.

    Attributes:
        task: "classify", "regress", "tag", "answer" or "choose", or for pretraining "masked" or
            "replaced".
        labels: The names of the classes or tags.
        activation: That of a hidden layer. With None there is no hidden layer.
        dropout: Dropout before the last layer.
        texts: 1 for single texts or 2 for pairs, if it is known.
        mean, deviation: A regression predicts mean + deviation × the last layer's output.
        score_activation: What turns that number into the predicted score, if anything.
        abstains: Whether a question may have no answer.
        multi_label: Whether a text may have any number of the classes.
        norm: Whether a layer norm follows the hidden layer, as it always does for masked tokens.
    """

    task: HeadKind
    labels: tuple[str, ...] = ()
    activation: HeadActivation | None = None
    dropout: Share = 0.0
    texts: Annotated[int, Between(1, 2)] | None = None
    mean: Annotated[float, Between(-1e30, 1e30)] = 0.0
    deviation: Annotated[float, Between(1e-30, 1e30)] = 1.0
    score_activation: Literal["sigmoid", "tanh"] | None = None
    abstains: bool = False
    multi_label: bool = False
    norm: bool = False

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
        """Returns the width of the last layer."""
        return {"masked": vocab_size, "answer": 2}.get(self.task, len(self.labels) or 1)


@dataclass(frozen=True, kw_only=True)
class SummaryLayer(Record):
    """A layer between an embedder's pooled states and its embedding. Only "dense" takes fields."""

    kind: Literal["dense", "norm", "unit"] = "dense"  # a layer norm, or scaling to length 1
    width: Size | None = None  # that of its input, unless given
    bias: bool = False
    activation: Literal[HeadActivation, "sigmoid"] | None = None
    residual: bool = False  # its input is added, through a linear map if the widths differ

    def check(self) -> None:
        has_fields = self.width or self.bias or self.activation or self.residual
        require(self.kind == "dense" or not has_fields, f"a {self.kind} layer has no settings")

    def parameters(self, inputs: int) -> int:
        if self.kind != "dense":
            return 2 * inputs if self.kind == "norm" else 0
        outputs = self.width or inputs
        matrices = 2 if self.residual and outputs != inputs else 1
        return (matrices * inputs + self.bias) * outputs


@dataclass(frozen=True, kw_only=True)
class NamedPrompt(Record):
    """A prefix for texts, which callers of sentence-transformers choose by its name."""

    name: str
    text: str


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(Record):
    """Makes a model an encoder, in which every token sees the whole text.

    The summary is the one vector for a whole text, which the model returns as `pooled`.

    Attributes:
        head: The `Head` for a task. Without one, the model only embeds.
        separate_cls: Whether folds leave the first token unpooled.
        query_only: Whether the block after a pool still takes keys from the unpooled states.
        padding: "ignore" pools no padding, and "any" does, as Funnel's authors do. An imported
            Funnel has "all", which is what transformers gives for a row alone and equals "ignore".
        truncate: Whether a pool drops a row's last states, to make up for the separate first.
        early_skip: Whether the decoder's skip leaves a first stage in the aabbcc order after as
            many visits as it has blocks, as in transformers' Funnel, and not at its end.
        embed_width: If given, embeddings have this width and are projected to the model's.
        token_types: The rows of a learned table of token types.
        embed_norm: A `Norm` of the embeddings.
        embed_dropout: Dropout on the embeddings.
        summary: How the states are pooled: "first", "last", "mean", "max", "sqrt" (their sum over
            the square root of their number) or "weighted" (the nth token counts n times).
        more_summaries: Further such poolings, which are concatenated to it.
        summary_layers: The layers that the summary then goes through, as dicts.
        unit_summary: Whether the summary is scaled to length 1.
        summary_width: If given, the summary is cut to so many numbers.
        text_prefix: What goes before each text that is embedded.
        prefix_tokens: With `pools_prompt` off, how many first tokens the summary leaves out.
        pools_prompt: Whether the summary includes the prefix.
        prompts: Prefixes by name, which are kept for sentence-transformers.
        similarity: How embeddings are compared, which is kept for sentence-transformers too.
        max_length: The number of tokens at which texts are cut. By default the context.
    """

    head: Head | None = None
    separate_cls: bool = True
    query_only: bool = True
    padding: Literal["ignore", "any", "all"] = "ignore"
    truncate: bool = False
    early_skip: bool = False
    embed_width: Size | None = None
    token_types: SizeOrZero = 0
    embed_norm: Norm | None = None
    embed_dropout: Share = 0.0
    summary: Summary = "first"
    more_summaries: tuple[Summary, ...] = ()
    summary_layers: tuple[SummaryLayer, ...] = ()
    unit_summary: bool = False
    summary_width: Size | None = None
    text_prefix: str | None = None
    prefix_tokens: SizeOrZero = 0
    pools_prompt: bool = True
    prompts: tuple[NamedPrompt, ...] = ()
    similarity: Literal["cosine", "dot", "euclidean", "manhattan"] = "cosine"
    max_length: Size | None = None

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
        """Returns the summary's width before its layers, and then after each."""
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
        """Whether the head reads only the first token's state."""
        return self.head is not None and not self.head.per_token and self.summarises_first_only

    def task_head(self, abstains: bool | None = None) -> Head | None:
        """Returns the head, or None if the model only embeds. `abstains` overrides the head's."""
        head = self.head
        if abstains is not None:
            require(head and head.task == "answer", "--abstain is for models that answer questions")
            head = head and replace(head, abstains=abstains)
        return None if head is None or head.pretrains else head

    def without_task(self) -> "EncoderConfig":
        """Returns the config without its head, and with the default summary."""
        usual = EncoderConfig()
        return replace(self, head=None, **{name: getattr(usual, name) for name in _OF_EMBEDDER})

    def states(self, tokens: int, stride: int) -> int:
        """Returns how many states a row of so many tokens has at a stride."""
        if self.truncate:
            return max(-(-tokens // stride), min(tokens, 2))
        apart = int(self.separate_cls)
        return apart + math.ceil((tokens - apart) / stride)
