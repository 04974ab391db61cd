"""A block with a norm on both sides of each sublayer, which keeps a long loop's state bounded."""

from torch import Tensor, nn

from loopfold.config.stage import StageConfig
from loopfold.nn.block import Block
from loopfold.nn.layers import InitScales, build_norm


class SandwichBlock(Block):
    """`sandwich` gives x + norm(f(norm(x))), and `pre-post` gives norm(x + f(norm(x)))."""

    def __init__(self, width: int, config: StageConfig, scales: InitScales) -> None:
        if config.norm.placement == "sandwich":  # a norm of zeros has a huge gradient
            scales = scales._replace(output=scales.output or scales.inner)
        super().__init__(width, config, scales)
        self.attention_output_norm = build_norm(config.norm, width)
        self.feed_forward_output_norm = build_norm(config.norm, width)

    def _write(self, norm: nn.Module, x: Tensor, update: Tensor, scale: Tensor | None) -> Tensor:
        is_attention = norm is self.attention_norm
        after = self.attention_output_norm if is_attention else self.feed_forward_output_norm
        if self.placement == "sandwich":
            return self._add(x, after(update.to(x.dtype)), scale)
        return after(self._add(x, update, scale))
