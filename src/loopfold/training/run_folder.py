"""A run folder: a model folder plus run.json, metrics.jsonl, checkpoints/ and its report."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from loopfold.config.options import ModelSource
from loopfold.config.recipe import Budget
from loopfold.config.records import convert, differences
from loopfold.errors import require
from loopfold.files import read_record, remove_partials, write_record, writing
from loopfold.folders import LOCK, METRICS, PROBE, exclusive, settle
from loopfold.models.migrate import migrate_fingerprints, migrate_position, migrate_run
from loopfold.models.stored import CONFIG, LOADED, TOKENIZER, WEIGHTS
from loopfold.training.checkpoints import Checkpoints, LocalCopy
from loopfold.training.distributed.group import world

RECORD, CHECKPOINTS = "run.json", "checkpoints"
REPORT, BOARD, STUDY = "report.html", "tensorboard", "study.json"
LADDER = "ladder.json"
SEEN_WITHIN = 70  # seconds; NFS remembers for up to 60 that a file was absent

# What must be the same for a run to resume. run.json holds it as its "settings".
Identity = dict[str, Any]

# The types of the entries of run.json, by their paths. An entry's parent may be absent.
_ENTRIES = {
    "settings": dict,
    "settings.model": dict | None,
    "settings.recipe": dict | None,
    "result": dict | None,
    "result.steps": int,
    "result.seconds": float,
    "result.budget": dict | None,
    "result.budget.steps": int,
    "result.budget.seconds": float,
    "rest": dict | None,
    "rest.position": dict,
    **dict.fromkeys(("command", "store"), str | None),
    **dict.fromkeys(("stores", "sources", "held_out"), tuple[str, ...] | None),
}


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the folder's lock within the block. Rank 0 takes it for all ranks."""
    with ExitStack() as stack:
        world().on_rank_zero(lambda: stack.enter_context(exclusive(folder)))
        require_seen(folder / LOCK)
        yield


def require_seen(path: Path) -> None:
    """Waits until every host sees a file that rank 0 has written."""

    def wait() -> None:
        deadline = time.monotonic() + SEEN_WITHIN
        while not path.exists():
            require(
                time.monotonic() < deadline,
                f"not every host sees {path.parent}; put --out on a file system that they share",
            )
            time.sleep(1)

    world().on_every_rank(wait)


def require_no_model(folder: Path) -> None:
    """Refuses a folder that holds a model, a run or a study, which would be overwritten."""
    settle(folder)
    for name in (CONFIG, WEIGHTS, *LOADED, METRICS, CHECKPOINTS, REPORT, STUDY, LADDER):
        path = folder / name
        require(
            not path.exists() or (name == METRICS and not path.stat().st_size),
            f"{folder} already has a {name}, which would be overwritten; use another --out",
        )


def require_unchanged(stored: Identity, identity: Identity, holder: str) -> None:
    """Refuses, by name, whatever differs between a stored identity and the present one."""
    stored = migrate_fingerprints(stored, identity)
    changes = [
        f"{name} (its content differs)"
        if name.rpartition(".")[2] in ("data", "valid", "test", "source") or name == "init"
        else f"{name} ({old!r:.40} then, {new!r:.40} now)"
        for name, old, new in differences({name: stored.get(name) for name in identity}, identity)
    ]
    require(
        not changes,
        f"{holder} with another {', '.join(changes[:3])}; repeat its settings to resume it, or "
        "use another --out",
    )


def _read_checked(path: Path) -> dict[str, Any]:
    record = read_record(path)
    found: dict[str, Any] = {"": record}
    for name, kind in _ENTRIES.items():
        parent, _, key = name.rpartition(".")
        if found.get(parent) is not None:
            found[name] = convert(kind, found[parent].get(key), f"{path} is damaged: its {name}")
    return record


def record_of(model: ModelSource) -> dict[str, Any]:
    """Returns the run.json of the run that a model comes from, or nothing if there is none."""
    return RunFolder(model.path).record if model.path else {}


class RunFolder:
    """The files of a run, with the content of run.json as `record`. Only rank 0 writes them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / CHECKPOINTS)
        self.best = path / CHECKPOINTS / "best"
        self.tokens = path / "tokens"
        is_begun = (path / RECORD).exists()
        self.record = migrate_run(_read_checked(path / RECORD)) if is_begun else {}

    @property
    def identity(self) -> Identity:
        """The identity that the run has stored, which is empty for a new run."""
        return self.record.get("settings", {})

    @classmethod
    def open(cls, path: Path, identity: Identity) -> Self:
        """Reads the folder, and refuses one that holds anything but a run of this identity."""
        run = cls(path)
        if run.record:
            require_unchanged(run.identity, identity, f"{path} holds a run")
        else:
            require_no_model(path)
        return run

    def update(self, **entries: Any) -> None:
        """Adds entries to run.json."""
        self.record |= entries
        world().on_rank_zero(lambda: write_record(self.path / RECORD, self.record))

    def finished(self, budget: Budget, has_tokenizer: bool) -> dict[str, Any] | None:
        """Returns the result, if the run has spent this budget and still has its model."""
        result = self.record.get("result")
        spent = result and result.get("budget", result)  # shrink may need less than it is given
        done = spent and budget.progress(spent["steps"], spent["seconds"]) >= 1
        files = (CONFIG, WEIGHTS, TOKENIZER) if has_tokenizer else (CONFIG, WEIGHTS)
        return result if done and all((self.path / name).exists() for name in files) else None

    def forget_probe(self) -> None:
        """Removes probe.json, once it no longer describes the folder's model."""
        world().on_rank_zero(lambda: (self.path / PROBE).unlink(missing_ok=True))

    def remove_checkpoints(self) -> None:
        """Removes the checkpoints. To go on later, the record's "rest" must hold the position."""
        with writing(self.path):
            world().on_rank_zero(lambda: shutil.rmtree(self.path / CHECKPOINTS, ignore_errors=True))

    def resume(self, local_copy: LocalCopy) -> dict[str, Any] | None:
        """Returns the state to go on from, or None for a new run."""
        world().on_rank_zero(self._remove_partials)
        state = self.checkpoints.load(local_copy) or self.record.get("rest")
        require(
            state or not (self.path / WEIGHTS).exists(),
            f"{self.path} has a model but no checkpoint to go on from; use another --out",
        )
        return state and state | {"position": migrate_position(state["position"])}

    def _remove_partials(self) -> None:
        for folder in (self.path, self.best):
            remove_partials(folder, CONFIG, WEIGHTS, TOKENIZER, RECORD, PROBE, REPORT)

    def log(self, entry: dict[str, Any]) -> None:
        """Appends an entry to metrics.jsonl."""
        if world().is_rank_zero:
            with writing(self.path / METRICS), (self.path / METRICS).open("ab") as file:
                file.write(json.dumps(entry).encode() + b"\n")

    def log_size(self) -> int:
        return (self.path / METRICS).stat().st_size if (self.path / METRICS).exists() else 0

    def rewind_log(self, size: int) -> None:
        """Drops the entries of steps that are about to be taken again."""
        if world().is_rank_zero:
            with writing(self.path / METRICS), (self.path / METRICS).open("ab") as file:
                file.truncate(min(size, self.log_size()))
