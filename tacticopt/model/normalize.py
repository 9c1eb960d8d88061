"""Parsing a model: its wiring is checked, its functions are inlined and its nodes sorted."""

from collections import defaultdict
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import onnx.inliner
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorShapeProto, ValueInfoProto

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Spelling
from tacticopt.model.formats import HEAD_BYTES, not_onnx, refuse_other_formats
from tacticopt.model.graph import opset_of, subgraphs

OLDEST_PARSED_OPSET = 7
# Protocol buffers stop parsing at 100 nested messages, of which each subgraph takes three.
DEEPEST_SUBGRAPH = 30
_TOO_DEEP = f"its branches and loops nest more than {DEEPEST_SUBGRAPH} deep."
_FEWER_LEVELS = "Export it with fewer levels, for example by tracing instead of scripting."
_EXPORT_AGAIN = "Export it again. If a tool has edited it since, check that tool's output."


def decode_model(data: bytes, path: Path) -> ModelProto:
    """The model exactly as its file has it."""
    refuse_other_formats(data[:HEAD_BYTES], path)
    try:
        model = onnx.load_model_from_string(data)
    except (DecodeError, UnicodeError):
        _check_depth(data, path.name)
        model = ModelProto()
    if not (model.graph.output and model.opset_import):
        raise not_onnx(path, len(data))
    return model


def parse_model(data: bytes, path: Path) -> ModelProto:
    """Parse and normalize a model: local functions inlined, nodes sorted topologically."""
    return normalized(decode_model(data, path), path.name)


def refused_spellings(model: ModelProto) -> tuple[Spelling, ...]:
    """What a model has that some parser takes only in its compatibility copy."""
    found: dict[Spelling, object] = {
        "opset": 0 < opset_of(model) < OLDEST_PARSED_OPSET,
        "local functions": model.functions,
        "sizes of 0": _zero_dims(_fed_inputs(model.graph)),
    }
    return tuple(name for name, has_it in found.items() if has_it)


def normalized(model: ModelProto, file_name: str) -> ModelProto:
    try:
        if model.functions:
            model = _inlined(model)
        for name, reader in _arrange(model.graph, 0).items():
            raise InputError(f"{reader} reads {name!r}, which nothing makes.", _EXPORT_AGAIN)
    except InputError as error:
        raise InputError(f"{file_name} is not a usable model: {error.cause}", error.cure) from error
    _make_zero_dims_dynamic(model.graph)
    return model


def _check_depth(data: bytes, file_name: str) -> None:
    """Raise if a file failed to parse because of deep nesting, which protobuf does not report."""
    with suppress(DecodeError):
        graphs = _fields([data], ModelProto.GRAPH_FIELD_NUMBER)
        for _ in range(DEEPEST_SUBGRAPH + 1):
            nodes = _fields(graphs, GraphProto.NODE_FIELD_NUMBER)
            attributes = _fields(nodes, NodeProto.ATTRIBUTE_FIELD_NUMBER)
            graphs = _fields(attributes, AttributeProto.G_FIELD_NUMBER)
        if graphs:
            raise InputError(f"{file_name} is not a usable model: {_TOO_DEEP}", _FEWER_LEVELS)


def describe(node: NodeProto) -> str:
    domain = f" of the domain {node.domain}" if node.domain else ""
    return f"node {node.name or next(iter(node.output), '')!r}, operator {node.op_type}{domain}"


def _make_zero_dims_dynamic(graph: GraphProto) -> None:
    """Some exporters declare a dynamic dimension as 0, which shape inference takes for empty."""
    if _zero_dims(inputs := _fed_inputs(graph)):
        for dim in _zero_dims([*inputs, *graph.value_info, *graph.output]):
            dim.ClearField("dim_value")


def _fed_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    stored = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in stored]


def _zero_dims(values: list[ValueInfoProto]) -> list[TensorShapeProto.Dimension]:
    dims = (dim for value in values for dim in value.type.tensor_type.shape.dim)
    return [dim for dim in dims if dim.HasField("dim_value") and not dim.dim_value]


def _fields(messages: list[bytes], number: int) -> list[bytes]:
    fields = (field for data in messages for field in UnknownFieldSet(Empty.FromString(data)))
    return [f.data for f in fields if f.field_number == number and isinstance(f.data, bytes)]


def _inlined(model: ModelProto) -> ModelProto:
    try:
        return onnx.inliner.inline_local_functions(model)
    except (onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        raise InputError(f"its functions cannot be expanded: {error}", _EXPORT_AGAIN) from error


def _arrange(graph: GraphProto, depth: int) -> dict[str, str]:
    """Sort the nodes topologically. Returns each outer-scope tensor read, with its consumer."""
    if depth > DEEPEST_SUBGRAPH:
        raise InputError(_TOO_DEEP, _FEWER_LEVELS)
    given = {each.name for each in (*graph.input, *graph.initializer)}
    given |= {sparse.values.name for sparse in graph.sparse_initializer}
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    _check_text(*given, *makers)
    outside = {v.name: "an output" for v in graph.output if v.name not in makers}
    needs: dict[int, list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        _check_text(node.name, node.op_type, node.domain)
        if not node.output or (node.op_type in ("Gather", "Identity") and not node.input):
            raise InputError(f"{describe(node)}, lacks its inputs or outputs.", _EXPORT_AGAIN)
        reads = dict.fromkeys(filter(None, node.input), "")
        for inner in subgraphs(node):
            reads |= _arrange(inner, depth + 1)
        needs[index] = [makers[name] for name in reads if name in makers and name not in given]
        for name, reader in reads.items():
            if name not in makers and name not in given:
                outside[name] = reader or f"{describe(node)},"
    if any(maker >= index for index, earlier in needs.items() for maker in earlier):
        try:
            order = TopologicalSorter(needs).static_order()
            places = {id(nodes[index]): place for place, index in enumerate(order)}
        except CycleError as error:
            node = nodes[error.args[1][0]]
            raise InputError(f"{describe(node)}, depends on itself.", _EXPORT_AGAIN) from error
        graph.node.sort(key=lambda node: places[id(node)])
    return {name: reader for name, reader in outside.items() if name not in given}


def _check_text(*names: str | bytes) -> None:
    """Refuse names that are not UTF-8, which protobuf returns as bytes."""
    for name in names:
        if isinstance(name, bytes):
            raise InputError(f"the name {name[:80]!r} is not UTF-8.", _EXPORT_AGAIN)
