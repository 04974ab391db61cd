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
    "Learner": "models.learner",
    "save": "models.folder",
    "load": "jobs.loading",
    "plan": "jobs.plan",
    "prepare": "jobs.prepare",
    "train_lm": "jobs.train_lm",
    "train_mlm": "jobs.pretrain",
    "train_electra": "jobs.pretrain",
    "finetune": "jobs.finetune",
    "shrink": "jobs.shrink",
    "predict": "jobs.serving",
    "export": "jobs.export",
    "train_icl": "jobs.train_icl",
    "train_table": "jobs.train_table",
    "table": "jobs.table",
    "LoopedClassifier": "jobs.estimators",
    "LoopedRegressor": "jobs.estimators",
    "compare": "jobs.study.compare",
    "write_report": "jobs.reporting",
    "evaluate": "jobs.evaluate",
    "generate": "jobs.generate",
    "import_moeut": "jobs.imports",
}
__all__ = list(_HOMES)
_HOMES |= {  # these need an extra, so `import *` leaves them out
    "HarnessLM": "interop.harness_model",
    "TransformersConfig": "interop.transformers_model",
    "TransformersModel": "interop.transformers_model",
}

if TYPE_CHECKING:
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
    from loopfold.errors import LoopfoldError as LoopfoldError
    from loopfold.interop.harness_model import HarnessLM as HarnessLM
    from loopfold.interop.transformers_model import TransformersConfig as TransformersConfig
    from loopfold.interop.transformers_model import TransformersModel as TransformersModel
    from loopfold.jobs.estimators import LoopedClassifier as LoopedClassifier
    from loopfold.jobs.estimators import LoopedRegressor as LoopedRegressor
    from loopfold.jobs.evaluate import evaluate as evaluate
    from loopfold.jobs.export import export as export
    from loopfold.jobs.finetune import finetune as finetune
    from loopfold.jobs.generate import generate as generate
    from loopfold.jobs.imports import import_moeut as import_moeut
    from loopfold.jobs.loading import load as load
    from loopfold.jobs.plan import plan as plan
    from loopfold.jobs.prepare import prepare as prepare
    from loopfold.jobs.pretrain import train_electra as train_electra
    from loopfold.jobs.pretrain import train_mlm as train_mlm
    from loopfold.jobs.reporting import write_report as write_report
    from loopfold.jobs.serving import predict as predict
    from loopfold.jobs.shrink import shrink as shrink
    from loopfold.jobs.study.compare import compare as compare
    from loopfold.jobs.table import table as table
    from loopfold.jobs.train_icl import train_icl as train_icl
    from loopfold.jobs.train_lm import train_lm as train_lm
    from loopfold.jobs.train_table import train_table as train_table
    from loopfold.models.encoder import Encoder as Encoder
    from loopfold.models.folder import save as save
    from loopfold.models.language import LanguageModel as LanguageModel
    from loopfold.models.learner import Learner as Learner


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'loopfold' has no attribute {name!r}")
    return getattr(import_module(f"loopfold.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
