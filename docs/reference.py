"""Writes the flags into reference.md from their declarations. `make reference` runs it."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Literal, get_args, get_origin

from loopfold.cli.flags import grouped, help_of, name_of
from loopfold.cli.main import COMMANDS
from loopfold.command import default_of
from loopfold.config.records import choices_of, field_types

PAGE = Path(__file__).with_suffix(".md")
MARKED = re.compile(r"(?<=<!-- flags -->\n).*(?=<!-- end of flags -->)", re.DOTALL)


def listed(options, members):
    for field in members:
        kind = choices_of(field_types(options)[field.name])[0]
        values = get_args(kind) if get_origin(kind) is Literal else ()
        name = name_of(field) + (f" {'|'.join(values)}" if len(values) > 1 else "")
        yield f"- `{name}`: {help_of(options, field)}"


def command_section(name, options, shared, described):
    """`shared` collects the groups of flags, and `described` the command that first had each."""
    groups = grouped(options)
    own = sorted(groups.pop(None), key=lambda field: "is_argument" not in field.metadata)
    title = " ".join([name, *(name_of(f) for f in own if "is_argument" in f.metadata)])
    own = [field for field in own if name_of(field) != "MODEL"]
    first = {f: described.setdefault((f.name, *f.metadata.items()), name) for f in own}
    notes = [options.__doc__]
    if names := [owner.group for owner in groups if owner.group != "common"]:
        notes.append(f"Shared flags: {', '.join(names)}.")
    usual = {field: owner for owner, members in groups.items() for field in members}
    for other in [other for other in dict.fromkeys(first.values()) if other != name]:
        same = [field for field in own if first[field] == other]
        usual |= dict.fromkeys(same, COMMANDS[other].options)
        notes.append(f"As in `{other}`: {', '.join(f'`{name_of(field)}`' for field in same)}.")
    for owner, members in groups.items():
        shared.setdefault(owner, set()).update(members)
    lines = "\n".join(listed(options, [field for field in own if first[field] == name]))
    defaults = " ".join(
        f"`{name_of(field)}`: {default_of(options, field)}."
        for field, owner in usual.items()
        if default_of(options, field) != default_of(owner, field)
    )
    parts = f"### {title}", " ".join(notes), lines, defaults and f"Its own defaults: {defaults}"
    return "\n\n".join(filter(None, parts))


def flags():
    shared, described = {}, {}
    sections = [
        command_section(name, command.options, shared, described)
        for name, command in COMMANDS.items()
    ]
    for owner, members in shared.items():
        note = [] if owner.__doc__.startswith(owner.__name__) else [owner.__doc__, ""]
        lines = listed(owner, [field for field in fields(owner) if field in members])
        sections.append("\n".join([f"### {owner.group.title()} flags", "", *note, *lines]))
    return "\n" + "\n\n".join(sections) + "\n\n"


def page():
    return MARKED.sub(lambda _: flags(), PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
