"""Where each command, kind of model and part is. To add one, add a line here.

A place is `module:name` within this package. It is imported only when it is needed, so the core
imports no application, and `loopfold --help` imports no torch.
"""

import functools
import pkgutil
from typing import Any, NamedTuple


class Command(NamedTuple):
    function: str  # a place. The function is also public, as `loopfold.NAME`
    options: str  # a class in the `options` module of the function's top folder
    job: str = ""  # a `Job` in the function's module, if `compare` may train it

    def options_class(self) -> Any:
        return find(f"{self.function.partition('.')[0]}.options:{self.options}")

    def job_class(self) -> Any:
        return find(f"{self.function.partition(':')[0]}:{self.job}")


COMMANDS = {
    "plan": Command("cli.plan:plan", "Plan"),
    "prepare": Command("cli.prepare:prepare", "Prepare"),
    "train lm": Command("language.train:train_lm", "TrainLM", "LanguageJob"),
    "train reasoning": Command("reasoning.train:train_reasoning", "TrainReasoning", "ReasoningJob"),
    "train mlm": Command("encoders.pretrain:train_mlm", "TrainMLM", "MaskedJob"),
    "train electra": Command("encoders.pretrain:train_electra", "TrainElectra", "ElectraJob"),
    "train icl": Command("icl.train:train_icl", "TrainICL", "InContextJob"),
    "train table": Command("tabular.train:train_table", "TrainTable", "TableJob"),
    "finetune": Command("encoders.finetune:finetune", "Finetune"),
    "shrink": Command("encoders.shrink.command:shrink", "Shrink"),
    "predict": Command("cli.inference:predict", "Predict"),
    "table": Command("tabular.command:table", "Table"),
    "compare": Command("cli.compare.command:compare", "Compare"),
    "report": Command("cli.report:write_report", "Report"),
    "eval": Command("cli.inference:evaluate", "Evaluate"),
    "generate": Command("language.generate:generate", "Generate"),
    "import moeut": Command("cli.export:import_moeut", "ImportMoeut"),
    "export": Command("cli.export:export", "Export"),
}

MODELS = {  # by the name in config.json: a `ModelKind`
    "language": "language.config:LanguageKind",
    "reasoner": "reasoning.config:ReasonerKind",
    "encoder": "encoders.config:EncoderKind",
    "learner": "icl.config:LearnerKind",
    "table": "tabular.config:TableKind",
    "trunk": "config.kind:TrunkKind",
}

PARTS = {  # by the `kind` of a part's config: the config, and the module that it builds
    "dense": ("config.attention:Attention", "nn.attention.softmax:DenseAttention"),
    "switchhead": ("config.attention:SwitchHead", "nn.attention.softmax:SwitchHeadAttention"),
    "window": ("config.attention:Window", "nn.attention.softmax:WindowAttention"),
    "stick-breaking": (
        "config.attention:StickBreaking",
        "nn.attention.stick_breaking:StickBreakingAttention",
    ),
    "distance-bias": (
        "config.attention:DistanceBias",
        "nn.attention.softmax:DistanceBiasAttention",
    ),
    "relative": ("config.attention:Relative", "nn.attention.relative:RelativeAttention"),
    "convolution": ("config.attention:Convolution", "nn.attention.convolution:GatedConvolution"),
    "neighbours": ("tabular.config:Neighbours", "tabular.learner:NeighbourAttention"),
    "mlp": ("config.feed_forward:MLP", "nn.experts:DenseFeedForward"),
    "sigma-moe": ("config.feed_forward:SigmaMoE", "nn.experts:ExpertFeedForward"),
    "softmax-moe": ("config.feed_forward:SoftmaxMoE", "nn.experts:SoftmaxExperts"),
}
OWN_PARTS: dict[str, tuple[type, type]] = {}  # the same two classes, from `register_part`


@functools.cache
def find(place: str) -> Any:
    return pkgutil.resolve_name(f"loopfold.{place}")
