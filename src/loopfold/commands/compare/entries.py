"""The layouts of a study as they are typed, each with the keywords that train it."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from typing import Any

from loopfold.commands.options import Compare
from loopfold.config.layout import parse_layout
from loopfold.config.overrides import mark_needed_by
from loopfold.config.presets import names_preset, preset
from loopfold.config.records import field_types
from loopfold.errors import LoopfoldError, flag, require, suggest
from loopfold.training.options import CorpusOptions, RecipeOptions, RunOptions

MAX_FOLDER_NAME = 80
STUDY_ONLY = {"layouts", "objective", "match", "tolerance", "seeds", "tune", "tune_share"}
STUDY_ONLY |= {"test", "workers", "out", "seed", "minutes", "steps", "quiet"}
# These make up the data, the budget and the machine, which all layouts must have alike.
_COMMON = {*field_types(CorpusOptions), *field_types(RunOptions), "task", "dims", "examples"}
_COMMON |= {"hold_out", "max_length", "symbols", "layout", "preset", "init"}
_COMMON -= {*field_types(RecipeOptions), "recompute", "micro_batch"}


@dataclass(frozen=True)
class Entry:
    name: str
    keywords: dict[str, Any]
    own: frozenset[str]  # the keywords that it carries itself, which the study leaves alone

    def given(self, **keywords: Any) -> "Entry":
        return replace(self, keywords=self.keywords | keywords)

    @property
    def folder(self) -> str:
        plain = re.sub(r"[^a-z0-9,=.+-]", "_", self.name)
        digest = hashlib.sha256(self.name.encode(errors="replace")).hexdigest()[:8]
        return plain if len(plain) <= MAX_FOLDER_NAME else f"{plain[:MAX_FOLDER_NAME]}-{digest}"

    @contextmanager
    def named(self) -> Iterator[None]:
        """So that a refusal says which layout it is of."""
        try:
            yield
        except LoopfoldError as error:
            raise LoopfoldError(f"{self.name}: {error}") from None


def entries_of(options: Compare, train_options: type) -> list[Entry]:
    known = field_types(train_options)
    shared = {
        field.name: getattr(options, field.name)
        for field in fields(options)
        if field.name not in STUDY_ONLY and getattr(options, field.name) != field.default
    }
    for name in shared:
        require(name in known, f"--objective {options.objective} takes no {flag(name)}")
    entries = [
        _entry(text, shared, [n for n in known if n not in _COMMON]) for text in options.layouts
    ]
    for entry in entries:
        require(
            sum(entry.name == other.name for other in entries) == 1,
            f"{entry.name} is given twice; for more runs of it, raise --seeds",
        )
        require(
            "preset" in known or "preset" not in entry.keywords,
            f"--objective {options.objective} takes layouts, not a preset such as {entry.name}",
        )
    for name in shared:
        require(
            name == "width" or any(name in entry.keywords for entry in entries),
            f"{flag(name)} needs a layout with {mark_needed_by(name) or 'several stages'}, and "
            "there is none",
        )
    return entries


def _entry(text: str, shared: dict[str, Any], allowed: Sequence[str]) -> Entry:
    """A shared flag goes only to the layouts that have the stage which it is for."""
    head, *settings = (part.strip() for part in text.lower().strip().rstrip(",").split(","))
    is_preset = names_preset(head)
    layout = preset(head).layout if is_preset else "-".join(map(str, parse_layout(head)))
    own: dict[str, Any] = {}
    for setting in settings:
        name, equals, value = (part.strip() for part in setting.partition("="))
        name = name.lstrip("-").replace("-", "_")
        require(
            equals and value,
            f"{text!r:.80}: put spaces between layouts, and write a layout's own flags as in "
            "2x2e,experts=8,norm-placement=pre",
        )
        require(
            name not in _COMMON,
            f"{text!r:.80}: all layouts share their {name}, so it cannot be set for one",
        )
        require(
            name in allowed,
            f"{text!r:.80}: unknown flag {flag(name)}; {suggest(flag(name), map(flag, allowed))}",
        )
        require(name not in own, f"{text!r:.80}: {name} is given twice")
        own[name] = _value(value)
    head = head if is_preset else layout
    passed_over = {"width", "outer"} if is_preset else set() if "-" in layout else {"outer"}
    fitting = {
        name: value
        for name, value in shared.items()
        if mark_needed_by(name) in layout and name not in passed_over
    }
    return Entry(
        ",".join([head, *(f"{flag(name)[2:]}={value}".lower() for name, value in own.items())]),
        {"preset" if is_preset else "layout": head, **fitting, **own},
        frozenset(own),
    )


def _value(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text, text)
