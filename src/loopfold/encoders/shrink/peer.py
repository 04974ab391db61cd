"""The transformers model that is the baseline for an encoder's speed."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.config.model import ModelConfig
from loopfold.encoders.shrink.timing import Forward
from loopfold.errors import first_line
from loopfold.files import read_json
from loopfold.models.folder import CONFIG

log = logging.getLogger(__name__)


class Peer(NamedTuple):
    name: str
    run: Forward


def transformers_peer(source: Path, config: ModelConfig, device: torch.device) -> Peer | None:
    """The checkpoint itself, or for a BERT that we saved, a BERT of its sizes. Else None."""
    ours = source.is_dir() and "format_version" in read_json(source / CONFIG)
    if not find_spec("transformers") or (ours and not _is_bert(config)):
        return None
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = _bert_like(config) if ours else _checkpoint(source, config)
    except Exception as error:  # transformers raises many kinds
        log.warning(
            "transformers cannot load %s (%s), so it is no baseline.", source, first_line(error)
        )
        return None
    model.to(device).eval()
    shortest = 2 * max(shape.stride for shape in config.shapes) + 1  # its Funnel fails below that

    def run(ids: Tensor, mask: Tensor | None, types: Tensor | None) -> object:
        if config.has_relative_attention and ids.shape[1] < shortest:
            ids, mask = F.pad(ids, (0, shortest - ids.shape[1])), None
        return model(input_ids=ids, attention_mask=mask)

    name = f"transformers' {type(model).__name__}"
    return Peer(f"{name} of the same sizes" if ours else name, run)


def _checkpoint(source: Path, config: ModelConfig) -> Any:
    import transformers

    theirs = transformers.AutoConfig.from_pretrained(source.as_posix())
    cls = getattr(transformers, (theirs.architectures or [""])[0], transformers.AutoModel)
    head = config.encoder and config.encoder.head
    if head and (head.pretrains or head.task == "choose"):  # these heads are not part of our timing
        cls = transformers.AutoModel
    return cls.from_pretrained(source.as_posix(), dtype=torch.float32)


def _is_bert(config: ModelConfig) -> bool:
    stage: Any = config.stages[0]
    dense = stage.attention.kind == "dense" and stage.feed_forward.kind == "mlp"
    flat = len(config.shapes) == 1 and config.shapes[0].stride == 1
    return dense and flat and config.init == "bert" and config.learned_positions


def _bert_like(config: ModelConfig) -> Any:
    import transformers

    stage: Any = config.stages[0]
    sizes: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "num_hidden_layers": config.shapes[0].blocks * config.shapes[0].loops,
        "num_attention_heads": stage.attention.heads,
        "intermediate_size": stage.feed_forward.hidden,
        "max_position_embeddings": config.context,
    }
    return transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)
