"""`loopfold.pipeline`: an encoder that is loaded once, and called on texts."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from loopfold.config.model import ModelConfig
from loopfold.config.records import Count, convert, from_plain
from loopfold.encoders.inputs import columns_of
from loopfold.encoders.pair_tokenizer import tokenizer_for
from loopfold.encoders.session import int8_session
from loopfold.encoders.tasks.examples import any_task, chunks, note_cuts
from loopfold.encoders.tasks.roles import ColumnOverrides
from loopfold.encoders.tasks.task import Answer, Example
from loopfold.errors import require
from loopfold.files import read_record

Run = Callable[[Sequence[Example]], list[list[np.ndarray]]]


def pipeline(
    model: str | os.PathLike[str],
    *,
    int8: bool | None = None,
    device: str = "auto",
    max_length: int | None = None,
    abstain: bool | None = None,
    threads: int | None = None,
) -> "Pipeline":
    """From a folder or a hub name. It runs the folder's int8 graph, if there is one."""
    folder, threads = convert(Path, model, "model"), convert(Count | None, threads, "threads")
    require(not int8 or device in ("auto", "cpu"), f"int8 runs on a CPU, and not on {device}")
    if session := int8_session(folder, int8 if device in ("auto", "cpu") else False, threads):
        config, tokenizer_json = _stored(folder)
        run: Run = session.run_examples
    else:
        require(threads is None, "threads is for int8; for float32, call torch.set_num_threads")
        config, tokenizer_json, run = _in_torch(folder, device)
    max_length = convert(Count | None, max_length, "max_length")
    return Pipeline(folder, config, tokenizer_json, run, max_length, abstain)


class Pipeline:
    """A call changes nothing in it, so threads may share one."""

    def __init__(
        self,
        folder: Path,
        config: ModelConfig,
        tokenizer_json: str,
        run: Run,
        max_length: int | None,
        abstain: bool | None,
    ) -> None:
        assert config.encoder
        self._head, self._run = config.encoder.task_head(abstain), run
        self.task = self._head.task if self._head else "embed"
        self.labels = self._head.labels if self._head else ()
        self._tokenizer = tokenizer_for(config, tokenizer_json, folder, max_length, self.task)

    def __call__(
        self, inputs: Any, *, text: str | Sequence[str] = (), choices: str | Sequence[str] = ()
    ) -> list[Answer]:
        """One result for each input. `text` and `choices` name the columns of a data frame."""
        named = {"text": text, "choices": choices}
        overrides = ColumnOverrides(**{k: convert(tuple[str, ...], v, k) for k, v in named.items()})
        if (columns := columns_of(inputs, self._head, overrides)) is None:
            return []
        task, answers, cut = any_task(columns, self._head, self._tokenizer), [], 0
        for examples in chunks(task, columns.file):
            for example, logits in zip(examples, self._run(examples), strict=True):
                require(
                    np.isfinite(logits[0]).all(),
                    f"the model's output for {example.row.place} is not finite",
                )
                answers.append(task.in_full(example, logits) | {"cut": example.cut})
                cut += example.cut
        note_cuts(cut, len(answers), self._tokenizer)
        return answers


def _stored(folder: Path) -> tuple[ModelConfig, str]:
    for name in ("config.json", "tokenizer.json"):
        require((folder / name).is_file(), f"{folder} has no {name}; copy it from shrink's --out")
    plain = read_record(folder / "config.json")
    require(plain.pop("model", None) == "encoder", f"{folder} holds no encoder")
    return from_plain(ModelConfig, plain), (folder / "tokenizer.json").read_text("utf-8-sig")


def _in_torch(folder: Path, device: str) -> tuple[ModelConfig, str, Run]:
    import torch

    from loopfold.encoders.tasks.running import run_examples
    from loopfold.interop.opening import as_kind, open_model, tokenizer_json_of
    from loopfold.models.encoder import Encoder

    model = as_kind(open_model(folder, device), Encoder, folder)

    @torch.no_grad()
    def run(examples: Sequence[Example]) -> list[list[np.ndarray]]:
        found = run_examples(model, examples, None)
        return [[logits.float().cpu().numpy() for logits in own] for own in found]

    return model.config, tokenizer_json_of(model, folder), run
