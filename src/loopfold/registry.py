"""Where each part is."""

import functools
import pkgutil
from typing import Any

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
