"""A model as onnx-ir, with its weights left on disk until a pass reads them.

onnx-ir's own reader refuses external data behind symbolic links, which model caches use.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import ModelProto, SparseTensorProto, TensorProto, helper, numpy_helper

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array
from tacticopt.model.graph import DEFAULT_DOMAINS, all_graphs, all_nodes, is_small
from tacticopt.model.node_names import read_with_node_names
from tacticopt.model.weights import WeightPool, read_array, read_bytes

# From this version on, weights need not be listed among the inputs.
_OLDEST_IR = 4
# A protobuf holds 2 GiB.
_LARGEST_WHOLE = 1900 << 20
# The key, in a graph's `meta`, of the names that its nodes and tensors have.
_TAKEN = "tacticopt.taken"
# The key, in a branch's or a loop body's `meta`, of the node that holds it.
_HOLDER = "tacticopt.holder"

# None is an optional input that was left out.
Tensor = ir.Value | None
Stored = dict[Tensor, ir.TensorProtocol]
# Whether a walk goes on through this input of this node.
Passes = Callable[[ir.Node, int], bool]

# onnx-ir's warnings are meant for the authors of exporters, not for our users.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


class _ExternalTensor(ir.TensorProtoTensor):
    """An external data tensor that is read on demand, and serializes as its original reference."""

    def __init__(self, proto: TensorProto, folder: Path) -> None:
        super().__init__(proto)
        self._folder = folder

    def numpy(self) -> Array:
        return read_array(self.raw, self._folder)

    def tobytes(self) -> bytes:
        return read_bytes(self.raw, self._folder)


def to_ir(proto: ModelProto, folder: Path) -> ir.Model:
    """Like `as_written`, and every top-level constant becomes an initializer."""
    model = _read(proto, folder)
    for each in model.graph:
        if each.op_type == "Constant":
            lift_constant(each, model.graph)
    return model


def lift_constant(constant: ir.Node, top: ir.Graph) -> bool:
    """Make a Constant node an initializer of the top graph, unless it is its graph's result."""
    (old,), graph = constant.outputs, constant.graph
    if (
        graph is None
        or old.is_graph_output()
        or not (tensor := ir.convenience.get_const_tensor(old))
    ):
        return False
    name = old.name or "" if graph is top else fresh_name(top, old.name, "lifted")
    graph.remove(constant)
    old.replace_all_uses_with(add_initializer(top, name, tensor))
    return True


def as_written(proto: ModelProto, folder: Path) -> ir.Model:
    """The model with its own nodes under their own names. No initializer is an input."""
    for node in all_nodes(proto.graph):
        # onnx-ir makes up a name that is absent, and keeps one that is empty.
        node.name = node.name or ""
    return _read(proto, folder)


def read_ir(path: Path) -> ir.Model:
    """The file `as_written`, with a unique name for each top-level node."""
    return as_written(read_with_node_names(path), path.parent)


def graphs_of(model: ir.Model) -> list[ir.Graph]:
    """Outermost first."""
    return [model.graph, *model.graph.subgraphs()]


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for each in node.attributes.values():
        if each.type == ir.AttributeType.GRAPH:
            found.append(each.as_graph())
        elif each.type == ir.AttributeType.GRAPHS:
            found += each.as_graphs()
    return found


def top_graph(node: ir.Node) -> ir.Graph:
    """The model's own graph, also for a node in a branch or a loop."""
    assert node.graph is not None
    return top_graph(node.graph.meta[_HOLDER]) if _HOLDER in node.graph.meta else node.graph


def opset_in(graph: ir.Graph) -> int:
    return max(graph.opset_imports.get(domain, 0) for domain in DEFAULT_DOMAINS)


def stored_tensors(model: ir.Model) -> Stored:
    """Initializers, the results of Constant nodes, and their Identities in the same graph."""
    stored: Stored = {}
    for graph in graphs_of(model):
        made = (node.outputs[0] for node in graph if node.op_type == "Constant" and node.attributes)
        own: Stored = {
            value: tensor
            for value in (*graph.initializers.values(), *made)
            if (tensor := ir.convenience.get_const_tensor(value)) is not None
        }
        for node in graph:
            if node.op_type == "Identity" and node.inputs[0] in own:
                own[node.outputs[0]] = own[node.inputs[0]]
        stored |= own
    return stored


def name_of(each: Tensor | ir.Node) -> str:
    return (each and each.name) or ""


def reads_values(node: ir.Node, _position: int = 0) -> bool:
    """Whether its results depend on an input's values, and not on its shape alone."""
    return node.op_type not in ("Shape", "Size")


def reads(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and the tensors of its own graph that its subgraphs use."""
    inner = (each for graph in subgraphs_of(node) for each in graph.all_nodes())
    read = (tensor for each in (node, *inner) for tensor in each.inputs if tensor)
    return [tensor for tensor in read if tensor.graph is node.graph]


def readers(tensors: Iterable[Tensor]) -> Iterator[tuple[ir.Node, int]]:
    """Each read, with its position. An If or a Loop reads the results of its graphs, at -1."""
    for tensor in filter(None, tensors):
        yield from tensor.uses()
        if tensor.is_graph_output() and tensor.graph is not None and _HOLDER in tensor.graph.meta:
            yield tensor.graph.meta[_HOLDER], -1


def downstream(starts: Iterable[Tensor], passes: Passes = reads_values) -> set[Tensor]:
    """`starts`, and all that comes of them through the inputs that `passes` admits."""
    reached = set(starts)
    frontier = list(reached)
    while frontier:
        for node, position in readers([frontier.pop()]):
            if passes(node, position):
                frontier += (each for each in node.outputs if each not in reached)
                reached.update(node.outputs)
    return reached


def fresh_name(top: ir.Graph, stem: str | None, suffix: str) -> str:
    """One that no node or tensor has, in the model's top graph or within it."""
    if _TAKEN not in top.meta:
        nodes = list(top.all_nodes())
        given = (v for g in (top, *top.subgraphs()) for v in (*g.inputs, *g.initializers.values()))
        made = (value for node in nodes for value in node.outputs)
        top.meta[_TAKEN] = {node.name for node in nodes} | {v.name for v in (*given, *made)}
    spellings = (f"{stem}/{suffix}{number or ''}" for number in count())
    name = next(each for each in spellings if each not in top.meta[_TAKEN])
    top.meta[_TAKEN].add(name)
    return name


def add_initializer(graph: ir.Graph, name: str, data: Array | ir.TensorProtocol) -> ir.Value:
    tensor = ir.Tensor(np.asarray(data)) if isinstance(data, np.ndarray | np.generic) else data
    value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
    graph.register_initializer(value)
    return value


def named_node(operator: str, inputs: Sequence[Tensor], name: str, **given: Any) -> ir.Node:
    """A node with one result. Both are called `name`."""
    return ir.node(operator, inputs, given, outputs=[ir.Value(name=name)], name=name)


def add_before(
    anchor: ir.Node, operator: str, inputs: Sequence[Tensor], name: str, **given: Any
) -> ir.Value:
    """The result of a new `named_node`."""
    anchor.prepend(node := named_node(operator, inputs, name, **given))
    return node.outputs[0]


def put_first(graph: ir.Graph, nodes: Sequence[ir.Node]) -> None:
    if len(graph):
        graph.insert_before(graph[0], nodes)
    else:
        graph.extend(nodes)


def converted(tensor: ir.TensorProtocol, to: ir.DataType) -> ir.LazyTensor:
    """It is computed only as it is saved, so that one weight is in memory at a time."""

    def compute() -> ir.TensorProtocol:
        with np.errstate(over="ignore"):
            return ir.Tensor(tensor.numpy().astype(to.numpy()), to)

    return ir.LazyTensor(compute, to, ir.Shape(tensor.shape.numpy()))


def drop_unread_constants(model: ir.Model) -> None:
    """onnx-ir's own pass also changes the nodes that stay, and skips the weights of branches."""
    for graph in reversed(graphs_of(model)):
        for node in reversed(graph):
            if node.op_type in ("Constant", "Identity") and _is_unread(node.outputs[0]):
                graph.remove(node, safe=True)
        for name in [name for name, value in graph.initializers.items() if _is_unread(value)]:
            del graph.initializers[name]


def save_ir(model: ir.Model, source_folder: Path, destination: Path) -> None:
    """Save into a `WeightPool`, one tensor at a time. `model` is unusable afterwards."""
    pool = WeightPool(destination.parent)
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        assert tensor is not None
        placed = TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
        is_plain = not isinstance(tensor, _ExternalTensor | ir.StringTensor)
        if is_plain and not is_small(placed):
            pool.place(placed, tensor.tobytes())
            value.const_value = ir.TensorProtoTensor(placed)
    pool.save(ir.to_proto(model), source_folder, destination)


def save_like(model: ir.Model, source: Path, destination: Path) -> None:
    """Whole if `source` is, since the CPU's engine would go on referring to a pool's files."""
    stored = (value.const_value for value in model.graph.initializers.values())
    is_large = source.stat().st_size > _LARGEST_WHOLE
    if is_large or any(isinstance(tensor, _ExternalTensor) for tensor in stored):
        save_ir(model, source.parent, destination)
    else:
        destination.write_bytes(ir.to_proto(model).SerializeToString())


def _read(proto: ModelProto, folder: Path) -> ir.Model:
    try:
        _make_dense(proto, folder)
        return _connected(ir.from_proto(proto), folder)
    except (ir.serde.SerdeError, LookupError, TypeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(
            f"The model's graph is malformed: {str(cause).split('. ')[0]}.", "Export it again."
        ) from error


def _connected(model: ir.Model, folder: Path) -> ir.Model:
    model.ir_version = max(model.ir_version, _OLDEST_IR)
    if "ai.onnx" in model.opset_imports:
        # onnx-ir writes the nodes' domain in its short form.
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    for graph in graphs_of(model):
        given = [value for value in graph.inputs if not value.is_initializer()]
        graph.inputs.clear()
        graph.inputs.extend(given)
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = _readable(value.const_value, folder)
        for node in graph:
            for inner in subgraphs_of(node):
                inner.meta[_HOLDER] = node
            for name, each in list(node.attributes.items()):
                if isinstance(each.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, _readable(each.value, folder))
        if graph is not model.graph:
            _connect_outer_results(graph, model.graph)
    return model


def _make_dense(proto: ModelProto, folder: Path) -> None:
    """onnx-ir cannot read ONNX's sparse format."""

    def dense(sparse: SparseTensorProto) -> TensorProto:
        values, places = (read_array(each, folder) for each in (sparse.values, sparse.indices))
        array = np.zeros(sparse.dims, values.dtype)
        array.flat[places if places.ndim == 1 else np.ravel_multi_index(places.T, array.shape)] = (
            values
        )
        return numpy_helper.from_array(array, sparse.values.name)

    for graph in all_graphs(proto.graph):
        graph.initializer.extend(map(dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
        for each in (a for node in graph.node for a in node.attribute if a.name == "sparse_value"):
            each.CopyFrom(helper.make_attribute("value", dense(each.sparse_tensor)))


def _readable(external: ir.ExternalTensor, folder: Path) -> ir.TensorProtoTensor:
    tensor = ir.serde.serialize_tensor(external)
    if not is_small(tensor):
        return _ExternalTensor(tensor, folder)
    # Shape inference reads small constants, and only from the model itself.
    return ir.TensorProtoTensor(numpy_helper.from_array(read_array(tensor, folder), tensor.name))


def _connect_outer_results(branch: ir.Graph, top: ir.Graph) -> None:
    """A branch may return an outer tensor as it is, which onnx-ir reads as another tensor."""
    for result in branch.outputs:
        if not (result.producer() or result.is_graph_input() or result.is_initializer()):
            outer = ir.convenience.create_value_mapping(top).get(result.name or "")
            result.name = fresh_name(top, result.name, "result")
            branch.append(ir.node("Identity", [outer], outputs=[result], name=result.name))


def _is_unread(value: ir.Value) -> bool:
    return not (value.uses() or value.is_graph_output())
