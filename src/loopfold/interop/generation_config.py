"""transformers' generation_config.json, as our `Generation` and back."""

import json
from pathlib import Path
from typing import Any

from loopfold.config.generation import Generation
from loopfold.config.records import to_plain
from loopfold.interop.settings import GENERATION, Settings, read_settings
from loopfold.models.side_files import GENERATION_CONFIG

THEIR_TOP_K = 50  # when they sample, and the file names none


def read_file(folder: Path, config: Settings) -> dict[str, Any]:
    """Returns the honoured settings, and any `others`. An older model has them in its config."""
    if (folder / GENERATION_CONFIG).is_file():
        given = read_settings(folder / GENERATION_CONFIG)
        others = {name: given[name] for name in GENERATION.ignored(given)}
        return GENERATION.check(given, GENERATION_CONFIG) | (
            {"others": json.dumps(others)} if others else {}
        )
    return {key: config[key] for key in GENERATION.honoured.split() if config.get(key) is not None}


def ours(theirs: Settings) -> Generation | None:
    """Unless `do_sample` is true, transformers ignores the settings of a draw, and so do we."""
    settings = {
        name: theirs.get(name) for name in ("max_new_tokens", "repetition_penalty", "others")
    }
    if theirs.get("do_sample"):
        settings["temperature"] = theirs.get("temperature", 1.0)
        settings["top_k"] = max(0, theirs.get("top_k", THEIR_TOP_K)) or None
        settings["top_p"] = theirs.get("top_p")
    elif theirs.keys() - {"eos_token_id"}:
        settings["temperature"] = 0.0
    generation = Generation(**settings)
    return None if generation == Generation() else generation


def their(generation: Generation | None) -> dict[str, Any]:
    own = to_plain(generation or Generation())
    settings = {name: value for name, value in own.items() if value is not None}
    settings |= json.loads(settings.pop("others", "{}"))
    if settings.get("temperature"):
        return {"do_sample": True, "top_k": 0} | settings
    kept = {name: settings[name] for name in settings.keys() - {"temperature", "top_k", "top_p"}}
    return dict(sorted(kept.items())) | ({"do_sample": False} if "temperature" in settings else {})
