"""The papers' models and recipes, as their authors had them."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from loopfold.config.model import ModelConfig
from loopfold.config.presets import funnel, moeut
from loopfold.config.presets.looped import PAPER_TASKS, paper_preset, paper_training
from loopfold.config.recipe import Budget, Recipe
from loopfold.errors import LoopfoldError, suggest


class _Family(NamedTuple):
    members: Iterable[str]
    model: Callable[[str], ModelConfig]
    training: Callable[[str], tuple[Recipe, Budget]]


_FAMILIES = {
    "moeut": _Family(moeut.SIZES, moeut.moeut_preset, moeut.moeut_training),
    "dense": _Family(moeut.SIZES, moeut.dense_preset, moeut.moeut_training),
    "sigma-moe": _Family(moeut.SIZES, moeut.sigma_moe_preset, moeut.moeut_training),
    "looped": _Family(PAPER_TASKS, partial(paper_preset, looped=True), paper_training),
    "standard": _Family(PAPER_TASKS, partial(paper_preset, looped=False), paper_training),
    "funnel": _Family(
        [*funnel.WIDTHS, *funnel.RELEASED], funnel.funnel_preset, funnel.funnel_training
    ),
}
PRESETS = {
    f"{name}-{member}": (family, member)
    for name, family in _FAMILIES.items()
    for member in family.members
}


def _find(name: str) -> tuple[_Family, str]:
    if notation := funnel.NOTATION.fullmatch(name.lower().removeprefix("funnel-")):
        return _FAMILIES["funnel"], notation[0]
    if name.lower() not in PRESETS:
        raise LoopfoldError(f"unknown preset {name!r}; {suggest(name, PRESETS)}")
    return PRESETS[name.lower()]


def names_preset(text: str) -> bool:
    """Whether it is meant for a preset's name, and not for a layout."""
    return bool(re.match("[a-z]{2}|[bl][0-9]", text, re.IGNORECASE))


def preset(name: str) -> ModelConfig:
    """A paper's model, such as `moeut-44m`, `looped-linear` or `funnel-b4-4-4`."""
    family, member = _find(name)
    return family.model(member)


def preset_training(name: str) -> tuple[Recipe, Budget]:
    family, member = _find(name)
    return family.training(member)
