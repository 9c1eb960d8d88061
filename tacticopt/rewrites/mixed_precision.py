"""Rewrites a model to compute in FP16 or BF16, for a TensorRT that takes types from the graph.

Only listed operators that depend on input data are lowered, so shape arithmetic, thresholds and
unknown operators keep FP32. Inputs and outputs keep their names and types.
"""

from collections import ChainMap
from collections.abc import Collection
from pathlib import Path

import ml_dtypes
import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tacticopt.core.tensors import Array
from tacticopt.model.element_types import float_tensors, tied_tensors
from tacticopt.model.graph import (
    Flow,
    FreshNames,
    all_graphs,
    carries_values,
    constants,
    drop_unread,
    is_small,
    subgraphs,
)
from tacticopt.model.node_names import descendants_of, read_with_node_names
from tacticopt.model.nodes import DEFAULT_DOMAINS, opset_of
from tacticopt.model.weights import WeightPool, read_array

_TYPES: dict[str, int] = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}

# Where the time goes: always lowered.
_HEAVY = frozenset({"Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
# Lowered unless all of their data comes from operators that were left in FP32. That keeps the
# variance of a spelled-out normalization, from its Pow to its Sqrt, out of FP16's narrow range.
_LIGHT = frozenset(
    """
    Abs Add AveragePool BatchNormalization Clip Concat DepthToSpace Div Dropout Elu Erf Expand
    Flatten Gather GatherElements Gelu GlobalAveragePool GlobalMaxPool GroupNormalization
    HardSigmoid HardSwish Identity InstanceNormalization LayerNormalization LeakyRelu LRN Max
    MaxPool Min Mish Mul Neg Pad PRelu ReduceMax ReduceMean ReduceMin Relu Reshape Resize
    RMSNormalization Selu Sigmoid Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze Sub Sum
    Swish Tanh Tile Transpose Trilu Unsqueeze Upsample Where
    """.split()  # noqa: SIM905
)
# TensorRT's parser takes these in FP16 but not in BF16.
_NOT_IN_BF16 = frozenset({"HardSwish"})
# Their other float inputs are parameters, which must stay FP32.
_FIRST_INPUT_ONLY = frozenset({"Dropout", "Resize", "Upsample"})
# Values that these hand on are no larger than the model's own inputs.
_HARMLESS = frozenset({"Cast", "CastLike", "If", "Loop", "Scan"})


def convert_model(
    source: Path, destination: Path, precision: str, fp32_nodes: Collection[str] = ()
) -> None:
    """Write the model at `precision` to `destination`, whose folder is a `WeightPool`."""
    model = read_with_node_names(source)
    pool = WeightPool(destination.parent)
    converter = _Converter(model, _TYPES[precision], source.parent, pool)
    converter.convert(model.graph, None, descendants_of(fp32_nodes, model.graph))
    drop_unread(model.graph)
    pool.save(model, source.parent, destination)


def lower_array(array: Array, element_type: int) -> Array:
    """Finite values stay finite (mask biases), and a lone epsilon stays above zero."""
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    limits = ml_dtypes.finfo(dtype)
    largest, smallest = float(limits.max), float(limits.smallest_subnormal)
    if array.size == 1 and 0 < abs(array.item()) < smallest:
        array = np.asarray(np.copysign(smallest, array))
    # Straight into the result, since one table may be most of a model.
    lowered = np.empty(array.shape, dtype)
    np.clip(array, -largest, largest, out=lowered, casting="unsafe")
    np.copyto(lowered, array, casting="unsafe", where=np.isinf(array))
    return lowered


class _Scope:
    """The FP32 and the lowered version of each tensor, as far as one graph can see them."""

    def __init__(self, graph: GraphProto, outer: "_Scope | None") -> None:
        self.graph = graph
        self.nodes: list[NodeProto] = []
        self.constants: ChainMap[str, TensorProto] = ChainMap(constants(graph))
        self.lowered: ChainMap[str, str] = ChainMap()
        # For tensors whose producer was lowered: the cast back, or None while there is none.
        self.raised: ChainMap[str, str | None] = ChainMap()
        if outer:
            self.constants.maps += outer.constants.maps
            self.lowered.maps += outer.lowered.maps
            self.raised.maps += outer.raised.maps


class _Converter:
    def __init__(self, model: ModelProto, low: int, folder: Path, pool: WeightPool) -> None:
        self._low = low
        self._folder = folder
        self._pool = pool
        self._floats = float_tensors(model)
        self._opset = opset_of(model)
        stored = {tensor.name for tensor in model.graph.initializer}
        # A loop body's own inputs count as data too.
        sources = {v.name for graph in all_graphs(model.graph) for v in graph.input} - stored
        self._data = Flow(model.graph).reach(sources, carries_values)
        self._wide: set[str] = set()
        self._fresh = FreshNames(model.graph)

    def convert(self, graph: GraphProto, outer: _Scope | None, kept: Collection[str]) -> None:
        scope = _Scope(graph, outer)
        results = {value.name for value in graph.output}
        for node in graph.node:
            for inner in subgraphs(node):
                # A branch or a loop is kept or lowered as a whole.
                within = {each.name for each in inner.node} if node.name in kept else set()
                self.convert(inner, scope, within)
            is_lowerable = self._should_lower(node)
            if is_lowerable and node.name not in kept:
                self._lower(node, scope, results)
                continue
            if not is_lowerable and node.op_type not in _HARMLESS:
                self._wide.update(node.output)
            for position, name in enumerate(node.input):
                # A shape can be read from either version, and a cast just for that costs time.
                reads_shape = not carries_values(node, position) and name in scope.raised
                node.input[position] = (
                    scope.lowered[name] if reads_shape else self._full(name, scope)
                )
            scope.nodes.append(node)
        for value in graph.output:
            value.name = self._full(value.name, scope)
        rewritten = GraphProto(
            node=scope.nodes, value_info=[v for v in graph.value_info if v.name not in scope.raised]
        )
        for field in ("node", "value_info"):
            graph.ClearField(field)
            getattr(graph, field).extend(getattr(rewritten, field))

    def _should_lower(self, node: NodeProto) -> bool:
        if node.domain not in DEFAULT_DOMAINS or node.op_type not in _HEAVY | _LIGHT:
            return False
        if self._low == TensorProto.BFLOAT16 and node.op_type in _NOT_IN_BF16:
            return False
        if node.output[0] not in self._data or node.output[0] not in self._floats:
            return False
        for group in tied_tensors(node, self._opset):
            if 0 < sum(name in self._floats for name in group) < len(group):
                return False
        data = [name for name in node.input if name in self._data and name in self._floats]
        return node.op_type in _HEAVY or not data or not self._wide.issuperset(data)

    def _lower(self, node: NodeProto, scope: _Scope, results: set[str]) -> None:
        operands = node.input[:1] if node.op_type in _FIRST_INPUT_ONLY else node.input[:]
        for position, name in enumerate(node.input):
            is_operand = position < len(operands) and name in self._floats
            node.input[position] = (self._lowered if is_operand else self._full)(name, scope)
        produced = [name for name in node.output if name in self._floats]
        for name in produced:
            scope.lowered[name], scope.raised[name] = self._fresh(name, "low"), None
        node.output[:] = [scope.lowered[name] if name in produced else name for name in node.output]
        scope.nodes.append(node)
        for name in produced:
            if name in results:
                scope.raised[name] = self._cast(scope.lowered[name], name, TensorProto.FLOAT, scope)

    def _lowered(self, name: str, scope: _Scope) -> str:
        if name not in scope.lowered:
            twin = scope.lowered[name] = self._fresh(name, "low")
            if name in scope.constants:
                self._store(twin, read_array(scope.constants[name], self._folder), scope)
            else:
                self._cast(name, twin, self._low, scope)
        return scope.lowered[name]

    def _full(self, name: str, scope: _Scope) -> str:
        if name not in scope.raised:
            return name
        twin = scope.raised[name] or self._cast(
            scope.lowered[name], self._fresh(name, "fp32"), TensorProto.FLOAT, scope
        )
        scope.raised[name] = twin
        return twin

    def _store(self, name: str, array: Array, scope: _Scope) -> None:
        tensor = numpy_helper.from_array(lower_array(array, self._low), name)
        if not is_small(tensor):
            self._pool.place(tensor, tensor.raw_data)
        scope.graph.initializer.append(tensor)

    def _cast(self, source: str, result: str, element_type: int, scope: _Scope) -> str:
        name = self._fresh(result, "cast")
        scope.nodes.append(helper.make_node("Cast", [source], [result], name, to=element_type))
        return result
