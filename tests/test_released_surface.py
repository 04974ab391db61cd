"""A program written against a release must work with every later one.

`released.json` lists release 1's names, signatures and flags. More may come, but none may change.
"""

import dataclasses
import inspect
import json
import re

import pytest

import loopfold
from loopfold.cli.main import main
from tests.support import FIXTURES

RELEASED = FIXTURES / "format-1" / "released.json"
NEW_DEFAULTS = {"compile": "None"}  # still off on a CPU, and by the budget on a GPU
NOW_THE_MODELS = {"generate": "max_new_tokens temperature top_p", "LanguageModel.generate": "top_p"}
NOW_OPTIONAL = [("train_lm", "data"), ("generate", "prompt")]  # to convert, and to converse


def released(section):
    listed = json.loads(RELEASED.read_text("utf-8"))[section]
    return pytest.mark.parametrize(("name", "then"), listed.items(), ids=list(listed))


def signature(name):
    """Each parameter's default, and the parameters that may be given by position."""
    function = loopfold
    for part in name.split("."):
        function = getattr(function, part)
    parameters = inspect.signature(function).parameters.values()
    return {
        "positional": [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD],
        "defaults": {p.name: shown(p) for p in parameters},
    }


def shown(parameter):
    if parameter.default is parameter.empty:
        return "required"
    is_config = dataclasses.is_dataclass(parameter.default) or "Config(" in repr(parameter.default)
    return "a config" if is_config else repr(parameter.default)


def flags_of(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    listed = re.findall(r"^\W{1,4}(--\w[\w-]*)(?:, (--no-[\w-]+))?", capsys.readouterr().out, re.M)
    return {flag for both in listed for flag in both if flag}


def test_every_released_name_is_there():
    names = json.loads(RELEASED.read_text("utf-8"))["names"]
    assert set(names) <= set(loopfold.__all__) and all(getattr(loopfold, name) for name in names)


@released("signatures")
def test_functions_methods_and_configs_take_what_they_took(name, then):
    now = signature(name)
    assert now["positional"][: len(then["positional"])] == then["positional"]
    expected = {key: NEW_DEFAULTS.get(key, value) for key, value in then["defaults"].items()}
    expected |= {key: "()" for function, key in NOW_OPTIONAL if function == name}
    expected |= dict.fromkeys(NOW_THE_MODELS.get(name, "").split(), "None")
    assert {key: now["defaults"].get(key) for key in expected} == expected
    added = now["defaults"].keys() - then["defaults"].keys()
    assert [key for key in added if now["defaults"][key] == "required"] == []


@released("commands")
def test_commands_take_the_flags_that_they_took(name, then, capsys):
    assert set(then) <= flags_of(name, capsys)
