"""Settles the switches that the problems leave open, by a short race among the models."""

import logging
import math
from contextlib import closing
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import torch

from loopfold.config.model import ModelConfig
from loopfold.config.recipe import Budget
from loopfold.data.text.windows import mix
from loopfold.errors import LoopfoldError, flag
from loopfold.reasoning.grades import grade, symbol_accuracy
from loopfold.reasoning.options import TrainReasoning
from loopfold.reasoning.setup import Material, ReasonerSetup, lines_of
from loopfold.reasoning.tasks import TASKS
from loopfold.training import loop
from loopfold.training.distributed.group import world
from loopfold.training.setup import Stored, hardware_for
from loopfold.training.step import Updater

log = logging.getLogger(__name__)

SHARE = 0.2  # of the budget, for all the entrants together
LEAST, MOST = (Budget(steps=40), Budget(minutes=0.03)), (Budget(steps=500), Budget(minutes=0.4))
MARGIN = 0.03  # A later entrant wins if it has this much more of the symbols right.
SCORED, SCORED_CELLS = 512, 1 << 14  # the most problems, and the most cells of aligned ones
LONGEST_WITH_BLANKS = 64  # symbols; the cost of such a model grows with the cube of the length
SCORED_PASSES = 24  # for aligned answers, which have not learnt to settle yet

Flags = dict[str, Any]


class Choice(NamedTuple):
    """The flags that a run takes beside the user's, and the seconds that choosing them took."""

    flags: Flags
    seconds: float = 0.0


def choose(
    options: TrainReasoning, material: Material, stored: ModelConfig | None, budget: Budget
) -> Choice:
    """Returns the choice of a stored run, or else that of the race's winner."""
    if stored:
        return Choice(_left_open(flags_of(stored), options))
    ReasonerSetup.of(options, material, Stored()).micro_batch()  # bad options are refused first
    entrants = _entrants(options, material)
    if len(entrants) < 2 or not (each := _budget_of_each(budget, len(entrants))):
        return Choice({})
    began, best, most = loop.time.monotonic(), entrants[0], -1.0
    for flags in entrants:
        try:
            entrant = ReasonerSetup.of(replace(options, **flags), material, Stored())
        except LoopfoldError:  # such as too few heads for the lines
            continue
        score = _accuracy(entrant, each)
        log.info("A short race: %s gets %.0f%% of the symbols right.", spelled(flags), 100 * score)
        if score > most + MARGIN:
            best, most = flags, score
        if most + MARGIN >= 1:
            break
    log.info("The run goes on with %s. Give that to skip the race.", spelled(best))
    return Choice(best, world().broadcast(loop.time.monotonic() - began))


def flags_of(config: ModelConfig) -> Flags:
    """Returns the switches of a model, with which no race is left to run."""
    assert config.problems
    return {
        "aligned": config.problems.aligned,
        "two_sided": config.encoder is not None,
        "lines": bool(lines_of(config)),
        "grid": "x".join(map(str, config.problems.grid)) or None,
    }


def spelled(flags: Flags) -> str:
    """Returns flags as they are typed."""
    words = (
        flag(name if value else f"no_{name}")
        if isinstance(value, bool)
        else f"{flag(name)} {value}"
        for name, value in flags.items()
    )
    return " ".join(words)


def _left_open(flags: Flags, options: TrainReasoning) -> Flags:
    return {name: value for name, value in flags.items() if getattr(options, name) is None}


def _entrants(options: TrainReasoning, material: Material) -> list[Flags]:
    """Returns the flags to try. Those that generalise best come first, and win a close race."""
    if material.task and material.task.name in TASKS:
        return []
    source = material.source(material.notation(options))
    notation = source.notation
    if not notation.aligned:
        return [{"two_sided": False}, {"two_sided": True}] if options.two_sided is None else []
    if options.lines is not None or options.attention or options.two_sided is False:
        return []
    (shape, *others) = {notation.shape(problem.prompt) for problem in source.sample}
    if notation.is_grid:
        return [] if others else [{"lines": False}, {"lines": True}]
    entrants: list[Flags] = [{"aligned": True, "lines": False}]
    if not others and (side := math.isqrt(shape[1])) > 2 and side**2 == shape[1]:
        entrants += [{"grid": f"{side}x{side}", "lines": lines} for lines in (False, True)]
    if options.aligned is None and source.lengths[-1] <= LONGEST_WITH_BLANKS:
        entrants.append({"aligned": False, "two_sided": True})
    return entrants


def _budget_of_each(budget: Budget, entrants: int) -> Budget | None:
    """Returns an entrant's budget, or None if it would be too short to tell anything."""
    unit = "minutes" if budget.minutes else "steps"
    least, most = (getattr(pair[bool(budget.minutes)], unit) for pair in (LEAST, MOST))
    each = min(SHARE * getattr(budget, unit) / entrants, most)
    return Budget(**{unit: each if budget.minutes else int(each)}) if each >= least else None


def _accuracy(entrant: ReasonerSetup, budget: Budget) -> float:
    """Trains a new model within the budget, keeps nothing, and returns its accuracy by symbol."""
    options, recipe = entrant.setup.options, entrant.setup.recipe
    hardware = replace(hardware_for(options), compile=False, shard=False)
    forked = torch.random.fork_rng([hardware.device] if hardware.device.type == "cuda" else [])
    with forked, torch.enable_grad():
        objective = entrant.objective()
        with closing(Updater(objective, recipe, hardware, entrant.micro_batch())) as updater:
            began = loop.time.monotonic()
            for step in count():
                progress = world().broadcast(budget.progress(step, loop.time.monotonic() - began))
                if progress >= 1:
                    break
                hardware.seed(mix(options.seed, step) + world().rank)
                objective.prepare(step, 0)  # a curriculum rises only as it is learnt
                updater.step(step, recipe.rate_at(step, progress))
    model = objective.model
    loops = SCORED_PASSES if model.problems.aligned and model.looped else None
    grades = grade(model, entrant.source.of_each_length(SCORED, SCORED_CELLS), loops)
    return world().broadcast(symbol_accuracy(grades))
