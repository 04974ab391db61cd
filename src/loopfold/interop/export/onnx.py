"""An encoder as an ONNX graph with dynamic batch and sequence axes, checked against the model.

An encoder as an int8 graph for ONNX Runtime.

Each token is rounded by its own scale. ONNX Runtime's quantiser has one scale for a whole batch,
with which a text's answer depends on the other texts, so the graph is rewritten here.
"""

import json
import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from loopfold.errors import require
from loopfold.files import writing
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


LENGTH_STEP = 4  # texts whose lengths round up to the same multiple of it may share a batch
# Weights have seven bits, since on a processor without VNNI sums of eight-bit products saturate.
LARGEST_WEIGHT, LARGEST_STATE = 63, 127
LEAST_SCALE = 1e-20  # for a row of zeros
CONTRIB = "com.microsoft"


def write_int8(model: Encoder, path: Path) -> None:
    """Weights are quantised by channel, embeddings by row, and activations by token as they run."""
    with writing(path), tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        exact, small = Path(scratch) / "exact.onnx", Path(scratch) / path.name
        write_onnx(model, exact, to_serve=True)
        quantise(exact, small, _length_step(model))
        small.replace(path)


def _length_step(model: Encoder) -> int:
    config = model.config
    may_overrun = config.learned_positions and config.context % LENGTH_STEP
    return 1 if may_overrun or model.settings.reads_padding else LENGTH_STEP


def quantise(source: Path, target: Path, length_step: int) -> None:
    """Rewrites each product with a stored matrix, and each look-up in one."""
    import onnx

    model = onnx.load(source)
    graph, rewriter = model.graph, _Rewriter(model.graph)
    for node in graph.node:
        rewriter.rewrite(node)
    needed, nodes = {output.name for output in graph.output}, []
    for node in reversed(rewriter.nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    weights = [tensor for name, tensor in rewriter.stored.items() if name in needed]
    small = onnx.helper.make_model(
        onnx.helper.make_graph(
            nodes[::-1], graph.name, graph.input, graph.output, weights, value_info=graph.value_info
        ),
        ir_version=model.ir_version,
        opset_imports=[*model.opset_import, onnx.helper.make_opsetid(CONTRIB, 1)],
    )
    described = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(small, described | {"length_step": str(length_step)})
    onnx.save(small, target)


class _Rewriter:
    """Collects the nodes and stored tensors of the new graph. Some will be left unread."""

    def __init__(self, graph: Any) -> None:
        import onnx

        self._onnx = onnx
        self.nodes: list[Any] = []
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        # By name: a stored matrix or a stack of them, and whether the name is of its transpose.
        self._matrices = {
            name: (name, False)
            for name, tensor in self.stored.items()
            if len(tensor.dims) >= 2 and tensor.data_type == onnx.TensorProto.FLOAT
        }
        self._rounded_states: dict[str, tuple[str, str]] = {}
        self._rounded_matrices: dict[tuple[str, bool, int], tuple[str, str]] = {}

    def rewrite(self, node: Any) -> None:
        given = {one.name: self._onnx.helper.get_attribute_value(one) for one in node.attribute}
        first, second, third = (*node.input, "", "", "")[:3]
        is_linear = node.op_type == "MatMul" or (
            node.op_type == "Gemm"
            and (given.get("transA", 0), given.get("alpha", 1), given.get("beta", 1)) == (0, 1, 1)
        )
        if is_linear and self._is_matrix(second):
            result = self._product(first, second, bool(given.get("transB")))
            result = self._node("Add", result, third) if third else result
        elif node.op_type == "Gather" and first in self._matrices and not given.get("axis"):
            table, scales = self._rounded_matrix(first, False, axis=-1)
            rows = self._node("Cast", self._node("Gather", table, second), to=1)
            result = self._node("Mul", rows, self._node("Gather", scales, second))
        else:
            swaps = node.op_type == "Transpose" and given.get("perm", [1, 0]) == [1, 0]
            if swaps and self._is_matrix(first):
                name, is_transposed = self._matrices[first]
                self._matrices[node.output[0]] = name, not is_transposed
            self.nodes.append(node)
            return
        assert self.nodes[-1].output == [result]
        self.nodes[-1].output[0] = node.output[0]

    def _is_matrix(self, name: str) -> bool:
        return name in self._matrices and len(self.stored[self._matrices[name][0]].dims) == 2

    def _product(self, x: str, matrix: str, transposed: bool) -> str:
        states, largest = self._rounded(x)
        weights, scales = self._rounded_matrix(matrix, transposed, axis=0)
        step, zero = self._store(np.float32(1 / LARGEST_STATE)), self._store(np.uint8(128))
        product = self._node(
            "MatMulIntegerToFloat", states, weights, step, scales, zero, domain=CONTRIB
        )
        return self._node("Mul", product, largest)

    def _rounded(self, x: str) -> tuple[str, str]:
        """The states as bytes, and the largest magnitude in each."""
        if x not in self._rounded_states:
            last = self._store(np.array([-1], np.int64))
            high, low = self._node("ReduceMax", x, last), self._node("ReduceMin", x, last)
            least = self._store(np.float32(LEAST_SCALE))
            largest = self._node("Max", high, self._node("Neg", low), least)
            unit = self._node("Mul", x, self._node("Reciprocal", largest))
            step, zero = self._store(np.float32(1 / LARGEST_STATE)), self._store(np.uint8(128))
            self._rounded_states[x] = self._node("QuantizeLinear", unit, step, zero), largest
        return self._rounded_states[x]

    def _rounded_matrix(self, alias: str, transposed: bool, axis: int) -> tuple[str, str]:
        """Its bytes and their scales, which are shared along axis 0 for a product, or else -1."""
        name, is_transposed = self._matrices[alias]
        key = name, is_transposed != transposed, axis
        if key not in self._rounded_matrices:
            matrix = self._onnx.numpy_helper.to_array(self.stored[name])
            matrix = matrix.T if key[1] else matrix
            largest = np.abs(matrix).max(axis, keepdims=bool(axis)).clip(LEAST_SCALE)
            scales = largest / (LARGEST_STATE if axis else LARGEST_WEIGHT)
            rounded = np.rint(matrix / scales).astype(np.int8)
            self._rounded_matrices[key] = self._store(rounded), self._store(scales)
        return self._rounded_matrices[key]

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"int8_{kind}_{len(self.nodes)}"
        self.nodes.append(self._onnx.helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def _store(self, value: Any) -> str:
        name = f"int8_{len(self.stored)}"
        self.stored[name] = self._onnx.numpy_helper.from_array(np.asarray(value), name)
        return name
