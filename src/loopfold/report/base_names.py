"""Paths as a report or a logging service gets them: without the folders above the file."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable
from typing import Any

# A path that leads out of the working folder, to the end of the text. It may follow "name=".
_PATH = re.compile(r"(?:^|(?<==))(?:~\w*|\.\.|[A-Za-z]:)?[/\\].*", re.DOTALL)


def base_name(path: str) -> str:
    """Returns the last part of a path of any system."""
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1] or path


def without_folders(value: Any) -> Any:
    """Returns plain data with each path that leads out of the working folder as its base name."""
    if isinstance(value, dict):
        return {key: without_folders(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [without_folders(one) for one in value]
    return _PATH.sub(lambda path: base_name(path[0]), value) if isinstance(value, str) else value


def shareable_command(command: str) -> str:
    """Returns a command line with base names. Its words may be quoted for sh or for Windows."""
    word = re.compile(r"""(?:'[^']*'|"[^"]*"|[^\s'"]|['"])+""")

    def shorten(found: re.Match[str]) -> str:
        text = re.sub(r"""'([^']*)'|"([^"]*)\"""", lambda part: part[1] or part[2] or "", found[0])
        short = without_folders(text)
        return found[0] if short == text else shlex.quote(short)

    return word.sub(shorten, command)


def shareable_keys(keys: Iterable[str]) -> dict[str, str]:
    """Maps a log's keys to new ones, in which the path of each `metric/source` is a base name.

    Sources that share a base name are numbered, so that their scores stay apart.
    """
    names, seen = {}, Counter[str]()
    for key in dict.fromkeys(keys):
        metric, slash, source = key.partition("/")
        name = metric + slash + without_folders(source)
        seen[name] += 1
        names[key] = name if seen[name] == 1 else f"{name} ({seen[name]})"
    return names
