"""Writing the graph of the packed engine.

It takes the model's own inputs and returns its own outputs. In between, the layers run on fewer
rows, under a block-diagonal mask. Whatever else they read, such as positions, biases and the
model's own mask, is computed as ever and gathered, so each token sees the values that it saw.
"""

from functools import cache
from pathlib import Path

import onnx_ir as ir

from tacticopt.core.errors import BackendError
from tacticopt.core.records.packing import POISON, SPANS, TEXTS
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import TokenMask
from tacticopt.model.ir_model import Tensor, downstream, name_of, reads, save_like
from tacticopt.rewrites.match.editing import Replacement, tidy
from tacticopt.rewrites.match.patterns import (
    RESHAPES,
    attribute,
    fixed_sizes,
    is_op,
    made_by,
    only_reader,
    operand,
)
from tacticopt.rewrites.packing.layouts import (
    Layout,
    are_features,
    features_in,
    has_rows,
    token_count,
    with_rank,
)
from tacticopt.rewrites.packing.moves import Mover
from tacticopt.rewrites.packing.tracking import Sizes, Step, Tracker, can_pack, read_for_tracking

# The score of another text's key. It lies below a model's own -10,000, and leaves room in FP16.
_FOREIGN_SCORE = -30_000


def pack(path: Path, destination: Path, mask: TokenMask, request: Request, is_probe: bool) -> None:
    model = read_for_tracking(path)
    fixed = {name_of(value): fixed_sizes(value, request) for value in model.graph.inputs}
    try:
        if not can_pack(model, tracker := Tracker(model, mask, fixed)):
            raise BackendError("most of the model's layers cannot run on packed rows")
        _PackedGraph(model.graph, tracker, fixed, is_probe).write()
        tidy(model)
    except (AssertionError, LookupError, TypeError, ValueError) as error:
        raise BackendError(f"its graph could not be packed ({error!r})") from error
    save_like(model, path, destination)


class _PackedGraph:
    def __init__(self, graph: ir.Graph, tracker: Tracker, fixed: Sizes, is_probe: bool) -> None:
        self._graph, self._tracker, self._nodes = graph, tracker, list(graph)
        # What comes of another input of varying size, which a call may leave to be broadcast.
        varying = (v for v in graph.inputs if None in fixed[name_of(v)] and v is not tracker.mask)
        self._may_be_thin = downstream(varying) - tracker.deep
        own = fixed[name_of(tracker.mask)]
        declared = zip(own, tracker.mask.shape or (), strict=True)
        rows, tokens = (size or (None if isinstance(dim, int) else dim) for size, dim in declared)
        texts = ir.val(TEXTS, ir.DataType.INT32, ir.Shape([None, tokens]))
        spans = ir.val(SPANS, ir.DataType.INT32, ir.Shape([rows, 3]))
        self._poison = ir.val(POISON, ir.DataType.FLOAT, ir.Shape([])) if is_probe else None
        graph.inputs.extend(filter(None, [texts, spans, self._poison]))
        # The moves are no layer's work, and so must not share a layer's precision.
        graph.append(anchor := ir.node("Identity", [texts], name="packing"))
        self._new = Replacement(anchor)
        self._mover = Mover(self._new, tracker.mask, own, texts, spans)
        # Each tensor that is followed has a twin on the packed rows.
        self._twins: dict[Tensor, ir.Value] = {}
        # All layers share these.
        self._gathered, self._together = cache(self._gather), cache(self._mover.of_one_text)
        self._penalty, self._condition = cache(self._with_penalty), cache(self._with_condition)

    def write(self) -> None:
        tracker = self._tracker
        for node in self._nodes:
            if step := tracker.steps.get(node):
                self._copy(node, step)
            elif is_op(node, "Shape") and node.inputs[0] in tracker.deep:
                self._tell_shape(node)
        # The nodes that were followed go unread from here on, but for the cheap ones at the start.
        left = (node for node in self._nodes if node not in tracker.steps)
        twins = filter(None, (value.producer() for value in self._twins.values()))
        needed = [value for node in (*left, *self._new.nodes, *twins) for value in reads(node)]
        for value in dict.fromkeys([*self._graph.outputs, *needed]):
            if value in tracker.deep:
                self._new.substitute(value, self._unpacked(value))

    def _unpacked(self, value: ir.Value) -> ir.Value:
        new, layout = self._new, self._tracker.layouts[value]
        whole, dtype = (
            self._mover.unpacked(self._twins[value], layout),
            self._tracker.type_of(value),
        )
        if self._poison is None or token_count(layout) > 1:
            return whole
        floats = new.add("Cast", whole, to=ir.DataType.FLOAT)
        spoiled = new.add("Where", self._mover.is_token(layout), floats, self._poison)
        return new.add(
            "Cast", new.add("Relu", spoiled) if dtype == ir.DataType.BOOL else spoiled, to=dtype
        )

    def _copy(self, node: ir.Node, step: Step) -> None:
        new, inputs, frame = Replacement(node), list(node.inputs), step.results[0]
        for position, layout in step.operands.items():
            inputs[position] = self._packed(operand(node, position), layout, frame)
        if step.keys is not None:
            inputs[0] = self._kept_apart(node, step.keys)
        if node.op_type in RESHAPES:
            shape = self._mover.shape(frame, self._mover.packed_rows, may_infer=True)
            twin = new.node("Reshape", inputs[0], shape, heir_of=node)
        elif node.op_type == "Expand":
            sizes = [features_in(axis) if are_features([axis]) else 1 for axis in frame]
            twin = new.node("Expand", inputs[0], new.integers(sizes), heir_of=node)
        else:
            count = len(node.outputs)
            twin = new.node(node.op_type, *inputs, outputs=count, heir_of=node)
            twin.attributes.update(node.attributes)
        twin.metadata_props.update(node.metadata_props)
        self._twins.update(zip(node.outputs, twin.outputs, strict=True))

    def _packed(self, value: ir.Value, layout: Layout, frame: Layout) -> ir.Value:
        own = self._tracker.layouts.get(value)
        if own and value in self._twins and with_rank(own, len(layout)) == layout:
            return self._twins[value]
        # The frame only has to say where rows and tokens go if the tensor lacks them.
        is_whole = has_rows(layout) and token_count(layout)
        return self._gathered(value, layout, layout if is_whole else frame)

    def _gather(self, value: ir.Value, layout: Layout, frame: Layout) -> ir.Value:
        if value in self._may_be_thin:
            value = self._new.add("Expand", value, self._mover.shape(layout, self._mover.call_rows))
        return self._mover.packed(value, layout, frame)

    def _kept_apart(self, softmax: ir.Node, keys: int) -> ir.Value:
        """The scores, with other texts' keys hidden.

        That goes into the model's own mask if it can, since TensorRT fuses an attention with one.
        """
        tracker, scores = self._tracker, operand(softmax, 0)
        frame, masked = tracker.layouts[scores], scores
        while (step := made_by(masked, "Cast", *RESHAPES)) and _is_private(masked):
            masked = operand(step, 0)
        if masked not in self._twins:
            masked = scores
        node, layout = made_by(masked, "Add", "Where"), tracker.layouts[masked]
        deep = [at for at, each in enumerate(node.inputs if node else ()) if each in tracker.deep]
        has_keys_last = keys == len(frame) - 1 and layout[-1] == frame[-1]
        twin = self._twins[masked].producer()
        if not (twin and len(deep) == 1 and has_keys_last and _is_private(masked)):
            penalty = self._penalty(None, tracker.type_of(scores), frame, keys)
            return Replacement(softmax).add("Add", self._twins[scores], penalty)
        if twin.op_type == "Add":
            own, dtype = twin.inputs[1 - deep[0]], tracker.type_of(masked)
            twin.replace_input_with(1 - deep[0], self._penalty(own, dtype, layout, len(layout) - 1))
        else:
            twin.replace_input_with(0, self._condition(twin.inputs[0], deep == [1], layout))
        return self._twins[scores]

    def _with_penalty(self, own: Tensor, dtype: ir.DataType, frame: Layout, keys: int) -> ir.Value:
        """The mask that is added to the scores."""
        new = self._new
        penalties = own or new.number(0, dtype), new.number(_FOREIGN_SCORE, dtype)
        return new.add("Where", self._together(frame, keys), *penalties)

    def _with_condition(self, own: Tensor, shows: bool, frame: Layout) -> ir.Value:
        """The mask of a Where, which `shows` the scores where it is true, or else hides them."""
        new, together = self._new, self._together(frame, len(frame) - 1)
        return (
            new.add("And", own, together) if shows else new.add("Or", own, new.add("Not", together))
        )

    def _tell_shape(self, node: ir.Node) -> None:
        """From the sizes of the call, so that no tensor is unpacked only to be measured."""
        layout = self._tracker.layouts[node.inputs[0]]
        part = layout[attribute(node, "start") : attribute(node, "end")]
        shape = self._new.add("Identity", self._mover.shape(part, self._mover.call_rows))
        self._new.substitute(node.outputs[0], shape)
        node.replace_input_with(0, self._tracker.mask)


def _is_private(value: ir.Value) -> bool:
    return only_reader(value, but_for_shape=True) is not None
