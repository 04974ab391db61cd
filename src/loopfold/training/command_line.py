"""The command line that stands for some options."""

import os
import re
import shlex
import subprocess
from dataclasses import fields
from typing import Any

from loopfold.errors import flag
from loopfold.training.distributed.group import world


def command_line(options: Any) -> str:
    launcher = f"torchrun --nproc-per-node {world().size} -m".split() * world().is_distributed
    words = [
        *launcher,
        "loopfold",
        *re.sub("^Train", "train ", type(options).__name__).lower().split(),
    ]
    for field in sorted(fields(options), key=lambda field: field.kw_only is True):
        value = getattr(options, field.name)
        if value == field.default or field.name == "quiet":
            continue
        if isinstance(value, bool):
            words.append(flag(field.name if value else f"no_{field.name}"))
            continue
        words += [flag(field.name)] * bool(field.kw_only)
        for item in value if isinstance(value, tuple) else [value]:
            words.append(
                f"FILE.py:{getattr(item, '__name__', 'F')}" if callable(item) else str(item)
            )
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
