"""A fast path has a plain backward pass only. Every other derivative comes from its definition."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is at work, which must see torch's own operators."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_definition(grad: Tensor) -> bool:
    """In a backward pass: whether that pass is itself being differentiated, or is batched."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor(grad)
    return torch.is_grad_enabled() or is_batched or is_transformed()


def gradients_of(
    definition: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad: Tensor
) -> list[Tensor | None]:
    """For each input of `definition`, its gradient, or None if it needs none."""
    free = {at: x for at, x in enumerate(inputs) if x is not None and x.requires_grad}

    def of_free(values: dict[int, Tensor]) -> Tensor:
        return definition(*(values.get(at, x) for at, x in enumerate(inputs)))

    # `autograd.grad` would also follow the paths from one input to another, and count them twice.
    with torch.autocast(grad.device.type, enabled=False):
        (found,) = torch.func.vjp(of_free, free)[1](grad)
    return [found.get(at) for at in range(len(inputs))]
