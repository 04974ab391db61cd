"""What transformers' families of encoders have in common: heads, summaries and old key names."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loopfold.config.encoder import MAX_LABELS, HeadKind
from loopfold.config.model import ModelConfig
from loopfold.errors import LoopfoldError, require, require_range
from loopfold.interop.families.bert import BERT_LIKE, Family, head_of, position_offset
from loopfold.interop.families.modernbert import MODERNBERT
from loopfold.interop.families.mpnet import MPNET
from loopfold.interop.foreign_config import ANY_MODEL, GENERATION, Keys, Settings
from loopfold.interop.sentence_models import LAYERS, SentenceFiles
from loopfold.interop.tokenizers import read_vocabulary
from loopfold.interop.weights import names_of, require_match
from loopfold.models.encoder import Encoder
from loopfold.models.stored import CONFIG

log = logging.getLogger(__name__)

FAMILIES = BERT_LIKE | {"modernbert": MODERNBERT, "mpnet": MPNET}
TYPES = tuple(FAMILIES)

_KEYS = ANY_MODEL.plus(
    Keys(
        honoured="id2label num_labels _num_labels problem_type sentence_transformers "
        "sbert_ce_default_activation_function",
        harmless=" ".join([GENERATION.harmless, *GENERATION.assumed]),
        required={"position_embedding_type": "absolute", "is_decoder": False, "is_causal": False},
    )
)
TASKS: dict[str, HeadKind | None] = {
    "Model": None,
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "tag",
    "ForQuestionAnswering": "answer",
    "ForMultipleChoice": "choose",
    "ForMaskedLM": "masked",
    "ForPreTraining": "masked",
}
_BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")
# Weights that a head may not use.
_SPARE: tuple[str, ...] = ("pooler.", "cls.seq_relationship.", "sop_classifier.")
_OLD_NAMES = {".gamma": ".weight", ".beta": ".bias"}
_TIED_WEIGHT = re.compile(
    r"((cls\.)?predictions\.decoder|lm_head(\.decoder)?|vocab_projector|decoder)\.weight"
)


def read_config(given: Settings, folder: Path) -> tuple[ModelConfig, str | None]:
    family, sentences = FAMILIES[given["model_type"]], SentenceFiles(folder)
    theirs = with_defaults(_KEYS.plus(family.keys).check(given, CONFIG))
    task = _task_of(theirs)
    # sentence-transformers keeps the name of the class that its model was pretrained as.
    task = None if task == "masked" and sentences.pools else task
    named = theirs.get("id2label", {})
    count = len(named) or theirs.get("num_labels", theirs.get("_num_labels", 2))
    require_range("num_labels", count, 1, MAX_LABELS)
    labels = tuple(str(named[str(i)]) if named else f"LABEL_{i}" for i in range(count))
    if task == "classify" and (count == 1 or theirs.get("problem_type") == "regression"):
        require(count == 1, "regression with several outputs is not supported")
        task = "regress"
    config = family.config(theirs, task and head_of(family, task, theirs, labels))
    assert config.encoder
    lower_case = sentences.transformer.get("do_lower_case", False)
    vocabulary = read_vocabulary(folder, given["model_type"], lower_case)
    length = sentences.transformer.get("max_seq_length") or vocabulary.max_length or config.context
    encoder = replace(
        sentences.applied(config.encoder, given, vocabulary.json),
        max_length=length if length < config.context else None,
    )
    return replace(config, encoder=encoder), vocabulary.json


def with_defaults(given: Settings) -> Settings:
    family = FAMILIES[given["model_type"]]
    theirs = {**family.defaults, "architectures": ["Model"]}
    theirs |= {key: value for key, value in given.items() if value not in (None, [])}
    return theirs | {usual: theirs[own] for usual, own in family.synonyms.items() if own in theirs}


def _task_of(theirs: Settings) -> HeadKind | None:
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


def read_weights(
    tensors: dict[str, Tensor], given: Settings, config: ModelConfig, name: object
) -> dict[str, Tensor]:
    theirs, family = with_defaults(given), FAMILIES[given["model_type"]]
    tensors = family.split(_standard_names(tensors, family, name), config)
    own = (name for name in names_of(Encoder, config) if not name.startswith(LAYERS))
    names = {ours: their_name(ours, family, config) for ours in own}
    unused = _SPARE
    if _task_of(theirs) == "masked" and config.encoder and not config.encoder.head:
        unused += tuple(family.heads["masked"].values())
    extra = sorted(key for key in set(tensors) - set(names.values()) if key.startswith(unused))
    found = set(tensors) - set(extra)
    require_match(names.values(), found, f"{name}, as a {theirs['architectures'][0]},")
    if extra:
        spare = dict.fromkeys(key.rpartition(".")[0] for key in extra)
        log.warning("%s: left out %s, which its head does not use.", name, " and ".join(spare))
    return {ours: _reshaped(ours, tensors[key], theirs) for ours, key in names.items()}


def _standard_names(tensors: dict[str, Tensor], family: Family, name: object) -> dict[str, Tensor]:
    """One name for each weight, whichever version saved it. Copies of tied weights must agree."""
    standard: dict[str, Tensor] = {}
    for given, tensor in tensors.items():
        key = re.sub(r"\.(gamma|beta)$", lambda end: _OLD_NAMES[end[0]], given)
        key = key.removeprefix(family.prefix).replace(".decoder.bias", ".bias")
        key = f"{family.inputs['embedding']}.weight" if _TIED_WEIGHT.fullmatch(key) else key
        # ALBERT's checkpoints have two output biases that differ. The decoder's is the one used.
        superseded = given.removesuffix(".bias") + ".decoder.bias" in tensors
        if key not in _BUFFERS and not superseded:
            first = standard.setdefault(key, tensor)
            require(
                first is tensor or torch.equal(first, tensor),
                f"{name} has two different copies of the tied weight {key}",
            )
    return standard


def their_name(ours: str, family: Family, config: ModelConfig) -> str:
    part, _, rest = ours.partition(".")
    prefix, names = "", family.inputs
    if ours.startswith("trunk.norm."):
        names = {"norm": family.final_norm}
    elif part == "trunk":
        _, stage, _, block, rest = rest.split(".", 4)
        prefix, names = family.layer(config, int(stage), int(block)), family.block
    elif part == "head":
        assert config.encoder and config.encoder.head
        task = config.encoder.head.task
        names = family.heads["classify" if task == "regress" else task]
        rest = rest if rest in names or rest != "bias" else "output.bias"
    module, _, kind = rest.rpartition(".")
    return prefix + (names.get(rest) or f"{names[module]}.{kind}")


def _reshaped(ours: str, tensor: Any, theirs: Settings) -> Tensor:
    if ours == "input.positions.weight":
        return tensor[position_offset(theirs) :]
    if ours.endswith("distance.weight"):
        return tensor.reshape(len(tensor), -1).T
    if ours.endswith(("other_type", "same_type")):
        return tensor[-1 if ours.endswith("same_type") else 0].flatten()
    return tensor.flatten() if ours.endswith("_bias") else tensor
