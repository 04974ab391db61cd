"""The configs of the dense MLP, and of feed-forward experts."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from loopfold.config.parts import FeedForwardPart, PartCost, require_routing
from loopfold.config.records import MAX_SIZE, Share, Size, SizeOrZero, Weight
from loopfold.errors import require
from loopfold.registry import find

Activation = Literal["relu2", "relu", "gelu", "gelu_tanh", "silu"]


@dataclass(frozen=True, kw_only=True)
class MLP(FeedForwardPart):
    kind: Literal["mlp"] = "mlp"
    activation: Activation = "relu2"
    gated: bool = False
    bias: bool = False

    def resolve(self, width: int) -> Self:
        return replace(self, hidden=self.hidden or (8 * width // 3 if self.gated else 4 * width))

    def cost(self, width: int) -> PartCost:
        assert self.hidden
        inputs = 2 if self.gated else 1  # matrices that read the residual stream
        weights = (inputs + 1) * width * self.hidden
        biases = inputs * self.hidden + width if self.bias else 0
        kept = 2 * inputs - 1 if self.activation == "relu" else 2 * inputs  # ReLU needs no input
        return PartCost(weights + biases, weights, kept * self.hidden)


@dataclass(frozen=True, kw_only=True)
class SigmaMoE(FeedForwardPart):
    kind: Literal["sigma-moe"] = "sigma-moe"
    experts: Size | None = None
    active: Size | None = None
    expert_dropout: Share = 0.0
    balance: Weight = 0.01
    shared: SizeOrZero = 0  # further experts that every token uses, with no gate

    has_experts = True
    flags: ClassVar = {
        "experts": "experts",
        "active": "ff_active",
        "hidden": "expert_width",
        "expert_dropout": "expert_dropout",
    }

    def check(self) -> None:
        require_routing(self.experts, self.active)

    @property
    def weighting(self) -> str:
        return "sigmoid"

    def module_class(self) -> Any:
        return find("nn.experts:SharedExpertFeedForward") if self.shared else super().module_class()

    def resolve(self, width: int) -> Self:
        hidden = self.hidden or min(128, width)
        active = self.active or min(max(2, round(2 * width / hidden)), self.experts or MAX_SIZE)
        return replace(self, hidden=hidden, active=active, experts=self.experts or 8 * active)

    def cost(self, width: int) -> PartCost:
        assert self.experts and self.active and self.hidden
        router, matrix = width * self.experts, width * self.hidden
        used, stack = self.active + self.shared, self.experts * matrix
        parameters = router + 2 * (stack + self.shared * matrix)
        kept = used * self.hidden + 2 * self.experts
        return PartCost(parameters, router + 2 * used * matrix, kept, stack)


@dataclass(frozen=True, kw_only=True)
class SoftmaxMoE(SigmaMoE):
    """Experts as in Mixtral: each is an MLP, weighted by a softmax of the router's scores."""

    kind: Literal["softmax-moe"] = "softmax-moe"  # type: ignore[assignment]
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False
    renormalise: bool = True  # the softmax is over the chosen experts, and not over all

    def check(self) -> None:
        super().check()
        require(not self.shared, "shared experts are for sigma-moe")

    @property
    def weighting(self) -> str:
        return "softmax of the chosen" if self.renormalise else "softmax"

    @property
    def expert(self) -> MLP:
        return MLP(hidden=self.hidden, activation=self.activation, gated=self.gated, bias=self.bias)

    def cost(self, width: int) -> PartCost:
        assert self.experts and self.active and self.hidden
        one, router = self.expert.cost(width), width * self.experts
        return PartCost(
            parameters=router + self.experts * one.parameters,
            macs=router + self.active * one.macs,
            activations=self.active * one.activations + 2 * self.experts,
            expert_stack=self.experts * one.macs // 2,
        )
