"""A language model behind the interface of lm-evaluation-harness.

lm-evaluation-harness's tasks and metrics, on its own data or on that of a local folder.
"""

import logging
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import lm_eval.tasks
from lm_eval.evaluator import evaluate

from loopfold.config.sampling import Sampling
from loopfold.config.schedule import LoopsOrAuto, depth_of
from loopfold.data.text.tokenizer import Tokenizer
from loopfold.errors import LoopfoldError, first_line, require, require_extra, suggest
from loopfold.interop.foreign_config import GENERATION
from loopfold.language.streaming import continue_texts, special_tokens_in
from loopfold.language.zero_shot.likelihoods import Pair, log_likelihoods
from loopfold.language.zero_shot.local import TASKS, Item, read_task
from loopfold.models.language import LanguageModel
from loopfold.progress import progress

require_extra("lm-eval", "HarnessLM", "lm_eval")

from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs  # noqa: E402
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window  # noqa: E402

BATCH_SIZE = 16  # in generation
DEFAULT_NEW_TOKENS, DEFAULT_TOP_K = 256, 50  # the harness's, and transformers'

_HONOURED = "until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"


class HarnessLM(TemplateLM):
    def __init__(
        self,
        model: LanguageModel,
        loops: LoopsOrAuto = None,
        threshold: float | None = None,
        quiet: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(model, LanguageModel) or model.tokenizer_json is None:
            raise LoopfoldError("give a language model with a tokenizer, as from loopfold.load")
        self.model, self.quiet = model, quiet
        self._depth = depth_of(model.config, loops, threshold)
        end = model.config.end_token
        self._text = Tokenizer.from_json(model.tokenizer_json, "its tokenizer", end)

    @property
    def eot_token_id(self) -> int:
        end = self.model.config.end_token
        return self._text.end if end is None else end

    @property
    def prefix_token_id(self) -> int:
        known = self.model.config.prefix_token, self.model.config.start_token
        return next((token for token in known if token is not None), self.eot_token_id)

    def tok_encode(
        self,
        string: str,
        add_special_tokens: bool | None = None,
        left_truncate_len: int | None = None,
        **others: Any,
    ) -> list[int]:
        require(not others, f"tok_encode does not take {', '.join(others)}")
        start = None if add_special_tokens is False else self.model.config.start_token
        return self._text.encode_prompt(string, start)[-(left_truncate_len or 0) :]

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> Any:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _encode_pair(self, context: str, continuation: str) -> Pair:
        """A token that spans both texts is scored with the continuation.

        The harness would count it as context, and leave "d" after "like" no token to score.
        """
        # Spaces at the end of the context belong to the continuation, as in the harness.
        alone, whole = self.tok_encode(context.rstrip()), self.tok_encode(context + continuation)
        pairs = enumerate(zip(alone, whole, strict=False))
        shared = next((at for at, (a, b) in pairs if a != b), min(len(alone), len(whole)))
        return whole[:shared], whole[shared:]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        scores = self._score([(ids or [self.prefix_token_id], more) for _, ids, more in requests])
        for (texts, *_rest), score in zip(requests, scores, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, score)
        return scores

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        limit, prefix = self.model.config.context, self.prefix_token_id
        texts = [
            list(get_rolling_token_windows(self.tok_encode(request.args[0]), prefix, limit, 1))
            for request in requests
        ]
        scores = iter(self._score([make_disjoint_window(w) for text in texts for w in text]))
        sums = [sum(next(scores)[0] for _ in text) for text in texts]
        for request, total in zip(requests, sums, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return sums

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        alike: dict[tuple[Sampling, tuple[str, ...]], list[int]] = {}
        for number, request in enumerate(requests):
            alike.setdefault(self._settings(request.args[1]), []).append(number)
        prompts = [self.tok_encode(one.args[0]) or [self.prefix_token_id] for one in requests]
        texts: dict[int, str] = {}
        with progress("generating", self.quiet) as report:
            for (sampling, stops), numbers in alike.items():
                special = special_tokens_in(stops, self._text)
                for first in range(0, len(numbers), BATCH_SIZE):
                    some = numbers[first : first + BATCH_SIZE]
                    room = self.model.config.context - sampling.max_new_tokens
                    # The harness refuses so many new tokens. Here the context slides instead.
                    batch = [prompts[number][-max(0, room) :] for number in some]
                    decode = self._text.decode
                    made = continue_texts(
                        self.model, decode, batch, sampling, self._depth, stops, special=special
                    )
                    texts.update(zip(some, made, strict=True))
                    report(len(texts) / len(requests), "")
        for number, request in enumerate(requests):
            self.cache_hook.add_partial("generate_until", request.args, texts[number])
        return [texts[number] for number in range(len(requests))]

    def _score(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        with progress("scoring", self.quiet) as report:
            return log_likelihoods(self.model, pairs, self._depth, report)

    def _settings(self, given: dict[str, Any]) -> tuple[Sampling, tuple[str, ...]]:
        asked: Any = normalize_gen_kwargs(given, DEFAULT_NEW_TOKENS)
        for name, value in asked.items():
            require(
                name in _HONOURED or value in (None, GENERATION.assumed.get(name)),
                f"the generation argument {name} is not supported; use {', '.join(_HONOURED)}",
            )
        stops = tuple(filter(None, asked["until"]))
        sampling = Sampling(
            max_new_tokens=asked["max_gen_toks"],
            temperature=float(asked.get("temperature", 1)) if asked["do_sample"] else 0.0,
            top_k=asked.get("top_k", DEFAULT_TOP_K) or None,
            top_p=asked.get("top_p", 1.0),
            stop_tokens=tuple(self._text.unseen(stops)),
        )
        return sampling, stops


THEIRS, OURS = Path(lm_eval.tasks.__file__).parent, Path(__file__).parent / "task_files"
_NAMES = {"lambada": "lambada_openai"}
_FOLDERS = [OURS, *(THEIRS / name for name in ("lambada", "blimp", "hellaswag", "piqa", "arc"))]


class Scores(NamedTuple):
    items: int
    metrics: dict[str, float]  # with subtasks: the harness's aggregate, or else their mean


def load_tasks(
    names: Sequence[str], folder: Path | None, encoding: str | None = None
) -> dict[str, dict[str, Any]]:
    """For each name, the harness's `tasks` and `groups` that it stands for."""
    others = [name for name in names if name not in TASKS]
    if folder and others:
        name = others[0]
        raise LoopfoldError(f"unknown task {name!r} for a local folder; {suggest(name, TASKS)}")
    items = {name: read_task(folder, name, encoding) for name in names} if folder else {}
    with _hushed():
        # Listing all its thousands of tasks takes many seconds.
        paths: Any = [OURS] if others else _FOLDERS
        manager = lm_eval.tasks.TaskManager(include_path=paths, include_defaults=bool(others))
        for name in others:
            require(
                name in manager.all_tasks,
                f"unknown task {name!r}; {suggest(name, TASKS)}, or give a task of the harness",
            )
        return {name: _load(manager, name, items.get(name)) for name in names}


def _load(manager: Any, name: str, parts: dict[str, list[Item]] | None) -> dict[str, Any]:
    own = _NAMES.get(name, name)
    if parts is None:
        wanted = [task for task in manager.all_subtasks if task.startswith("cbt_")]
        try:
            return manager.load(wanted if name == "cbt" else [own])
        except Exception as error:  # from the hub, the network or the task's own code
            remedy = (
                "; check the network, or give a local folder in --data" if name in TASKS else ""
            )
            raise LoopfoldError(f"cannot load {name} ({first_line(error)}){remedy}") from None
    members = []
    for part, items in parts.items():
        task = f"{own}_{part}" if part else own
        require(task in manager.all_subtasks, f"{name} has no part called {part!r:.60}")
        members.append({"task": task, **_from_items(items)})
    return manager.load([{"group": f"local_{name}", "task": members}])


def _from_items(items: list[Item]) -> dict[str, Any]:
    """What to change in a task's config so that it scores these."""
    changes: Any = {"training_split": None, "validation_split": None, "test_split": "test"}
    changes["custom_dataset"] = lambda **_: {"test": datasets.Dataset.from_list(items)}
    return changes | ({"process_docs": None} if "query" in items[0] else {})


def score_tasks(model: Any, loaded: Any, limit: int | None) -> Scores:
    """`model` is any of the harness's. It scores the first `limit` items of each task."""
    with _hushed():
        done: Any = evaluate(model, loaded, limit, bootstrap_iters=0, log_samples=False)
    tasks, inner = loaded["tasks"], {one for own in loaded["group_map"].values() for one in own}
    summed = [
        name
        for name, group in loaded["groups"].items()
        if name not in inner and group.aggregate_metric_list
    ]
    values: dict[str, list[float]] = {}
    for task in summed or tasks:
        for key, value in done["results"][task].items():
            if "," in key and "_stderr" not in key and isinstance(value, int | float):
                values.setdefault(key.removesuffix(",none"), []).append(value)
    items = sum(done["n-samples"][task]["effective"] for task in tasks)
    return Scores(items, {name: statistics.fmean(found) for name, found in values.items()})


@contextmanager
def _hushed() -> Iterator[None]:
    """Silences the harness's advice about its own command, and its bar for every subtask."""
    log, bars = logging.getLogger("lm_eval"), lm_eval.api.task.tqdm
    level = log.level
    log.setLevel(logging.ERROR)
    lm_eval.api.task.tqdm = lambda items, **_: items
    try:
        yield
    finally:
        log.setLevel(level)
        lm_eval.api.task.tqdm = bars
