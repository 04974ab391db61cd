"""Looped, sparse and folded transformers, described by one layout string."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names are imported on first use, so that `import loopfold` does not load torch.
_HOMES = {
    "LoopfoldError": "errors",
    "ModelConfig": "config.model",
    "StageConfig": "config.parts",
    "Attention": "config.parts",
    "Relative": "config.parts",
    "Convolution": "config.parts",
    "SwitchHead": "config.parts",
    "MLP": "config.parts",
    "SigmaMoE": "config.parts",
    "Norm": "config.parts",
    "Loop": "config.parts",
    "Prompt": "config.prompt",
    "EncoderConfig": "config.encoder",
    "Head": "config.encoder",
    "preset": "config.presets",
    "LanguageModel": "models.language",
    "Encoder": "models.encoder",
    "Learner": "icl.learner",
    "save": "models.folder",
    "load": "interop.loading",
    "plan": "commands.plan",
    "prepare": "training.corpus",
    "train_lm": "language.train",
    "train_mlm": "encoders.pretrain",
    "train_electra": "encoders.pretrain",
    "finetune": "encoders.finetune",
    "shrink": "encoders.shrink.command",
    "predict": "encoders.serving",
    "export": "commands.export",
    "train_icl": "icl.train",
    "train_table": "tabular.train",
    "table": "tabular.command",
    "LoopedClassifier": "tabular.estimators",
    "LoopedRegressor": "tabular.estimators",
    "compare": "commands.compare.study",
    "write_report": "training.reporting",
    "evaluate": "commands.evaluate",
    "generate": "language.generate",
    "import_moeut": "commands.import_moeut",
}
__all__ = list(_HOMES)
_HOMES |= {  # these need an extra, so `import *` leaves them out
    "HarnessLM": "language.zero_shot.harness_model",
    "TransformersConfig": "interop.transformers_model",
    "TransformersModel": "interop.transformers_model",
}

if TYPE_CHECKING:
    from loopfold.commands.compare.study import compare as compare
    from loopfold.commands.evaluate import evaluate as evaluate
    from loopfold.commands.export import export as export
    from loopfold.commands.import_moeut import import_moeut as import_moeut
    from loopfold.commands.plan import plan as plan
    from loopfold.config.encoder import EncoderConfig as EncoderConfig
    from loopfold.config.encoder import Head as Head
    from loopfold.config.model import ModelConfig as ModelConfig
    from loopfold.config.parts import MLP as MLP
    from loopfold.config.parts import Attention as Attention
    from loopfold.config.parts import Convolution as Convolution
    from loopfold.config.parts import Loop as Loop
    from loopfold.config.parts import Norm as Norm
    from loopfold.config.parts import Relative as Relative
    from loopfold.config.parts import SigmaMoE as SigmaMoE
    from loopfold.config.parts import StageConfig as StageConfig
    from loopfold.config.parts import SwitchHead as SwitchHead
    from loopfold.config.presets import preset as preset
    from loopfold.config.prompt import Prompt as Prompt
    from loopfold.encoders.finetune import finetune as finetune
    from loopfold.encoders.pretrain import train_electra as train_electra
    from loopfold.encoders.pretrain import train_mlm as train_mlm
    from loopfold.encoders.serving import predict as predict
    from loopfold.encoders.shrink.command import shrink as shrink
    from loopfold.errors import LoopfoldError as LoopfoldError
    from loopfold.icl.learner import Learner as Learner
    from loopfold.icl.train import train_icl as train_icl
    from loopfold.interop.loading import load as load
    from loopfold.interop.transformers_model import TransformersConfig as TransformersConfig
    from loopfold.interop.transformers_model import TransformersModel as TransformersModel
    from loopfold.language.generate import generate as generate
    from loopfold.language.train import train_lm as train_lm
    from loopfold.language.zero_shot.harness_model import HarnessLM as HarnessLM
    from loopfold.models.encoder import Encoder as Encoder
    from loopfold.models.folder import save as save
    from loopfold.models.language import LanguageModel as LanguageModel
    from loopfold.tabular.command import table as table
    from loopfold.tabular.estimators import LoopedClassifier as LoopedClassifier
    from loopfold.tabular.estimators import LoopedRegressor as LoopedRegressor
    from loopfold.tabular.train import train_table as train_table
    from loopfold.training.corpus import prepare as prepare
    from loopfold.training.reporting import write_report as write_report


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'loopfold' has no attribute {name!r}")
    return getattr(import_module(f"loopfold.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
