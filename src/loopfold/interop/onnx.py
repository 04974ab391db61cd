"""An encoder as an ONNX graph with dynamic batch and sequence axes, checked against the model."""

import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from loopfold.errors import require
from loopfold.models.encoder import Encoder

MODULES = "onnx", "onnxscript", "onnxruntime"  # of the extra
TOLERANCE = 1e-3  # of the largest output
CHECKED_SHAPES = ((1, 1), (3, 6), (2, 37))


class _Exported(nn.Module):
    def __init__(self, model: Encoder, to_serve: bool) -> None:
        super().__init__()
        self.model, head = model, model.settings.head
        typed = model.settings.token_types > 1 or model.config.has_relative_attention
        self.inputs = ["input_ids", "attention_mask"] + (["token_type_ids"] if typed else [])
        self.outputs = ["logits"] if head else []
        if not head or head.pretrains:
            self.outputs += ["hidden", "pooled"]
        self.activation = head and head.score_activation
        if to_serve:  # only what `pipeline` reads
            self.outputs = ["logits" if model.settings.task_head() else "pooled"]
            self.activation = None
        if self.activation:
            self.outputs += ["prediction"]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        out = self.model(*inputs)._asdict()
        if self.activation:
            out["prediction"] = getattr(out["logits"], self.activation)()
        return tuple(out[name] for name in self.outputs)

    def sample(self, batch: int, tokens: int) -> tuple[Tensor, ...]:
        """Random inputs, in which the last sequence is padded."""
        config, generator = self.model.config, torch.Generator().manual_seed(0)
        tokens = min(tokens, config.context) if config.learned_positions else tokens
        ids = torch.randint(config.vocab_size, (batch, tokens), generator=generator)
        mask, types = torch.ones_like(ids), torch.zeros_like(ids)
        mask[-1, tokens // 2 + 1 :], types[:, tokens // 3 + 1 :] = 0, 1
        return (ids, mask, types)[: len(self.inputs)]


def write_onnx(
    model: Encoder, path: Path, to_serve: bool = False
) -> tuple[list[str], list[str], float]:
    """Returns the names of the inputs and outputs, and the largest difference from the model."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    graph = _Exported(model, to_serve).eval()
    coarsest = max(shape.stride for shape in model.config.shapes)
    example = graph.sample(2, 4 * coarsest + 7)  # a size of 0 or 1 would be taken as fixed
    for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            graph,
            example,
            input_names=graph.inputs,
            output_names=graph.outputs,
            dynamic_shapes={"inputs": tuple({0: "rows", 1: "tokens"} for _ in example)},
            verbose=False,
        )
    assert program
    if head := model.settings.head:
        program.model.metadata_props.update(task=head.task, labels=json.dumps(head.labels))
    # The exporter notes where each node came from, with the paths of this machine's source files.
    ClearMetadataAndDocStringPass()(program.model)
    program.save(path)  # past 2 GB the weights go to a second file beside it
    return graph.inputs, graph.outputs, _difference(graph, path)


@torch.no_grad()
def _difference(graph: _Exported, path: Path) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    largest = 0.0
    for shape in CHECKED_SHAPES:
        inputs = graph.sample(*shape)
        feed = {name: tensor.numpy() for name, tensor in zip(graph.inputs, inputs, strict=True)}
        for theirs, ours in zip(session.run(None, feed), graph(*inputs), strict=True):
            difference = float((torch.from_numpy(theirs) - ours).abs().max())
            require(
                difference <= TOLERANCE * max(1, float(ours.abs().max())),
                f"the exported graph differs from the model by {difference:.2g}, so it is not kept",
            )
            largest = max(largest, difference)
    return largest
