"""Writes an encoder as an ONNX graph with dynamic batch and sequence axes, in float32 or int8.

In the int8 graph, each token is rounded by its own scale. ONNX Runtime's quantiser has one scale
for a whole batch, with which a text's answer depends on the other texts, so we rewrite the graph.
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

from loopfold.data.text.tokenizer import read_backend
from loopfold.errors import require, require_extra
from loopfold.files import write_text, writing
from loopfold.folders import staged
from loopfold.interop.tokenizers import self_contained
from loopfold.models.encoder import Encoder
from loopfold.models.stored import CONFIG, ONNX_FILES, TOKENIZER, stored_tokenizer

log = logging.getLogger(__name__)

MODULES = "onnx", "onnxscript", "onnxruntime"  # what the extra "onnx" installs
GRAPH = "model.onnx"
TOLERANCE = 1e-3  # for a graph's difference from its model, as a share of the largest output
CHECKED_SHAPES = ((1, 1), (3, 6), (2, 37))
LENGTH_STEP = 4  # texts whose lengths round up to the same multiple of it may share a batch
# Weights have seven bits, since on a processor without VNNI sums of eight-bit products saturate.
LARGEST_WEIGHT, LARGEST_STATE = 63, 127
LEAST_SCALE = 1e-20  # for a row of zeros
CONTRIB = "com.microsoft"


def export_onnx(model: Encoder, out: Path) -> dict[str, Any]:
    """Adds the graph and its tokenizer to `out`, which may be the model's own folder.

    The caller must hold the folder's lock.
    """
    require_extra("onnx", "exporting to ONNX", *MODULES)
    stored, name = stored_tokenizer(out), TOKENIZER
    require(
        stored is None or _vocabulary(stored) == _vocabulary(model.tokenizer_json),
        f"{out} has another model's {TOKENIZER}, which would be overwritten; use another --out",
    )
    if stored is not None and (out / CONFIG).exists():
        name = f"onnx_{TOKENIZER}"
        log.info("%s belongs to the model, so the graph's tokenizer is %s.", TOKENIZER, out / name)
    with staged(out, ONNX_FILES) as scratch:
        if model.tokenizer_json is not None:
            length = model.encoder_config.max_length or model.config.context
            tokenizer = self_contained(
                model.tokenizer_json, length, model.encoder_config.text_prefix
            )
            write_text(scratch / name, tokenizer)
        graph = _Exported(model, to_serve=False)
        difference = _write_graph(graph, scratch / GRAPH)
    return {
        "out": str(out / GRAPH),
        "inputs": " ".join(graph.inputs),
        "outputs": " ".join(graph.outputs),
        "largest_difference": difference,
    }


def _vocabulary(tokenizer_json: str | None) -> dict[str, int] | None:
    return None if tokenizer_json is None else read_backend(tokenizer_json, TOKENIZER).get_vocab()


def write_int8(model: Encoder, path: Path) -> None:
    """Writes a graph that quantises weights by channel, embeddings by row and states by token."""
    config = model.config
    may_overrun = config.learned_positions and config.context % LENGTH_STEP
    length_step = 1 if may_overrun or model.encoder_config.reads_padding else LENGTH_STEP
    with writing(path), tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        exact, small = Path(scratch) / "exact.onnx", Path(scratch) / path.name
        _write_graph(_Exported(model, to_serve=True), exact)
        _quantise(exact, small, length_step)
        small.replace(path)


class _Exported(nn.Module):
    """Wraps an encoder so that it takes and returns the graph's tuples of tensors."""

    def __init__(self, model: Encoder, to_serve: bool) -> None:
        super().__init__()
        self.model, head = model, model.encoder_config.head
        typed = model.encoder_config.token_types > 1 or model.config.has_relative_attention
        self.inputs = ["input_ids", "attention_mask"] + (["token_type_ids"] if typed else [])
        self.outputs = ["logits"] if head else []
        if not head or head.pretrains:
            self.outputs += ["hidden", "pooled"]
        self.activation = head and head.score_activation
        if to_serve:  # only what `pipeline` reads
            self.outputs = ["logits" if model.encoder_config.task_head() else "pooled"]
            self.activation = None
        if self.activation:
            self.outputs += ["prediction"]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        out = self.model(*inputs)._asdict()
        if self.activation:
            out["prediction"] = getattr(out["logits"], self.activation)()
        return tuple(out[name] for name in self.outputs)

    def sample(self, batch: int, tokens: int) -> tuple[Tensor, ...]:
        """Returns random inputs, in which the last sequence is padded."""
        config, generator = self.model.config, torch.Generator().manual_seed(0)
        tokens = min(tokens, config.context) if config.learned_positions else tokens
        ids = torch.randint(config.vocab_size, (batch, tokens), generator=generator)
        mask, types = torch.ones_like(ids), torch.zeros_like(ids)
        mask[-1, tokens // 2 + 1 :], types[:, tokens // 3 + 1 :] = 0, 1
        return (ids, mask, types)[: len(self.inputs)]


def _write_graph(graph: _Exported, path: Path) -> float:
    """Returns the written graph's largest difference from the model, and refuses a large one."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    model = graph.eval().model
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
    if head := model.encoder_config.head:
        program.model.metadata_props.update(task=head.task, labels=json.dumps(head.labels))
    # The exporter notes where each node came from, with the paths of this machine's source files.
    ClearMetadataAndDocStringPass()(program.model)
    program.save(path)  # past 2 GB the weights go to a second file beside it
    return _difference(graph, path)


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


def _quantise(source: Path, target: Path, length_step: int) -> None:
    """Rewrites in int8 each product with a stored matrix, and each look-up in one."""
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
        # Maps a value's name to the stored matrix (or stack) that it is, and whether transposed.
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
        """Returns the names of the states as bytes, and of the largest magnitude in each."""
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
        """Returns the names of a matrix as bytes, and of scales that are shared along `axis`."""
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
