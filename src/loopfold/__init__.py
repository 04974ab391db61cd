"""Looped, sparse and folded transformers, described by one layout string."""

from typing import TYPE_CHECKING, Any

from loopfold import registry

__version__ = "0.1.0"

# Names are imported on first use, so that `import loopfold` does not load torch.
_MODULES = {
    "errors": "LoopfoldError",
    "config.model": "ModelConfig DigitPositions Prompt",
    "config.stage": "StageConfig Norm Loop CopyGate HaltingGate",
    "config.attention": "Attention Heads Relative Convolution SwitchHead StickBreaking Window",
    "config.feed_forward": "MLP SigmaMoE SoftmaxMoE",
    "config.parts": "AttentionPart FeedForwardPart PartCost register_part",
    "config.recipe": "Recipe",
    "config.encoder": "EncoderConfig Head",
    "config.presets": "preset",
    "nn.attention.softmax": "DenseAttention",
    "nn.stage": "Trace",
    "nn.trunk": "Trunk",
    "models.laws": "check_laws",
    "training.objective": "Objective Loss",
    "training.optimizers": "Muon",
    "training.fit": "fit",
    "models.language": "LanguageModel",
    "models.encoder": "Encoder",
    "models.folder": "save",
    "interop.load": "load",
    "reasoning.model": "Reasoner",
    "encoders.pipeline": "pipeline",
    "icl.learner": "Learner",
    "tabular.estimators": "LoopedClassifier LoopedRegressor",
}
_PLACES = [f"{module}:{name}" for module, names in _MODULES.items() for name in names.split()]
_PLACES += [command.function for command in registry.COMMANDS.values()]
__all__ = [place.partition(":")[2] for place in _PLACES]
_PLACES += [  # these need an extra, so `import *` leaves them out
    "language.zero_shot.harness:HarnessLM",
    "interop.export.transformers_model:TransformersConfig",
    "interop.export.transformers_model:TransformersModel",
    "interop.export.sentence_module:SentenceModule",
]

if TYPE_CHECKING:
    from loopfold.cli.compare.command import compare as compare
    from loopfold.cli.export import export as export
    from loopfold.cli.export import import_moeut as import_moeut
    from loopfold.cli.inference import evaluate as evaluate
    from loopfold.cli.inference import predict as predict
    from loopfold.cli.plan import plan as plan
    from loopfold.cli.prepare import prepare as prepare
    from loopfold.cli.report import write_report as write_report
    from loopfold.config.attention import Attention as Attention
    from loopfold.config.attention import Convolution as Convolution
    from loopfold.config.attention import Heads as Heads
    from loopfold.config.attention import Relative as Relative
    from loopfold.config.attention import StickBreaking as StickBreaking
    from loopfold.config.attention import SwitchHead as SwitchHead
    from loopfold.config.attention import Window as Window
    from loopfold.config.encoder import EncoderConfig as EncoderConfig
    from loopfold.config.encoder import Head as Head
    from loopfold.config.feed_forward import MLP as MLP
    from loopfold.config.feed_forward import SigmaMoE as SigmaMoE
    from loopfold.config.feed_forward import SoftmaxMoE as SoftmaxMoE
    from loopfold.config.model import DigitPositions as DigitPositions
    from loopfold.config.model import ModelConfig as ModelConfig
    from loopfold.config.model import Prompt as Prompt
    from loopfold.config.parts import AttentionPart as AttentionPart
    from loopfold.config.parts import FeedForwardPart as FeedForwardPart
    from loopfold.config.parts import PartCost as PartCost
    from loopfold.config.parts import register_part as register_part
    from loopfold.config.presets import preset as preset
    from loopfold.config.recipe import Recipe as Recipe
    from loopfold.config.stage import CopyGate as CopyGate
    from loopfold.config.stage import HaltingGate as HaltingGate
    from loopfold.config.stage import Loop as Loop
    from loopfold.config.stage import Norm as Norm
    from loopfold.config.stage import StageConfig as StageConfig
    from loopfold.encoders.finetune import finetune as finetune
    from loopfold.encoders.pipeline import pipeline as pipeline
    from loopfold.encoders.pretrain import train_electra as train_electra
    from loopfold.encoders.pretrain import train_mlm as train_mlm
    from loopfold.encoders.shrink.command import shrink as shrink
    from loopfold.errors import LoopfoldError as LoopfoldError
    from loopfold.icl.learner import Learner as Learner
    from loopfold.icl.train import train_icl as train_icl
    from loopfold.interop.export.sentence_module import SentenceModule as SentenceModule
    from loopfold.interop.export.transformers_model import TransformersConfig as TransformersConfig
    from loopfold.interop.export.transformers_model import TransformersModel as TransformersModel
    from loopfold.interop.load import load as load
    from loopfold.language.generate import generate as generate
    from loopfold.language.train import train_lm as train_lm
    from loopfold.language.zero_shot.harness import HarnessLM as HarnessLM
    from loopfold.models.encoder import Encoder as Encoder
    from loopfold.models.folder import save as save
    from loopfold.models.language import LanguageModel as LanguageModel
    from loopfold.models.laws import check_laws as check_laws
    from loopfold.nn.attention.softmax import DenseAttention as DenseAttention
    from loopfold.nn.stage import Trace as Trace
    from loopfold.nn.trunk import Trunk as Trunk
    from loopfold.reasoning.model import Reasoner as Reasoner
    from loopfold.reasoning.train import train_reasoning as train_reasoning
    from loopfold.tabular.command import table as table
    from loopfold.tabular.estimators import LoopedClassifier as LoopedClassifier
    from loopfold.tabular.estimators import LoopedRegressor as LoopedRegressor
    from loopfold.tabular.train import train_table as train_table
    from loopfold.training.fit import fit as fit
    from loopfold.training.objective import Loss as Loss
    from loopfold.training.objective import Objective as Objective
    from loopfold.training.optimizers import Muon as Muon


def __getattr__(name: str) -> Any:
    for place in _PLACES:
        if place.endswith(f":{name}"):
            return registry.find(place)
    raise AttributeError(f"module 'loopfold' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
