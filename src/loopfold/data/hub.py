"""Files from the Hugging Face hub, or from its cache when there is no network."""

import logging
import re
from pathlib import Path

from loopfold.errors import LoopfoldError


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII))


def download(name: str, patterns: list[str], otherwise: str) -> Path:
    """The folder with a model's files that match. `otherwise` is what else `name` may mean."""
    from huggingface_hub import snapshot_download, utils  # slow to import, and seldom needed

    class QuietBar(utils.tqdm):
        """Shows only on a terminal, and only if the wait is long."""

        def __init__(self, *arguments: object, **keywords: object) -> None:
            super().__init__(*arguments, **keywords | {"disable": None, "delay": 2, "leave": False})

    log = logging.getLogger("huggingface_hub")
    level = log.level
    log.setLevel(logging.ERROR)  # it would report each attempt to connect
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=QuietBar))
    except Exception:  # the hub's client and its HTTP library share no base class
        raise LoopfoldError(
            f"{name} is not {otherwise}, and the Hugging Face hub did not give it; check the "
            "name, the network and, for a gated model, your login"
        ) from None
    finally:
        log.setLevel(level)
