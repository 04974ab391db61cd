"""An encoder as an int8 graph for ONNX Runtime."""

import copy
import logging
import tempfile
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.files import writing
from loopfold.interop.onnx import write_onnx
from loopfold.models.encoder import Encoder
from loopfold.nn.feed_forward import DenseFeedForward
from loopfold.nn.surgery import is_plain_linear


def write_int8(model: Encoder, path: Path) -> None:
    """Weights are quantised by channel, and activations as each batch runs."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    with writing(path), tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        exact, small = Path(scratch) / "exact.onnx", Path(scratch) / path.name
        write_onnx(_scaled_by_token(model), exact, to_serve=True)
        # It advises on the root logger, which would give itself a handler if it had none.
        logging.root.addHandler(silent := logging.NullHandler())
        logging.disable(logging.WARNING)
        try:
            # Seven bits, since on a processor without VNNI sums of eight-bit products saturate.
            quantize_dynamic(
                exact,
                small,
                ["MatMul", "Gather"],
                per_channel=True,
                reduce_range=True,
                weight_type=QuantType.QInt8,
            )
        finally:
            logging.disable(logging.NOTSET)
            logging.root.removeHandler(silent)
        small.replace(path)


class _ScaledByToken(nn.Module):
    """The same linear layer, but its product reads each token scaled to at most 1.

    ONNX Runtime has one scale for a whole batch. An MLP's hidden layer can be huge at a few tokens,
    such as BERT's separator, and all the other tokens would then round to zero.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        scale = x.abs().amax(-1, keepdim=True).clamp_min(1)
        y = F.linear(x * scale.reciprocal(), self.layer.weight) * scale
        return y if self.layer.bias is None else y + self.layer.bias


def _scaled_by_token(model: Encoder) -> Encoder:
    model = copy.deepcopy(model)
    for part in list(model.modules()):
        if isinstance(part, DenseFeedForward) and is_plain_linear(part.down):
            part.add_module("down", _ScaledByToken(part.down))
    return model
