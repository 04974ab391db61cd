"""The layouts of a study, each with the keywords that train it, and sized to match the first."""

import hashlib
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from loopfold.cli.options import OBJECTIVES, Compare
from loopfold.config.cost import cost
from loopfold.config.model import MAX_WIDTH, ModelConfig
from loopfold.config.overrides import is_config_field, mark_needed_by
from loopfold.config.presets import names_preset, preset
from loopfold.config.records import MAX_SIZE, convert, field_types
from loopfold.config.stage import parse_layout
from loopfold.errors import LoopfoldError, flag, require, suggest
from loopfold.reasoning.options import ProblemFiles
from loopfold.training.options import CorpusOptions, RecipeOptions, RunOptions

MAX_FOLDER_NAME = 80
_COMMA = re.compile(r",(?![^\[]*\])")  # but not within a list, as in recipe.betas=[0.9,0.95]
STUDY_ONLY = {"layouts", "objective", "match", "tolerance", "seeds", "tune", "tune_share"}
STUDY_ONLY |= {"test", "workers", "out", "seed", "minutes", "steps", "quiet", "budgets"}
# These make up the data, the budget and the machine, which all layouts must have alike.
_COMMON = {*field_types(CorpusOptions), *field_types(RunOptions), "task", "dims", "examples"}
_COMMON |= {"hold_out", "max_length", "symbols", "layout", "preset", "config", "init", "weights"}
_COMMON |= field_types(ProblemFiles).keys()
_COMMON -= {*field_types(RecipeOptions), "recompute", "micro_batch"}


@dataclass(frozen=True)
class Entry:
    """One layout of a study, with the keywords of `train` that build it."""

    name: str
    keywords: dict[str, Any]
    own: frozenset[str]  # the keywords that it carries itself, which the study leaves alone
    is_typed: bool = True  # its name is its layout, and not a key of the user's

    @property
    def has_own_width(self) -> bool:
        return bool({"preset", "config", "init"} & self.keywords.keys())

    def given(self, **keywords: Any) -> "Entry":
        """Returns a copy with more keywords."""
        return replace(self, keywords=self.keywords | keywords)

    @property
    def folder(self) -> str:
        plain = re.sub(r"[^a-z0-9,=.+-]", "_", self.name)
        digest = hashlib.sha256(self.name.encode(errors="replace")).hexdigest()[:8]
        is_told_apart = self.is_typed or re.fullmatch("[a-z0-9][a-z0-9_-]*", self.name)
        if is_told_apart and len(plain) <= MAX_FOLDER_NAME:
            return plain
        return f"{plain[:MAX_FOLDER_NAME]}-{digest}"

    @contextmanager
    def named(self) -> Iterator[None]:
        """Puts the layout's name before any refusal within the block."""
        try:
            yield
        except LoopfoldError as error:
            raise LoopfoldError(f"{self.name}: {error}") from None


def entries_of(options: Compare) -> list[Entry]:
    """Returns each layout with the keywords of `train` that build it."""
    known = field_types(OBJECTIVES[options.objective])
    shared = {
        field.name: getattr(options, field.name)
        for field in fields(options)
        if field.name not in STUDY_ONLY and getattr(options, field.name) != field.default
    }
    for name in shared:
        require(name in known, f"--objective {options.objective} takes no {flag(name)}")
    allowed = [name for name in known if name not in _COMMON and name != "set"]
    if isinstance(options.layouts, Mapping):
        entries = [
            replace(_entry(given, shared, allowed), name=name, is_typed=False)
            for name, given in _checked(options.layouts).items()
        ]
    else:
        entries = [_entry(given, shared, allowed) for given in options.layouts]
    for entry in entries:
        require(
            sum(entry.name == other.name for other in entries) == 1,
            f"{entry.name} is given twice; for more runs of it, raise --seeds",
        )
        for name in {"preset", "config"} & entry.keywords.keys():
            require(
                name in known,
                f"--objective {options.objective} takes layouts, not a {name} such as {entry.name}",
            )
    for name in shared:
        require(
            name == "width" or any(name in entry.keywords for entry in entries),
            f"{flag(name)} needs a layout with {mark_needed_by(name) or 'several stages'}, and "
            "there is none",
        )
    for text in options.set:
        require(
            any(_path(text) in map(_path, entry.keywords.get("set", ())) for entry in entries),
            f"--set {text} needs a layout with x, and there is none",
        )
    return entries


def _checked(named: Mapping[Any, Any]) -> dict[str, str | ModelConfig]:
    for name in named:
        require(
            isinstance(name, str) and name.strip(),
            f"a layout's name must be text, not {name!r:.40}",
        )
    return {name: convert(str | ModelConfig, given, name) for name, given in named.items()}


def _entry(given: str | ModelConfig, shared: dict[str, Any], allowed: Sequence[str]) -> Entry:
    """Reads a layout. A shared flag goes to it only if it has the stage which that flag is for."""
    own: dict[str, Any] = {}
    model: dict[str, Any]
    if isinstance(given, ModelConfig):
        head, layout, model = given.layout, given.layout, {"config": given}
    else:
        head, *typed = _COMMA.split(given.lower().strip().rstrip(","))
        head, own = head.strip(), _own(typed, given, allowed)
        if names_preset(head):
            layout, model = preset(head).layout, {"preset": head}
        else:
            head = layout = "-".join(map(str, parse_layout(head)))
            model = {"layout": layout}
    name = ",".join([head, *(f"{flag(name)[2:]}={value}".lower() for name, value in own.items())])
    passed_over = (
        {"width", "outer"} if "layout" not in model else set() if "-" in layout else {"outer"}
    )
    fitting = {
        name: value
        for name, value in shared.items()
        if mark_needed_by(name) in layout and name not in {"set", *passed_over}
    }
    paths = {name: own.pop(name) for name in list(own) if name not in allowed}
    settings = [
        text
        for text in shared.get("set", ())
        if _path(text) not in paths and ("x" in layout or not _path(text).startswith("loop."))
    ]
    settings += [f"{path}={value}" for path, value in paths.items()]
    keywords = model | fitting | own | ({"set": tuple(settings)} if settings else {})
    rate = ["learning_rate"] if "recipe.learning_rate" in map(_path, settings) else []
    return Entry(name, keywords, frozenset([*own, *rate]))


def _own(settings: Sequence[str], text: str, allowed: Sequence[str]) -> dict[str, Any]:
    """Reads the flags and fields that follow a layout, as in 2x2e,experts=8."""
    own: dict[str, Any] = {}
    for setting in settings:
        name, equals, value = (part.strip() for part in setting.partition("="))
        name = _path(name.lstrip("-"))
        require(
            equals and value,
            f"{text!r:.80}: put spaces between layouts, and write a layout's own flags as in "
            "2x2e,experts=8,norm-placement=pre",
        )
        require(
            name not in _COMMON or name == "init",
            f"{text!r:.80}: all layouts share their {name}, so it cannot be set for one",
        )
        require(
            name in allowed or "." in name or is_config_field(name),
            f"{text!r:.80}: unknown flag {flag(name)}; {suggest(flag(name), map(flag, allowed))}",
        )
        require(name not in own, f"{text!r:.80}: {name} is given twice")
        own[name] = _value(value)
    return own


def _path(setting: str) -> str:
    return setting.partition("=")[0].strip().replace("-", "_")


def _value(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text, text)


MIN_WIDTH = 8
NEAR = 8  # values on either side to look at, since rounded heads make sizes rise unevenly
UNITS = {"parameters": "parameters", "macs": "MACs a token"}


class Goal(NamedTuple):
    """The size that every layout is to have, in parameters or MACs, within a tolerance."""

    match: str
    size: int
    tolerance: float


class _Choice(NamedTuple):
    name: str
    value: int
    size: int


def size_of(config: ModelConfig, match: str) -> int:
    return cost(config).parameters if match == "parameters" else cost(config).macs_per_token


def experts_of(config: ModelConfig) -> list[Any]:
    return [stage.feed_forward for stage in config.stages if stage.parts[1].has_experts]


def matched(entry: Entry, build: Callable[[Entry], ModelConfig], goal: Goal) -> Entry:
    """Returns the entry at the goal's size. It varies the experts first, and then the width."""
    config, (match, target, tolerance) = build(entry), goal
    as_given, nearest = _Choice("width", config.width, size_of(config, match)), []

    def fits(choice: _Choice) -> bool:
        return abs(choice.size - target) <= tolerance * target

    if fits(as_given):
        return entry
    for name, values in _free(entry, config, match).items():

        def choice(value: int, name: str = name) -> _Choice:
            return _Choice(name, value, size_of(build(entry.given(**{name: value})), match))

        at = bisect_left(values, target, key=lambda value: choice(value).size)
        near = [choice(value) for value in values[max(0, at - NEAR) : at + NEAR]]
        near.sort(key=lambda one: abs(one.size - target))
        if fitting := list(filter(fits, near)):  # widths that are multiples of 8 run faster
            best = min(fitting, key=lambda one: name == "width" and one.value % 8 > 0)
            return entry.given(**{name: best.value})
        nearest += sorted(near[:2])
    sizes = ", ".join(
        f"{one.size:,} ({one.size / target - 1:+.1%}) at {one.name} {one.value}"
        for one in nearest or [as_given]
    )
    raise LoopfoldError(
        f"it cannot have the first layout's {target:,} {UNITS[match]} to within "
        f"{100 * tolerance:g}%; the nearest it can have: {sizes}. Raise --tolerance, or "
        f"{'change the first layout' if nearest else 'give a layout whose width is left open'}"
    )


def _free(entry: Entry, config: ModelConfig, match: str) -> dict[str, Sequence[int]]:
    free: dict[str, Sequence[int]] = {}
    active = [part.active or 1 for part in experts_of(config)]
    is_set = any(".experts" in text for text in entry.keywords.get("set", ()))
    is_open = not is_set and "experts" not in entry.keywords
    if active and match == "parameters" and is_open and config.vocab_size:
        free["experts"] = range(max(active) + 1, MAX_SIZE)
    if "width" not in entry.own and not entry.has_own_width:
        free["width"] = range(MIN_WIDTH, MAX_WIDTH + 1, 2)
    return free
