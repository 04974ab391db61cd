import re
from dataclasses import fields, is_dataclass

import pytest

import loopfold

CONFIGS = "ModelConfig StageConfig Norm Loop CopyGate HaltingGate DigitPositions Prompt Recipe"
PARTS = "Attention Window Relative StickBreaking SwitchHead Convolution MLP SigmaMoE SoftmaxMoE"


@pytest.mark.parametrize("name", [*CONFIGS.split(), *PARTS.split(), "EncoderConfig", "Head"])
def test_help_explains_every_field(name):
    config = getattr(loopfold, name)
    docstrings = "\n".join(base.__doc__ for base in config.__mro__ if is_dataclass(base))
    explained = ", ".join(re.findall(r"^ +([\w, ]+):", docstrings, re.MULTILINE)).split(", ")
    assert {field.name for field in fields(config)} <= set(explained)
