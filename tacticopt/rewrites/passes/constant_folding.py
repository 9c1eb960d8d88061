"""Shape specialization and constant folding: compute at build time all that needs no input data.

The sizes that the request fixes are written into the graph, which makes its shape arithmetic
constant. ONNX Script folds that, with shape inference as it goes. Its evaluator is slow, so ONNX
Runtime computes the larger constants, such as resized position embeddings and attention masks.
"""

import math
from contextlib import suppress

import onnx_ir as ir
from onnx import helper, numpy_helper

from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import Array
from tacticopt.model.graph import SMALL_ELEMENTS
from tacticopt.model.node_names import ORIGINS
from tacticopt.reference.ort_session import open_session
from tacticopt.rewrites.match.editing import Replacement, infer_shapes, tidy
from tacticopt.rewrites.match.patterns import fixed_sizes, is_op, opset_of

# A larger constant is a weight, which TensorRT lays out itself, or would bloat the engine.
_MOST_ELEMENTS = 1 << 22
# Folding Q/DQ would undo the quantization.
_NEVER = ("Bernoulli", "DequantizeLinear", "Dropout", "Multinomial", "QuantizeLinear", "Random")


def matches(model: ir.Model) -> bool:
    return any(is_op(node, "Shape", "Size") or _is_foldable(node, set()) for node in model.graph)


def apply(model: ir.Model, request: Request) -> None:
    from onnxscript.optimizer import fold_constants

    declared = [(value.name, value.shape) for value in model.graph.outputs]
    for value in model.graph.inputs:
        sizes = zip(fixed_sizes(value, request), value.shape or (), strict=True)
        value.shape = ir.Shape([_open(dim) if size is None else size for size, dim in sizes])
    # An exporter's notes may hold the sizes that it traced with.
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    names = {node.name for node in model.graph}
    fold_constants(
        model, onnx_shape_inference=True, output_size_limit=SMALL_ELEMENTS, should_fold=_is_small
    )
    tidy(model)
    infer_shapes(model)
    _fold_large_constants(model)
    for node in model.graph:
        if node.name not in names:
            # ONNX Script's replacements only move data, so no recipe needs to name them.
            node.metadata_props.setdefault(ORIGINS, "[]")
    for value, (name, shape) in zip(model.graph.outputs, declared, strict=True):
        assert value.name == name
        value.shape = shape if value.shape is None else value.shape


def _open(dim: int | ir.SymbolicDim) -> ir.SymbolicDim:
    """Some exporters spell a dynamic size as -1 or 0."""
    return dim if isinstance(dim, ir.SymbolicDim) else ir.SymbolicDim(None)


def _is_small(node: ir.Node) -> bool:
    tensors = (value.const_value for value in node.inputs if value is not None)
    return not node.op_type.startswith(_NEVER) and all(
        tensor is not None and tensor.size <= SMALL_ELEMENTS for tensor in tensors
    )


def _is_foldable(node: ir.Node, computed: set[ir.Value]) -> bool:
    def is_known(value: ir.Value) -> bool:
        tensor = value.const_value
        return value in computed or (tensor is not None and tensor.size <= _MOST_ELEMENTS)

    has_subgraph = any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values())
    return (
        not (node.domain or has_subgraph or node.op_type.startswith(("Constant", *_NEVER)))
        or is_op(node, "ConstantOfShape")
    ) and all(is_known(value) for value in node.inputs if value is not None)


def _fold_large_constants(model: ir.Model) -> None:
    nodes: list[ir.Node] = []
    computed: set[ir.Value] = set()
    for node in model.graph:
        if _is_foldable(node, computed) and all(map(_fits, node.outputs)):
            nodes.append(node)
            computed.update(node.outputs)
    inner = set(nodes)
    results = [v for node in nodes for v in node.outputs if not inner.issuperset(v.consumers())]
    results = [value for value in results if not value.is_graph_output()]
    if not results:
        return
    # What ONNX Runtime cannot compute, such as BF16, stays for TensorRT to fold.
    arrays = []
    with suppress(Exception):
        arrays = _evaluate(model, nodes, results)
    for value, array in zip(results, arrays, strict=False):
        producer = value.producer()
        assert producer is not None
        value.replace_all_uses_with(Replacement(producer).constant(array))


def _fits(value: ir.Value) -> bool:
    shape = value.shape
    is_sized = isinstance(value.type, ir.TensorType) and shape is not None and shape.is_static()
    return is_sized and shape is not None and math.prod(shape.numpy()) <= _MOST_ELEMENTS


def _evaluate(model: ir.Model, nodes: list[ir.Node], results: list[ir.Value]) -> list[Array]:
    read = dict.fromkeys(
        v for node in nodes for v in node.inputs if v and v.const_value is not None
    )
    graph = helper.make_graph(
        [ir.serde.serialize_node(node) for node in nodes],
        "constants",
        [],
        [ir.serde.serialize_value(value) for value in results],
        [numpy_helper.from_array(v.const_value.numpy(), v.name) for v in read if v.const_value],
    )
    opsets = [helper.make_opsetid("", opset_of(model))]
    proto = helper.make_model_gen_version(graph, opset_imports=opsets)
    proto.ir_version = max(proto.ir_version, min(model.ir_version, 7))
    return list(open_session(proto.SerializeToString()).run(None, {}))
