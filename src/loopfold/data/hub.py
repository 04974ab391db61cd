"""Files from the Hugging Face hub, or from its cache when there is no network."""

import errno
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loopfold.errors import LoopfoldError, first_line
from loopfold.files import DISK_FULL


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII))


def download(name: str, patterns: list[str], otherwise: str) -> Path:
    """The folder with a model's files that match. `otherwise` is what else `name` may mean."""
    from huggingface_hub import constants, snapshot_download, utils  # slow to import

    class QuietBar(utils.tqdm):
        """Shows only on a terminal, and only if the wait is long."""

        def __init__(self, *arguments: object, **keywords: object) -> None:
            super().__init__(*arguments, **keywords | {"disable": None, "delay": 2, "leave": False})

    try:
        with _quiet():
            return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=QuietBar))
    except Exception as error:  # the hub's client and its HTTP library share no base class
        if isinstance(error, OSError) and error.errno in (*DISK_FULL, errno.EACCES, errno.EROFS):
            raise LoopfoldError(
                f"cannot store {name} in {constants.HF_HUB_CACHE}: {first_line(error)}; free some "
                "disk space, or name another folder in HF_HOME"
            ) from None
        raise LoopfoldError(
            f"{name} is not {otherwise}, and the Hugging Face hub did not give it; check the "
            "name, the network and, for a gated model, your login"
        ) from None


def is_known(name: str, file: str) -> bool:
    """Whether a model's file is either cached or known not to exist. The cache keeps the answer."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if try_to_load_from_cache(name, file) is None:
        try:
            with _quiet():
                hf_hub_download(name, file)
        except Exception as error:
            is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            return isinstance(error, errors.EntryNotFoundError) and not is_offline
    return True


@contextmanager
def _quiet() -> Iterator[None]:
    """The hub's client would report each attempt to connect."""
    log = logging.getLogger("huggingface_hub")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
