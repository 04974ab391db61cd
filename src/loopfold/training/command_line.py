"""The command line that stands for some options."""

import os
import re
import shlex
import subprocess
from typing import Any

from loopfold.config.options import flag_fields
from loopfold.errors import flag
from loopfold.training.distributed.group import world


def command_line(options: Any) -> str:
    words = ["loopfold", *re.sub("^Train", "train ", type(options).__name__).lower().split()]
    if world().is_distributed:
        words[:0] = ["torchrun", "--nproc-per-node", str(world().size), "-m"]
    for field in sorted(
        flag_fields(options), key=lambda field: "is_argument" not in field.metadata
    ):
        value = getattr(options, field.name)
        if value == field.default or field.name == "quiet":
            continue
        if isinstance(value, bool):
            words.append(flag(field.name if value else f"no_{field.name}"))
            continue
        for number, item in enumerate(value if isinstance(value, tuple) else [value]):
            if "is_argument" not in field.metadata and (field.metadata["repeats"] or not number):
                words.append(flag(field.name))
            words.append(
                f"FILE.py:{getattr(item, '__name__', 'F')}" if callable(item) else str(item)
            )
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
