"""What transformers' families of encoders share: reading their heads, labels and weights."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loopfold.config.encoder import MAX_LABELS, Head, HeadKind
from loopfold.config.model import ModelConfig
from loopfold.errors import LoopfoldError, require, require_range
from loopfold.interop.foreign_config import (
    ANY_MODEL,
    GENERATION,
    ForeignConfig,
    Keys,
    our_activation,
)
from loopfold.interop.sentence_models import LAYERS, SentenceFiles
from loopfold.interop.tokenizers import read_tokenizer
from loopfold.interop.weights import Weights, names_of, require_match
from loopfold.models.encoder import Encoder
from loopfold.models.stored import CONFIG

log = logging.getLogger(__name__)

Names = dict[str, str]  # from our name for a module or weight to theirs

MULTI_LABEL = "multi_label_classification"
TASKS: dict[str, HeadKind | None] = {  # by the ending of the name of transformers' class
    "Model": None,
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "tag",
    "ForQuestionAnswering": "answer",
    "ForMultipleChoice": "choose",
    "ForMaskedLM": "masked",
    "ForPreTraining": "masked",
}
_KEYS = ANY_MODEL | Keys(
    honoured="id2label num_labels _num_labels problem_type sentence_transformers "
    "sbert_ce_default_activation_function",
    harmless=" ".join([GENERATION.harmless, *GENERATION.assumed]),
    required={"position_embedding_type": "absolute", "is_decoder": False, "is_causal": False},
)
_BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")
_MAY_BE_UNUSED: tuple[str, ...] = ("pooler.", "cls.seq_relationship.", "sop_classifier.")
_NORM_NAMES = {".gamma": ".weight", ".beta": ".bias"}  # of checkpoints from TensorFlow
_TIED_WEIGHT = re.compile(
    r"((cls\.)?predictions\.decoder|lm_head(\.decoder)?|vocab_projector|decoder)\.weight"
)


@dataclass(frozen=True)
class EncoderFamily:
    """How one family's config.json and weights correspond to ours."""

    prefix: str  # of the encoder's weights in a checkpoint that has a head
    keys: Keys  # of its config.json, besides those of any encoder
    defaults: ForeignConfig
    config: Callable[[ForeignConfig, Head | None], ModelConfig]
    inputs: Names
    layer: Callable[[ModelConfig, int, int], str]  # their prefix for a stage's block
    block: Names
    heads: dict[str, Names]  # by task; a head has a hidden layer if "hidden" is among its names
    activation: str = "tanh"  # in the hidden layer of a head for whole texts
    masked_activation: str | None = None  # in that of a masked head, if it is not the blocks'
    synonyms: Mapping[str, str] = field(default_factory=dict)  # from BERT's config keys to its own
    final_norm: str = ""
    # Where one of their tensors is several of ours, `split` takes it apart and `join` undoes that.
    split: Callable[[Weights, ModelConfig], Weights] = lambda tensors, config: tensors
    join: Callable[[Weights, ModelConfig], Weights] = lambda tensors, config: tensors

    def read_config(self, given: ForeignConfig, folder: Path) -> tuple[ModelConfig, str | None]:
        sentences = SentenceFiles(folder)
        theirs = self.with_defaults((_KEYS | self.keys).check(given, CONFIG))
        task = _task_of(theirs)
        if task == "masked" and sentences.pools:
            task = None  # an embedder keeps the name of the class that it was pretrained as
        named = theirs.get("id2label", {})
        count = len(named) or theirs.get("num_labels", theirs.get("_num_labels", 2))
        require_range("num_labels", count, 1, MAX_LABELS)
        labels = tuple(str(named[str(i)]) if named else f"LABEL_{i}" for i in range(count))
        if task == "classify" and (count == 1 or theirs.get("problem_type") == "regression"):
            require(count == 1, "regression with several outputs is not supported")
            task = "regress"
        config = self.config(theirs, task and self.head(task, theirs, labels))
        assert config.encoder
        lower_case = sentences.transformer.get("do_lower_case", False)
        tokenizer = read_tokenizer(folder, given["model_type"], lower_case)
        length = sentences.transformer.get("max_seq_length") or tokenizer.max_length
        encoder = replace(
            sentences.applied(config.encoder, given, tokenizer.json),
            max_length=length if length and length < config.context else None,
        )
        return replace(config, encoder=encoder), tokenizer.json

    def with_defaults(self, given: ForeignConfig) -> ForeignConfig:
        """Fills in the family's defaults, and repeats its own keys under BERT's names."""
        theirs = {**self.defaults, "architectures": ["Model"]}
        theirs |= {key: value for key, value in given.items() if value not in (None, [])}
        return theirs | {bert: theirs[own] for bert, own in self.synonyms.items() if own in theirs}

    def head(self, task: HeadKind, theirs: ForeignConfig, labels: tuple[str, ...]) -> Head:
        """Returns the config of the family's head for a task."""
        names = self.heads["classify" if task == "regress" else task]
        pretrains = task in ("masked", "replaced")
        rates = [theirs.get(name) for name in ("classifier_dropout", "classifier_dropout_prob")]
        if task in ("classify", "regress", "choose"):
            rates.append(theirs.get("seq_classif_dropout"))
        if task == "answer":
            rates.append(theirs.get("qa_dropout"))
        dropout = next((rate for rate in rates if rate is not None), theirs["hidden_dropout_prob"])
        activation: Any = self.activation
        if "classifier_activation" in theirs:
            activation = our_activation(theirs["classifier_activation"])
        elif pretrains:
            activation = self.masked_activation or our_activation(theirs["hidden_act"])
        return Head(
            task=task,
            labels=labels if task in ("classify", "tag") else (),
            activation=activation if "hidden" in names else None,
            dropout=0 if pretrains else dropout,
            multi_label=task == "classify" and theirs.get("problem_type") == MULTI_LABEL,
            norm="norm" in names and not pretrains,
        )

    def read_weights(
        self, tensors: Weights, given: ForeignConfig, config: ModelConfig, name: Path
    ) -> Weights:
        theirs = self.with_defaults(given)
        tensors = self.split(self._with_standard_names(tensors, name), config)
        own = (ours for ours in names_of(Encoder, config) if not ours.startswith(LAYERS))
        names = {ours: self.their_name(ours, config) for ours in own}
        optional = _MAY_BE_UNUSED
        if _task_of(theirs) == "masked" and config.encoder and not config.encoder.head:
            optional += tuple(self.heads["masked"].values())
        unused = {key for key in tensors.keys() - names.values() if key.startswith(optional)}
        who = f"{name}, as a {theirs['architectures'][0]},"
        require_match(names.values(), tensors.keys() - unused, who)
        if unused:
            modules = " and ".join(dict.fromkeys(key.rpartition(".")[0] for key in sorted(unused)))
            log.warning("%s: left out %s, which its head does not use.", name, modules)
        return {ours: _reshaped(ours, tensors[key], theirs) for ours, key in names.items()}

    def their_name(self, ours: str, config: ModelConfig) -> str:
        """Returns their name for one of our weights, without the family's prefix."""
        part, _, rest = ours.partition(".")
        prefix, names = "", self.inputs
        if ours.startswith("trunk.norm."):
            names = {"norm": self.final_norm}
        elif part == "trunk":
            _, stage, _, block, rest = rest.split(".", 4)
            prefix, names = self.layer(config, int(stage), int(block)), self.block
        elif part == "head":
            assert config.encoder and config.encoder.head
            task = config.encoder.head.task
            names = self.heads["classify" if task == "regress" else task]
            rest = rest if rest in names or rest != "bias" else "output.bias"
        module, _, kind = rest.rpartition(".")
        return prefix + (names.get(rest) or f"{names[module]}.{kind}")

    def _with_standard_names(self, tensors: Weights, name: Path) -> Weights:
        """Gives each weight one name, whichever version saved it. Tied copies must agree."""
        standard: Weights = {}
        for given, tensor in tensors.items():
            key = re.sub(r"\.(gamma|beta)$", lambda end: _NORM_NAMES[end[0]], given)
            key = key.removeprefix(self.prefix).replace(".decoder.bias", ".bias")
            key = f"{self.inputs['embedding']}.weight" if _TIED_WEIGHT.fullmatch(key) else key
            # ALBERT's checkpoints have two output biases that differ, and use the decoder's.
            superseded = given.removesuffix(".bias") + ".decoder.bias" in tensors
            if key not in _BUFFERS and not superseded:
                first = standard.setdefault(key, tensor)
                require(
                    first is tensor or torch.equal(first, tensor),
                    f"{name} has two different copies of the tied weight {key}",
                )
        return standard


def position_offset(theirs: ForeignConfig) -> int:
    """Returns the row of the first position. RoBERTa's and MPNet's begin after the padding id."""
    follows_padding = theirs["model_type"] in ("roberta", "xlm-roberta", "mpnet")
    return theirs["pad_token_id"] + 1 if follows_padding else 0


def _task_of(theirs: ForeignConfig) -> HeadKind | None:
    architecture = theirs["architectures"][0]
    ending = next((end for end in TASKS if architecture.endswith(end)), None)
    if ending is None or architecture.endswith("LMHeadModel"):
        raise LoopfoldError(
            f"{architecture} is not supported; its name must end in {', '.join(TASKS)}"
        )
    task = "replaced" if architecture == "FunnelForPreTraining" else TASKS[ending]
    require(
        task != "masked" or theirs.get("tie_word_embeddings", True),
        "a masked-token head that is not tied to the embeddings is not supported",
    )
    return task


def _reshaped(ours: str, tensor: Tensor, theirs: ForeignConfig) -> Tensor:
    """Drops unused positions, and flattens the axis for heads that Funnel's attention has."""
    if ours == "input.positions.weight":
        return tensor[position_offset(theirs) :]
    if ours.endswith("distance.weight"):
        return tensor.reshape(len(tensor), -1).T
    if ours.endswith(("other_type", "same_type")):
        return tensor[-1 if ours.endswith("same_type") else 0].flatten()
    return tensor.flatten() if ours.endswith("_bias") else tensor
