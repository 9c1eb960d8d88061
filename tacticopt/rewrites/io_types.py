"""Narrower inputs and outputs: casts, and a picture's scaling and layout, at a graph's ends.

A picture becomes Cast, Transpose, Mul, Add. The Cast is first, since TensorRT has uint8 only as the
type of an input or an output. The arithmetic is the host's own, in FP32, so the model sees the very
values that the reference saw.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import ModelProto

from tacticopt.core.records.interface import channels_last
from tacticopt.core.records.request import InputType
from tacticopt.model.compatibility import make_compatible
from tacticopt.model.graph import all_tensors, opset_of
from tacticopt.model.ir_model import Tensor, as_written, fresh_name, put_first, save_ir
from tacticopt.model.node_names import read_with_node_names
from tacticopt.model.weights import is_external

# The key in a model's metadata, for the outputs that the builder is to make FP16.
_HALF_OUTPUTS = "tacticopt.fp16_outputs"
# The first opset in which Mul and Add broadcast.
_OLDEST_OPSET = 7
_FLOAT = ir.DataType.FLOAT


def retype(
    path: Path,
    destination: Path,
    inputs: Mapping[str, InputType],
    outputs: Mapping[str, str],
    casts_outputs: bool,
) -> None:
    """Without `casts_outputs`, the outputs are only marked.

    A weakly typed TensorRT refuses a Cast to FP16 unless every layer may use FP16.
    """
    proto, folder = read_with_node_names(path), path.parent
    if 0 < opset_of(proto) < _OLDEST_OPSET:
        data, folder = make_compatible(path)
        proto = onnx.load_model_from_string(data)
    model = as_written(proto, folder)
    graph = model.graph
    for value in graph.inputs:
        if value.name and value.name in inputs:
            _retype_input(graph, value, inputs[value.name])
    if casts_outputs:
        for name, dtype in outputs.items():
            _retype_output(graph, name, _element_type(dtype))
    elif outputs:
        model.metadata_props[_HALF_OUTPUTS] = json.dumps(list(outputs))
    model.opset_imports.setdefault("", 13)
    if any(map(is_external, all_tensors(proto.graph))):
        save_ir(model, folder, destination)
    else:
        # Whole, since the CPU's engine would go on referring to a pool's files.
        destination.write_bytes(ir.to_proto(model).SerializeToString())


def marked_outputs(model: ModelProto) -> list[str]:
    return next((json.loads(p.value) for p in model.metadata_props if p.key == _HALF_OUTPUTS), [])


def _retype_input(graph: ir.Graph, given: ir.Value, kind: InputType) -> None:
    """The input keeps its name, and its readers get what the new nodes make of it."""
    own, narrow = given.dtype, _element_type(kind.dtype)
    given.type = ir.TensorType(narrow)
    # A Cast to the new type may as well read the input itself.
    reads = [use for use in given.uses() if kind.is_pixels or not _is_cast(use.node, narrow)]
    if not (reads or kind.is_pixels):
        return
    nodes: list[ir.Node] = []

    def add(operator: str, label: str, *operands: ir.Value, **attributes: Any) -> ir.Value:
        result = ir.Value(name=fresh_name(graph, given.name, label))
        nodes.append(_node(graph, operator, operands, result, **attributes))
        return result

    def constant(label: str, values: tuple[float, ...]) -> ir.Value:
        array = np.array(values, np.float32).reshape((-1, 1, 1) if kind.is_transposed else -1)
        return add("Constant", label, value=ir.tensor(array))

    last = add("Cast", "widened", given, to=_FLOAT if kind.is_pixels else own)
    if kind.is_pixels:
        if kind.is_transposed:
            assert given.shape is not None
            axes = channels_last(tuple(range(len(given.shape))))
            given.shape = ir.Shape([given.shape[axis] for axis in axes])
            last = add("Transpose", "channels_first", last, perm=np.argsort(axes).tolist())
        if set(kind.factors) != {1}:
            last = add("Mul", "scaled", last, constant("factors", kind.factors))
        if any(kind.terms):
            last = add("Add", "shifted", last, constant("terms", kind.terms))
        if own != _FLOAT:
            last = add("Cast", "converted", last, to=own)
    for reader, position in reads:
        reader.replace_input_with(position, last)
    put_first(graph, nodes)


def _retype_output(graph: ir.Graph, name: str, narrow: ir.DataType) -> None:
    wide = next(value for value in graph.outputs if value.name == name)
    if (last := wide.producer()) is not None and last.op_type == "Cast" and not wide.uses():
        # As after mixed precision, where a second Cast would only undo this one.
        last.attributes["to"], wide.type = ir.AttrInt64("to", narrow), ir.TensorType(narrow)
        return
    result = ir.Value(name=name, type=ir.TensorType(narrow), shape=wide.shape)
    for position in [at for at, each in enumerate(graph.outputs) if each is wide]:
        graph.outputs[position] = result
    wide.name = fresh_name(graph, name, "wide")
    graph.append(_node(graph, "Cast", [wide], result, to=narrow))


def _is_cast(node: ir.Node, to: ir.DataType) -> bool:
    return node.op_type == "Cast" and node.attributes.get_int("to") == to


def _node(
    graph: ir.Graph, operator: str, operands: Sequence[Tensor], result: ir.Value, **given: Any
) -> ir.Node:
    name = fresh_name(graph, result.name, operator)
    return ir.node(operator, operands, given, outputs=[result], name=name)


def _element_type(dtype: str) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))
