"""Turns stored records into today's. No other code knows what an earlier release wrote."""

import re
from contextlib import suppress
from typing import Any

from loopfold.config.model import ModelConfig
from loopfold.config.recipe import Recipe
from loopfold.config.records import convert, to_plain
from loopfold.errors import LoopfoldError

Plain = dict[str, Any]


def migrate_run(record: Plain) -> Plain:
    """Returns the content of a run.json, with the entries that it was written without."""
    identity = _with_new_fields(record["settings"])
    if "layer_decay" in identity:  # finetune: at first, labels and rows were taken as written
        identity.setdefault("literal", identity.pop("reading", None) is None)
    if "max_drop" in identity:  # shrink: at first, pairs were compared one by one
        identity.setdefault("retrieves", None)
        if "narrow" not in identity and "--speedup" not in (record.get("command") or "--speedup"):
            identity["speedup"] = None  # it had a default
        identity.setdefault("narrow", True)
    if "search" in record:
        record["search"] = {"pool": "mean", "ran_out": False, "fallbacks": []} | record["search"]
        for candidate in record["search"]["candidates"]:
            candidate.setdefault("drop", 100 * (1 - candidate["agreement"]))
    return record | {"settings": identity}


def migrate_position(position: Plain) -> Plain:
    """Returns a checkpoint's position, with the scores that it was written without."""
    for scores in (position.get("valid", {}), position.get("best", {})):
        if "agreement" in scores:
            scores.setdefault("state_loss", 0.0)
    return position


def migrate_probe(probe: Plain) -> Plain:
    """Returns the content of a probe.json, less any samples that quote the held-out text."""
    return probe if probe.get("neutral_samples") else probe | {"samples": None}


def migrate_study(record: Plain) -> Plain:
    """Returns the content of a study.json or a ladder.json, with all that a ranking has today."""
    for result in (record["result"], *record["result"].get("budgets", ())):
        for row in result.get("ranking", ()):
            row.setdefault("bracketed", True)
    return record


def migrate_study_entry(stored: Plain, identity: Plain) -> Plain:
    """Returns what a study stored of a layout. If that was only its model and recipe, the rest of
    the present `identity` is taken to hold.
    """
    return identity | _with_new_fields(stored)


def has_tied_weights(identity: Plain) -> bool:
    """Says whether a stored run's learner is dense with tied weights, as the default once was."""
    return bool(identity.get("syllabus", {}).get("symmetric"))


def migrate_estimator(state: Plain) -> Plain:
    """Returns a pickled estimator's attributes, with the entries that it was written without.

    At first no column was target-encoded, however many categories it had, and NA was always a gap.
    Examples had no weights, a large table was sampled, not cut, and nothing was sharpened.
    """
    if "_state" not in state:  # it was not fitted
        return state
    specs = [{"coded": False, "worded": False} | spec for spec in state["_state"]["readings"]]
    fitted = {"sample_weight": None, "leaves": False, "sharpening": 1.0} | state["_state"]
    return state | {"_state": fitted | {"readings": specs}}


def migrate_fingerprints(stored: Any, present: Any) -> Any:
    """Returns a stored identity with the `present` fingerprint wherever that extends the stored.

    A large file's fingerprint was at first only the part before its dash.
    """
    if isinstance(stored, dict) and isinstance(present, dict):
        return {key: migrate_fingerprints(value, present.get(key)) for key, value in stored.items()}
    is_extended = isinstance(present, str) and re.fullmatch("[0-9a-f]{16}-[0-9a-f]{16}", present)
    return present if is_extended and stored == present[:16] else stored


def _with_new_fields(identity: Plain) -> Plain:
    """Fills in the fields that configs have gained, whose defaults change nothing."""
    identity = dict(identity)
    for name, record in (("model", ModelConfig), ("recipe", Recipe)):
        if name in identity:
            with suppress(LoopfoldError):  # such as a part whose plugin is not loaded
                identity[name] = to_plain(convert(record, identity[name], name))
    return identity
