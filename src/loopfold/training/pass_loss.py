"""The loss of a model whose every pass is scored."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.config.schedule import Loops
from loopfold.nn.halting import Watching
from loopfold.training.objective import Loss


def loss_of_passes(
    model: Any,
    embedded: Tensor,
    mask: Tensor | None,
    loops: Loops,
    targets: Tensor,
    places: Tensor | slice = slice(None),
    to_read: Callable[[Tensor], Tensor] = lambda hidden: hidden,
    begins: Tensor | None = None,
) -> Loss:
    """The cross-entropy of each pass: their mean, or weighted by a gate's chance of stopping there.

    `targets` are those of the `places` among all the batch's tokens, and `to_read` leads from the
    trunk's output to the head's input. Any padding must come last, and a negative
    target does not count.
    """
    trunk, last, count = model.trunk, len(model.config.stages) - 1, (targets >= 0).sum()
    states: list[Tensor] = []
    rule = Watching(states.append)
    aux_loss = trunk(embedded, mask, loops=loops, halting={last: rule}, begins=begins).aux_loss
    logits = (model.head(to_read(trunk.norm(state)).flatten(0, 1)[places]) for state in states)
    losses = torch.stack([F.cross_entropy(one, targets, reduction="none") for one in logits])
    if trunk.stages[last].gate is None:
        return Loss(losses.mean(0).sum(), count, aux_loss * count)
    asked = torch.stack([state.flatten(0, 1)[places] for state in states])
    expected, entropy = trunk.stages[last].gate.expected(asked, losses, targets >= 0)
    reward = model.config.stages[last].loop.gate.entropy * entropy
    return Loss(expected, count, aux_loss * count - reward)
