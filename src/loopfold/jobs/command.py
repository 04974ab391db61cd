"""The command line that stands for some options."""

import re
import shlex
from dataclasses import fields
from typing import Any


def command_line(options: Any) -> str:
    words = ["loopfold", *re.sub("^Train", "train ", type(options).__name__).lower().split()]
    for field in sorted(fields(options), key=lambda field: field.kw_only is True):
        value = getattr(options, field.name)
        if value == field.default or field.name == "quiet":
            continue
        flag = field.name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
            continue
        words += [f"--{flag}"] * bool(field.kw_only)
        for item in value if isinstance(value, tuple) else [value]:
            words.append(
                f"FILE.py:{getattr(item, '__name__', 'F')}" if callable(item) else str(item)
            )
    return shlex.join(words)
