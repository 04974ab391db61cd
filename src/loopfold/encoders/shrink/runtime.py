"""Runs and times encoders as they will be deployed, and times transformers as their baseline."""

import copy
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.config.model import ModelConfig
from loopfold.data.tables.rows import Row
from loopfold.encoders.int8_graph import GRAPH, SOURCE, Int8Graph, mark_source
from loopfold.encoders.shrink.texts import first_rows
from loopfold.encoders.tasks.inference import Inputs, Runnable, batches, outputs
from loopfold.encoders.tasks.task import ROWS_AT_ONCE, Task, pieces_of
from loopfold.errors import first_line
from loopfold.files import read_json
from loopfold.folders import staged
from loopfold.interop.export.onnx import MODULES, write_int8
from loopfold.models.encoder import Encoder
from loopfold.models.folder import write_files
from loopfold.models.stored import CONFIG

log = logging.getLogger(__name__)

Forward = Callable[[Tensor, Tensor | None, Tensor | None], object]  # of ids, mask and types

MAX_TURNS, MAX_BATCHES = 96, 24


class Stopwatch:
    """Times forward passes on the batches that `predict` would make of the first rows."""

    def __init__(self, task: Task, rows: list[Row], device: torch.device) -> None:
        pieces = pieces_of(task.examples(first_rows(task, rows, ROWS_AT_ONCE)))
        self.batches = [inputs for _, inputs in batches(pieces, device, training=False)]
        self.lengths, self.device = [len(piece.ids) for piece in pieces], device

    @torch.no_grad()
    def race(self, runs: Mapping[object, Forward], seconds: float) -> dict[object, float]:
        """Returns each run's seconds per token. The runs take turns, so drift affects all alike.

        Batches are sampled in proportion to their tokens, for `seconds` or at most MAX_TURNS turns.
        """
        deadline = time.monotonic() + seconds
        sizes = torch.tensor([batch[0].numel() for batch in self.batches])
        ends = sizes.cumsum(0) / sizes.sum()
        for run in runs.values():  # warm-up
            run(self.batches[0][0][:1, :16], None, None)
        times: dict[int, dict[object, list[float]]] = {}
        for turn in range(MAX_TURNS):
            place = (0.5 + turn % MAX_BATCHES * 0.618034) % 1  # golden-ratio steps spread evenly
            number = int(torch.searchsorted(ends, place))
            for name, run in runs.items():
                own = times.setdefault(number, {}).setdefault(name, [])
                own.append(self._time(run, self.batches[number]) / int(sizes[number]))
            if turn and time.monotonic() > deadline:
                break
        turns = sum(len(own[name]) for own in times.values())
        return {
            name: sum(statistics.median(own[name]) * len(own[name]) for own in times.values())
            / turns
            for name in runs
        }

    def _time(self, run: Forward, batch: Inputs) -> float:
        began = time.perf_counter()
        run(*batch)
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter() - began


class Peer(NamedTuple):
    """The transformers model that an encoder's speed is compared with."""

    name: str
    run: Forward


def transformers_peer(source: Path, config: ModelConfig, device: torch.device) -> Peer | None:
    """Loads the checkpoint in transformers, or for a BERT that we saved, one of its sizes."""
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


class Shipped:
    """Holds a model in the form that it will be saved in: in float32, or with an int8 graph."""

    def __init__(self, model: Encoder, int8: bool = False) -> None:
        self.model, self.graph = model, None
        if int8:
            with tempfile.TemporaryDirectory() as scratch:
                write_int8(_on_cpu(model), Path(scratch, GRAPH))
                self.graph = Path(scratch, GRAPH).read_bytes()

    @cached_property
    def run(self) -> Runnable:
        return Int8Graph(self.graph, torch.get_num_threads()) if self.graph else self.model

    def save(self, folder: Path) -> None:
        """Replaces the folder's model and graph together. The caller must hold the lock."""
        with staged(folder, stale=(GRAPH, SOURCE)) as scratch:
            write_files(self.model, self.model.state_dict(), scratch)
            if self.graph:
                (scratch / GRAPH).write_bytes(self.graph)
                mark_source(scratch)


class Runtime:
    """Puts models in the form that they will ship in. `teacher` is the original, from `source`."""

    def __init__(self, teacher: Encoder, source: Path | None, int8: bool) -> None:
        self.teacher, self.source, self.int8 = teacher, source, int8
        self.device = torch.device("cpu") if int8 else teacher.device

    def shipped(self, model: Encoder) -> Shipped:
        return self._original if model is self.teacher else Shipped(model, self.int8)

    @cached_property
    def _original(self) -> Shipped:
        return Shipped(self.teacher, self.int8)

    @cached_property
    def rival(self) -> Shipped | None:
        """Returns the original in int8, which is what a user could have without shrinking."""
        if self.int8:
            return self._original
        if self.device.type != "cpu" or not all(map(find_spec, MODULES)):
            return None
        try:
            return Shipped(self.teacher, int8=True)
        except Exception as error:  # the exporter raises many kinds
            log.warning("The original has no int8 form to compare with: %s", first_line(error))
            return None

    @cached_property
    def peer(self) -> Peer | None:
        if self.source is None:
            return None
        return transformers_peer(self.source, self.teacher.config, self.device)

    def speedups(
        self, stopwatch: Stopwatch, models: Sequence[Shipped], seconds: float
    ) -> list[float]:
        """Returns each model's speed over transformers, or else over the original in float32."""
        runs: dict[object, Forward] = {one.run: self._forward(one.run) for one in models}
        baseline = self.peer or self.teacher
        runs[baseline] = self.peer.run if self.peer else self._forward(self.teacher)
        times = stopwatch.race(runs, seconds)
        return [times[baseline] / times[one.run] for one in models]

    def _forward(self, model: Runnable) -> Forward:
        if isinstance(model, Int8Graph):
            return model
        return partial(outputs, _on_cpu(model) if self.int8 else model)


def _on_cpu(model: Encoder) -> Encoder:
    return model if model.device.type == "cpu" else copy.deepcopy(model).cpu()
