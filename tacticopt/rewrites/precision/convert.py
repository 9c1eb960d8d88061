"""Rewrites a model to compute in FP16 or BF16, for a TensorRT that takes types from the graph.

Only listed operators that depend on input data are lowered, so shape arithmetic, thresholds and
unknown operators keep FP32, as do the nodes that `precision.guards` finds. Inputs and outputs keep
their names and types.
"""

from collections import ChainMap
from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir

from tacticopt.model.element_types import tied_tensors
from tacticopt.model.ir_model import (
    Tensor,
    add_initializer,
    converted,
    drop_unread_constants,
    fresh_name,
    opset_in,
    reads_values,
    save_ir,
    subgraphs_of,
)
from tacticopt.model.node_names import descendants_of, read_with_node_names
from tacticopt.rewrites.precision.constants import FOLLOWS
from tacticopt.rewrites.precision.dataflow import (
    HEAVY,
    MOVES,
    Dataflow,
    key,
    kind,
    operators,
)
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
    proto = read_with_node_names(source)
    kept = descendants_of(fp32_nodes, proto.graph)
    guards = guard(proto, source.parent, precision, is_typed=True)
    model = guards.flow.model
    nodes = {node for node in model.graph if node.name in kept}
    if only_nodes is not None:
        nodes |= {node for node in model.graph if node.name not in only_nodes}
    _Converter(guards, TYPES[precision]).convert(model.graph, None, nodes)
    drop_unread_constants(model)
    save_ir(model, source.parent, destination)


def _harmless_powers(flow: Dataflow) -> set[Tensor]:
    """Those that a layer would round anyway, or whose overflow a Tanh undoes, as in a GELU."""
    saturated = flow.feeding_only(
        lambda node, _: kind(node) in ("Erf", "Sigmoid", "Tanh"),
        lambda node, _: kind(node) in ("Add", "Cast", "Mul"),
    )
    rounded = flow.feeding_only(lambda node, _: kind(node) in HEAVY, lambda *_: False)
    powers = (node for node in flow.nodes if kind(node) == "Pow")
    return {key(n) for n in powers if flow.floats.issuperset(n.inputs)} & (saturated | rounded)


class _Scope:
    """The FP32 and the lowered version of each tensor, as far as one graph can see them."""

    def __init__(self, graph: ir.Graph, outer: "_Scope | None") -> None:
        self.graph = graph
        self.lowered: ChainMap[Tensor, ir.Value] = (
            outer.lowered.new_child() if outer else ChainMap()
        )
        # For tensors whose producer was lowered: the cast back, or None while there is none.
        self.raised: ChainMap[Tensor, Tensor] = outer.raised.new_child() if outer else ChainMap()


class _Converter:
    def __init__(self, guards: Guards, low: ir.DataType) -> None:
        flow = guards.flow
        self._low = low
        self._top = flow.model.graph
        self._guarded = guards.in_fp32
        self._floats = flow.floats
        self._data = flow.data
        self._stored = flow.stored
        self._powers = _harmless_powers(flow)
        self._opset = opset_in(self._top)
        self._wide: set[Tensor] = set()

    def convert(self, graph: ir.Graph, outer: _Scope | None, kept: Collection[ir.Node]) -> None:
        scope, lowered = _Scope(graph, outer), []
        for node in list(graph):
            for inner in subgraphs_of(node):
                # A branch or a loop is kept or lowered as a whole. A cast breaks a Scan's build.
                stays = node in kept or node.op_type == "Scan"
                self.convert(inner, scope, set(inner) if stays else ())
            is_lowerable = self._should_lower(node, scope)
            is_kept = node in kept or key(node) in self._guarded or self._lacks_kernel(node)
            if is_lowerable and not is_kept:
                self._lower(node, scope)
                lowered.append(node)
                continue
            if not is_lowerable and node.op_type not in _HARMLESS:
                self._wide.update(node.outputs)
            for position, tensor in enumerate(node.inputs):
                # A shape can be read from either version, and a cast just for that costs time.
                reads_shape = not reads_values(node) and tensor in scope.raised
                read = scope.lowered[tensor] if reads_shape else self._full(tensor, node, scope)
                node.replace_input_with(position, read)
        # Last, since casts are named after the tensors as they were.
        for result in (each for node in lowered for each in node.outputs if each in self._floats):
            result.name, result.type, result.shape = self._fresh(result, "low"), None, None
        graph.remove([node for node in lowered if node.op_type == "Cast"], safe=True)

    def _lacks_kernel(self, node: ir.Node) -> bool:
        if node.op_type in _RECURRENT:
            # For these two, TensorRT's parser makes constants that are always FP32.
            lengths, state = [*node.inputs[4:6], None, None][:2]
            if lengths or not (state or node.op_type == "LSTM"):
                return True
        return self._low == ir.DataType.BFLOAT16 and node.op_type in _NOT_IN_BF16

    def _should_lower(self, node: ir.Node, scope: _Scope) -> bool:
        if kind(node) in _FOLLOWERS or FOLLOWS in node.meta:
            changes_type = node.op_type == "Cast" and key(node) not in self._floats
            return not changes_type and any(tensor in scope.raised for tensor in node.inputs)
        if kind(node) not in HEAVY | _LIGHT and key(node) not in self._powers:
            return False
        if node.outputs[0] not in self._data or node.outputs[0] not in self._floats:
            return False
        for group in tied_tensors(node, node.inputs, node.outputs, self._opset):
            if 0 < sum(tensor in self._floats for tensor in group) < len(group):
                return False
        data = [tensor for tensor in node.inputs if tensor in self._data and tensor in self._floats]
        return node.op_type in HEAVY or not data or not self._wide.issuperset(data)

    def _lower(self, node: ir.Node, scope: _Scope) -> None:
        operands = 1 if node.op_type in _FIRST_INPUT_ONLY else len(node.inputs)
        for position, tensor in enumerate(node.inputs):
            if tensor and position < operands and tensor in self._floats:
                node.replace_input_with(position, self._lowered(tensor, node, scope))
            else:
                node.replace_input_with(position, self._full(tensor, node, scope))
        for result in (each for each in node.outputs if each in self._floats):
            # A Cast is from FP32 to FP32, as exporters write around a Softmax, and is dropped.
            low = node.inputs[0] if node.op_type == "Cast" else result
            assert low is not None
            scope.lowered[result], scope.raised[result] = low, None
            if result.is_graph_output():
                full = ir.Value(name=result.name, type=result.type, shape=result.shape)
                node.append(self._cast(low, full, ir.DataType.FLOAT))
                scope.raised[result], outputs = full, scope.graph.outputs
                for position in [at for at, each in enumerate(outputs) if each is result]:
                    outputs[position] = full

    def _lowered(self, tensor: ir.Value, reader: ir.Node, scope: _Scope) -> ir.Value:
        if tensor not in scope.lowered:
            name = self._fresh(tensor, "low")
            if tensor in self._stored:
                twin = add_initializer(
                    scope.graph, name, converted(self._stored[tensor], self._low)
                )
            else:
                reader.prepend(self._cast(tensor, twin := ir.Value(name=name), self._low))
            scope.lowered[tensor] = twin
        return scope.lowered[tensor]

    def _full(self, tensor: Tensor, reader: ir.Node, scope: _Scope) -> Tensor:
        if tensor is None or tensor not in scope.raised:
            return tensor
        if scope.raised[tensor] is None:
            twin = scope.raised[tensor] = ir.Value(name=self._fresh(tensor, "fp32"))
            reader.prepend(self._cast(scope.lowered[tensor], twin, ir.DataType.FLOAT))
        return scope.raised[tensor]

    def _cast(self, source: ir.Value, result: ir.Value, to: ir.DataType) -> ir.Node:
        name = self._fresh(result, "cast")
        return ir.node("Cast", [source], {"to": int(to)}, outputs=[result], name=name)

    def _fresh(self, tensor: ir.Value, suffix: str) -> str:
        return fresh_name(self._top, tensor.name, suffix)
