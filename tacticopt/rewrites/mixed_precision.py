"""Rewrites a model to compute in FP16 or BF16, for a TensorRT that takes types from the graph.

Only listed operators that depend on input data are lowered, so shape arithmetic, thresholds and
unknown operators keep FP32, as do the nodes that `precision.guards` finds. Inputs and outputs keep
their names and types.
"""

from collections import ChainMap
from collections.abc import Collection
from pathlib import Path

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from tacticopt.core.tensors import Array
from tacticopt.model.element_types import tied_tensors
from tacticopt.model.graph import (
    FreshNames,
    carries_values,
    constants,
    drop_unread,
    is_small,
    subgraphs,
)
from tacticopt.model.node_names import descendants_of, read_with_node_names
from tacticopt.model.nodes import opset_of
from tacticopt.model.weights import WeightPool, read_array
from tacticopt.rewrites.precision.dataflow import HEAVY, MOVES, Dataflow, key, kind, operators
from tacticopt.rewrites.precision.guards import TYPES, Guards, guard

# TensorRT-RTX 1.4 may fail to build one of these in FP32 behind a cast.
_RECURRENT = operators("GRU LSTM RNN")
# Lowered unless all of their data comes from operators that were left in FP32. What an Exp or a
# ReduceSum makes may need that range until it has been scaled.
_LIGHT = (
    (MOVES - {"Cast"})
    | _RECURRENT
    | operators(
        """
    Abs Add AveragePool BatchNormalization Clip Div Elu Erf Gelu GlobalAveragePool GlobalMaxPool
    GroupNormalization HardSigmoid HardSwish InstanceNormalization LayerNormalization LeakyRelu LRN
    Max MaxPool Min Mish Mul Neg PRelu ReduceMax ReduceMean ReduceMin Relu Resize RMSNormalization
    RotaryEmbedding Selu Sigmoid Softmax Softplus Softsign Sqrt Sub Sum Swish Tanh Upsample
    """
    )
)
# These take their input as it comes, so that no cast splits an attention block.
_FOLLOWERS = operators("Cast IsNaN")
# TensorRT takes these in FP16 but not in BF16.
_NOT_IN_BF16 = operators("ConvTranspose HardSwish Mish") | _RECURRENT
# Their other float inputs are parameters, which must stay FP32.
_FIRST_INPUT_ONLY = operators("Dropout Resize Upsample")
# Values that these hand on are no larger than the model's own inputs.
_HARMLESS = operators("Cast CastLike If Loop Scan")


def convert_model(
    source: Path,
    destination: Path,
    precision: str,
    fp32_nodes: Collection[str] = (),
    only_nodes: Collection[str] | None = None,
) -> None:
    """Write the model at `precision` to `destination`, whose folder is a `WeightPool`."""
    model = read_with_node_names(source)
    pool = WeightPool(destination.parent)
    guards = guard(model, source.parent, precision)
    converter = _Converter(guards, TYPES[precision], source.parent, pool)
    kept = descendants_of(fp32_nodes, model.graph)
    if only_nodes is not None:
        kept |= {node.name for node in model.graph.node}.difference(only_nodes)
    converter.convert(model.graph, None, kept)
    drop_unread(model.graph)
    pool.save(model, source.parent, destination)


def _harmless_powers(flow: Dataflow) -> set[str]:
    """Those that a layer would round anyway, or whose overflow a Tanh undoes, as in a GELU."""
    saturated = flow.feeding_only(
        lambda node, _: kind(node) in ("Erf", "Sigmoid", "Tanh"),
        lambda node, _: kind(node) in ("Add", "Cast", "Mul"),
    )
    rounded = flow.feeding_only(lambda node, _: kind(node) in HEAVY, lambda *_: False)
    powers = (node for node in flow.nodes if kind(node) == "Pow")
    return {key(n) for n in powers if flow.floats.issuperset(n.input)} & (saturated | rounded)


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
    def __init__(self, guards: Guards, low: int, folder: Path, pool: WeightPool) -> None:
        flow = guards.flow
        self._low = low
        self._folder = folder
        self._pool = pool
        self._guarded = guards.in_fp32
        self._floats = flow.floats
        self._data = flow.data
        self._powers = _harmless_powers(flow)
        self._opset = opset_of(flow.model)
        self._wide: set[str] = set()
        self._fresh = FreshNames(flow.model.graph)

    def convert(self, graph: GraphProto, outer: _Scope | None, kept: Collection[str]) -> None:
        scope = _Scope(graph, outer)
        results = {value.name for value in graph.output}
        for node in graph.node:
            for inner in subgraphs(node):
                # A branch or a loop is kept or lowered as a whole. A cast breaks a Scan's build.
                stays = node.name in kept or node.op_type == "Scan"
                within = {each.name for each in inner.node} if stays else set()
                self.convert(inner, scope, within)
            is_lowerable = self._should_lower(node, scope)
            is_kept = node.name in kept or key(node) in self._guarded or self._lacks_kernel(node)
            if is_lowerable and not is_kept:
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

    def _lacks_kernel(self, node: NodeProto) -> bool:
        if node.op_type in _RECURRENT:
            # For these two, TensorRT's parser makes constants that are always FP32.
            lengths, state = [*node.input[4:6], "", ""][:2]
            if lengths or not (state or node.op_type == "LSTM"):
                return True
        return self._low == TensorProto.BFLOAT16 and node.op_type in _NOT_IN_BF16

    def _should_lower(self, node: NodeProto, scope: _Scope) -> bool:
        if kind(node) in _FOLLOWERS:
            changes_type = node.op_type == "Cast" and key(node) not in self._floats
            return not changes_type and any(name in scope.raised for name in node.input)
        if kind(node) not in HEAVY | _LIGHT and key(node) not in self._powers:
            return False
        if node.output[0] not in self._data or node.output[0] not in self._floats:
            return False
        for group in tied_tensors(node, self._opset):
            if 0 < sum(name in self._floats for name in group) < len(group):
                return False
        data = [name for name in node.input if name in self._data and name in self._floats]
        return node.op_type in HEAVY or not data or not self._wide.issuperset(data)

    def _lower(self, node: NodeProto, scope: _Scope, results: set[str]) -> None:
        operands = node.input[:1] if node.op_type in _FIRST_INPUT_ONLY else node.input[:]
        for position, name in enumerate(node.input):
            is_operand = position < len(operands) and name in self._floats
            node.input[position] = (self._lowered if is_operand else self._full)(name, scope)
        produced = [name for name in node.output if name in self._floats]
        for name in produced:
            scope.lowered[name], scope.raised[name] = self._fresh(name, "low"), None
        node.output[:] = [scope.lowered[name] if name in produced else name for name in node.output]
        if node.op_type == "Cast":
            # From FP32 to FP32, as exporters write around a Softmax.
            scope.lowered[produced[0]] = node.input[0]
        else:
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
        with np.errstate(over="ignore"):
            lowered = array.astype(helper.tensor_dtype_to_np_dtype(self._low))
        tensor = numpy_helper.from_array(lowered, name)
        if not is_small(tensor):
            self._pool.place(tensor, tensor.raw_data)
        scope.graph.initializer.append(tensor)

    def _cast(self, source: str, result: str, element_type: int, scope: _Scope) -> str:
        name = self._fresh(result, "cast")
        scope.nodes.append(helper.make_node("Cast", [source], [result], name, to=element_type))
        return result
