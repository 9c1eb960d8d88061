"""Narrower inputs and outputs: casts, and a picture's scaling and layout, at a graph's ends.

A picture becomes Cast, Transpose, Mul, Add. The Cast is first, since TensorRT has uint8 only as the
type of an input or an output. The arithmetic is the host's own, in FP32, so the model sees the very
values that the reference saw.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from tacticopt.core.records.interface import channels_last
from tacticopt.core.records.request import InputType
from tacticopt.model.compatibility import make_compatible
from tacticopt.model.graph import (
    FreshNames,
    all_graphs,
    all_nodes,
    all_tensors,
    attributes,
    opset_of,
)
from tacticopt.model.node_names import read_with_node_names
from tacticopt.model.weights import WeightPool, is_external

# The key in a model's metadata, for the outputs that the builder is to make FP16.
_HALF_OUTPUTS = "tacticopt.fp16_outputs"
# The first opset in which Mul and Add broadcast.
_OLDEST_OPSET = 7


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
    model, folder = read_with_node_names(path), path.parent
    if 0 < opset_of(model) < _OLDEST_OPSET:
        data, folder = make_compatible(path)
        model = onnx.load_model_from_string(data)
    ends = _Ends(model.graph)
    for value in model.graph.input:
        if value.name in inputs:
            ends.retype_input(value, inputs[value.name])
    if casts_outputs:
        for name, dtype in outputs.items():
            ends.retype_output(name, _element_type(dtype))
    elif outputs:
        model.metadata_props.add(key=_HALF_OUTPUTS, value=json.dumps(list(outputs)))
    if not opset_of(model):
        model.opset_import.append(helper.make_opsetid("", 13))
    if any(map(is_external, all_tensors(model.graph))):
        WeightPool(destination.parent).save(model, folder, destination)
    else:
        # Whole, since the CPU's engine would go on referring to a pool's files.
        destination.write_bytes(model.SerializeToString())


def marked_outputs(model: ModelProto) -> list[str]:
    return next((json.loads(p.value) for p in model.metadata_props if p.key == _HALF_OUTPUTS), [])


class _Ends:
    """The interface keeps the tensors' names, and the model's own tensors get new ones."""

    def __init__(self, graph: GraphProto) -> None:
        self._graph = graph
        self._fresh = FreshNames(graph)
        self._node_names = {node.name for node in all_nodes(graph)}

    def retype_input(self, value: ValueInfoProto, kind: InputType) -> None:
        name, tensor = value.name, value.type.tensor_type
        own, tensor.elem_type = tensor.elem_type, _element_type(kind.dtype)
        nodes: list[NodeProto] = []

        def add(operator: str, label: str, *operands: str, **given: Any) -> str:
            nodes.append(self._node(operator, operands, self._fresh(name, label), **given))
            return str(nodes[-1].output[0])

        def constant(label: str, values: tuple[float, ...]) -> str:
            array = np.array(values, np.float32).reshape((-1, 1, 1) if kind.is_transposed else -1)
            return add("Constant", label, value=onnx.numpy_helper.from_array(array))

        if not kind.is_pixels:
            self._rename(name, wide := add("Cast", "widened", name, to=own))
            if self._skip_casts_of(wide, name, tensor.elem_type):
                return
        else:
            last = add("Cast", "widened", name, to=TensorProto.FLOAT)
            if kind.is_transposed:
                dims = [onnx.TensorShapeProto.Dimension() for _ in tensor.shape.dim]
                for copy, dim in zip(dims, tensor.shape.dim, strict=True):
                    copy.CopyFrom(dim)
                del tensor.shape.dim[:]
                tensor.shape.dim.extend(channels_last(tuple(dims)))
                order = np.argsort(channels_last(tuple(range(len(dims)))))
                last = add("Transpose", "channels_first", last, perm=order.tolist())
            if set(kind.factors) != {1}:
                last = add("Mul", "scaled", last, constant("factors", kind.factors))
            if any(kind.terms):
                last = add("Add", "shifted", last, constant("terms", kind.terms))
            if own != TensorProto.FLOAT:
                last = add("Cast", "converted", last, to=own)
            self._rename(name, last)
        for node in reversed(nodes):
            self._graph.node.insert(0, node)

    def retype_output(self, name: str, element_type: int) -> None:
        graph = self._graph
        last = next((node for node in graph.node if name in node.output), None)
        if last and last.op_type == "Cast" and not self._is_read(name):
            # As after mixed precision, where a second Cast would only undo this one.
            next(each for each in last.attribute if each.name == "to").i = element_type
        else:
            self._rename(name, wide := self._fresh(name, "wide"))
            graph.node.append(self._node("Cast", (wide,), name, to=element_type))
        for value in (*graph.output, *graph.value_info):
            if value.name == name:
                value.type.tensor_type.elem_type = element_type

    def _skip_casts_of(self, wide: str, narrow: str, element_type: int) -> bool:
        """Casts of `wide` back to its type read `narrow`. Returns whether `wide` is unread."""
        for node in all_nodes(self._graph):
            is_cast = node.op_type == "Cast" and node.input[:] == [wide]
            if is_cast and attributes(node).get("to") == element_type:
                node.input[0] = narrow
        return not self._is_read(wide)

    def _is_read(self, name: str) -> bool:
        inner = (graph for graph in all_graphs(self._graph) if graph is not self._graph)
        is_result = any(value.name == name for graph in inner for value in graph.output)
        return is_result or any(name in node.input for node in all_nodes(self._graph))

    def _rename(self, old: str, new: str) -> None:
        """Everywhere but in the top graph's inputs and outputs."""
        for node in all_nodes(self._graph):
            for names in (node.input, node.output):
                names[:] = [new if name == old else name for name in names]
        for graph in all_graphs(self._graph):
            inner = () if graph is self._graph else (*graph.input, *graph.output)
            for each in (*inner, *graph.value_info, *graph.initializer):
                if each.name == old:
                    each.name = new

    def _node(
        self, operator: str, operands: tuple[str, ...], result: str, **given: Any
    ) -> NodeProto:
        name = f"{result}/{operator}"
        while name in self._node_names:
            name += "'"
        self._node_names.add(name)
        return helper.make_node(operator, operands, [result], name, **given)


def _element_type(dtype: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
