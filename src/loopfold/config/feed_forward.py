"""The configs of the dense MLP, and of feed-forward experts."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from loopfold.config.parts import FeedForwardPart, PartCost, require_routing
from loopfold.config.records import MAX_SIZE, Share, Size, SizeOrZero, Weight
from loopfold.errors import require

if TYPE_CHECKING:
    from torch import nn

Activation = Literal["relu2", "relu", "gelu", "gelu_tanh", "silu"]


@dataclass(frozen=True, kw_only=True)
class MLP(FeedForwardPart):
    """A dense feed-forward layer, which is the default.

    Attributes:
        hidden: The width of the hidden layer. By default 4 times the model's, or 8/3 if gated.
        activation: The hidden layer's activation. "relu2" is the square of ReLU.
        gated: Whether a second projection multiplies the hidden layer, as in SwiGLU.
        bias: Whether the projections have biases.
    """

    kind: Literal["mlp"] = "mlp"
    activation: Activation = "relu2"
    gated: bool = False
    bias: bool = False

    def module_class(self) -> "type[nn.Module]":
        from loopfold.nn.layers import DenseFeedForward

        return DenseFeedForward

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
    """MoEUT's many small ReLU experts, weighted by sigmoids. It is the default in a stage with e.

    Attributes:
        hidden: The hidden width of each expert. By default the model's width, up to 128.
        experts: The number of experts. By default 8 times those active.
        active: How many a token uses. By default enough for twice the model's width.
        expert_dropout: The chance that an expert is barred from a token in training.
        balance: The weight of the load-balancing loss.
        shared: The number of further experts that every token uses, without a router.
    """

    kind: Literal["sigma-moe"] = "sigma-moe"
    experts: Size | None = None
    active: Size | None = None
    expert_dropout: Share = 0.0
    balance: Weight = 0.01
    shared: SizeOrZero = 0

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

    def module_class(self) -> "type[nn.Module]":
        from loopfold.nn.experts import ExpertFeedForward, SharedExpertFeedForward

        return SharedExpertFeedForward if self.shared else ExpertFeedForward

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
    """Experts as in Mixtral: each is an MLP, weighted by a softmax of the router's scores.

    It also has the fields of `SigmaMoE`, but takes no `shared` experts.

    Attributes:
        activation, gated, bias: Those of each expert, as in `MLP`.
        renormalise: Whether the softmax is over the chosen experts only, and not over all.
    """

    kind: Literal["softmax-moe"] = "softmax-moe"  # type: ignore[assignment]
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False
    renormalise: bool = True

    def check(self) -> None:
        super().check()
        require(not self.shared, "shared experts are for sigma-moe")

    def module_class(self) -> "type[nn.Module]":
        from loopfold.nn.experts import SoftmaxExperts

        return SoftmaxExperts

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
