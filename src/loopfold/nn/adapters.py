"""Low-rank adapters (LoRA), of which a block has one set for each of its visits.

PEFT cannot do this. It chooses an adapter for a whole call of the model, by a switch on each
layer, while one call here runs a layer many times. So a stage owns the adapters, and hands a visit
its own in the `BlockContext`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.nn.attention.softmax import DenseAttention, HeadedAttention, NormedAttention
from loopfold.nn.block import Block
from loopfold.nn.layers import DenseFeedForward
from loopfold.nn.module_tools import first_change, outline


class Adapter(nn.Module):
    """Adds up · down to a layer's matrix, and perhaps a shift to its bias. It starts at zero."""

    def __init__(self, layer: nn.Linear, rank: int, shifts_bias: bool) -> None:
        super().__init__()
        outputs, inputs = layer.out_features, layer.in_features
        rank, bound = min(rank, outputs, inputs), inputs**-0.5
        self.down = nn.Parameter(torch.empty(rank, inputs).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(outputs, rank))
        has_bias = shifts_bias and layer.bias is not None
        self.bias = nn.Parameter(torch.zeros(outputs)) if has_bias else None

    def extra_repr(self) -> str:
        return f"rank={len(self.down)}"

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """Returns the adapted output, given the layer's input x and its own output y."""
        low = F.linear(x.flatten(0, -2), self.down)
        y = torch.addmm(y.flatten(0, -2), low, self.up.T).view(y.shape)
        return y if self.bias is None else y + self.bias


def adapted_paths(block: Block, is_revisited: bool) -> dict[str, str]:
    """Returns the dotted paths of the layers that a block's adapters change, by their last names.

    Those are the matrices of attention and of a dense MLP. A block that `is_revisited` may stand
    for several, so each visit then has norms of its own too.
    """
    attention, mlp = block.attention, block.feed_forward
    has_norms = is_revisited and type(block) is Block
    applies = {
        "attention.query attention.key": isinstance(attention, HeadedAttention),
        "attention.value attention.output": isinstance(attention, DenseAttention),
        "feed_forward.gate feed_forward.up feed_forward.down": type(mlp) is DenseFeedForward,
        "attention_norm feed_forward_norm": has_norms,
        "attention.query_norm attention.key_norm": has_norms and type(attention) is NormedAttention,
    }
    weights = dict(block.named_parameters())
    paths = (path for group in applies if applies[group] for path in group.split())
    return {path.rpartition(".")[2]: path for path in paths if f"{path}.weight" in weights}


class Adapters(nn.ModuleDict):
    """One visit's adapters and norms, by the last names of the block's layers that they serve."""

    def __init__(self, block: Block, rank: int, is_revisited: bool) -> None:
        super().__init__()
        for name, path in adapted_paths(block, is_revisited).items():
            layer: Any = block.get_submodule(path)
            if isinstance(layer, nn.Linear):
                self[name] = Adapter(layer, rank, is_revisited)
            else:  # built anew, since the block's weights may be shards
                self[name] = type(layer)(layer.normalized_shape, layer.eps)
        self._built = outline(self)

    def is_as_built(self) -> bool:
        """Whether they are still what was built, so that a kernel may stand in for them."""
        return not first_change(self, self._built)


@torch.no_grad()
def merged_weights(block: Block, adapters: Adapters) -> dict[str, Tensor]:
    """Returns the state dict of a plain block that computes what one visit does."""
    weights = block.state_dict()
    for name, path in adapted_paths(block, is_revisited=True).items():
        own = adapters[name] if name in adapters else None  # noqa: SIM401 (it has no `get`)
        if isinstance(own, Adapter):
            weights[f"{path}.weight"] = weights[f"{path}.weight"] + own.up @ own.down
            if own.bias is not None:
                weights[f"{path}.bias"] = weights[f"{path}.bias"] + own.bias
        elif own is not None:
            weights |= own.state_dict(prefix=f"{path}.")
    return weights
