"""Writing the graph of the packed engine.

It takes the model's own inputs and returns its own outputs. In between, the layers run on fewer
rows, under a block-diagonal mask. Whatever else they read, such as positions, biases and the
model's own mask, is computed as ever and gathered, so each token sees the values that it saw.
"""

from pathlib import Path

import onnx_ir as ir

from tacticopt.core.errors import BackendError
from tacticopt.core.records.packing import SPANS, TEXTS
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import TokenMask
from tacticopt.model.ir_model import Tensor, reads, save_like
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
from tacticopt.rewrites.packing.tracking import Step, Tracker, can_pack, read_for_tracking

# Hides another text's key, and leaves room for the score in FP16.
_HIDDEN_SCORE = -30_000


def pack(path: Path, destination: Path, mask: TokenMask, request: Request) -> None:
    model = read_for_tracking(path)
    fixed = {value.name or "": fixed_sizes(value, request) for value in model.graph.inputs}
    tracker = Tracker(model, mask.name, fixed)
    if not can_pack(model, tracker):
        raise BackendError("most of the model's layers cannot run on packed rows")
    _Packer(model.graph, tracker, fixed[mask.name]).run()
    tidy(model)
    save_like(model, path, destination)


class _Packer:
    def __init__(self, graph: ir.Graph, tracker: Tracker, fixed: list[int | None]) -> None:
        self._graph, self._tracker, self._nodes = graph, tracker, list(graph)
        declared = zip(fixed, tracker.mask.shape or (), strict=True)
        rows, tokens = (size or (None if isinstance(dim, int) else dim) for size, dim in declared)
        texts = ir.val(TEXTS, ir.DataType.INT32, ir.Shape([None, tokens]))
        spans = ir.val(SPANS, ir.DataType.INT32, ir.Shape([rows, 3]))
        graph.inputs.extend([texts, spans])
        # The moves are no layer's work, and so must not share a layer's precision.
        graph.append(anchor := ir.node("Identity", [texts], name="packing"))
        self._new = Replacement(anchor)
        self._mover = Mover(self._new, tracker.mask, fixed, texts, spans)
        # Each tensor on the packed rows: the twins of those that are followed, and the gathered.
        self._twins: dict[Tensor, ir.Value] = {}
        self._gathered: dict[object, ir.Value] = {}
        self._masks: dict[object, ir.Value] = {}

    def run(self) -> None:
        tracker = self._tracker
        for node in self._nodes:
            if step := tracker.steps.get(node):
                self._copy(node, step)
            elif is_op(node, "Shape") and node.inputs[0] in tracker.deep:
                self._tell_shape(node)
        # The nodes that were followed go unread from here on, but for the cheap ones at the start.
        left = [node for node in self._nodes if node not in tracker.steps]
        live = [
            *left,
            *self._new.nodes,
            *filter(None, (v.producer() for v in self._twins.values())),
        ]
        for value in dict.fromkeys([*self._graph.outputs, *(v for n in live for v in reads(n))]):
            if value in tracker.deep:
                whole = self._mover.unpacked(self._twins[value], tracker.layouts[value])
                self._new.substitute(value, whole)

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
        frame = layout if has_rows(layout) and token_count(layout) else frame
        if (key := (value, layout, frame)) not in self._gathered:
            self._gathered[key] = self._mover.packed(value, layout, frame)
        return self._gathered[key]

    def _kept_apart(self, softmax: ir.Node, keys: int) -> ir.Value:
        """The scores, with other texts' keys hidden.

        That goes into the model's own mask if it can, since TensorRT fuses an attention with one.
        """
        tracker, scores = self._tracker, operand(softmax, 0)
        frame, masked = tracker.layouts[scores], scores
        while (step := made_by(masked, "Cast", *RESHAPES)) and _is_private(masked):
            masked = operand(step, 0)
        node, layout = made_by(masked, "Add", "Where"), tracker.layouts[masked]
        deep = [at for at, each in enumerate(node.inputs if node else ()) if each in tracker.deep]
        has_keys_last = keys == len(frame) - 1 and layout[-1] == frame[-1]
        if node and len(deep) == 1 and has_keys_last and _is_private(masked):
            twin, is_added = self._twins[masked].producer(), node.op_type == "Add"
            if twin and (is_added or deep != [0]):
                position = 1 - deep[0] if is_added else 0
                dtype = tracker.type_of(masked) if is_added else None
                hides_at = dtype or deep == [2]
                own = operand(twin, position)
                twin.replace_input_with(
                    position, self._mask(own, hides_at, layout, len(layout) - 1)
                )
                return self._twins[scores]
        dtype = tracker.type_of(scores)
        assert dtype
        mask = self._mask(None, dtype, frame, keys)
        return Replacement(softmax).add("Add", self._twins[scores], mask)

    def _mask(self, own: Tensor, kind: ir.DataType | bool, frame: Layout, keys: int) -> ir.Value:
        """`kind` is the type of a mask that is added, or else the truth value that hides."""
        new = self._new
        if (key := (own, kind, frame, keys)) in self._masks:
            return self._masks[key]
        if (frame, keys) not in self._masks:
            self._masks[frame, keys] = self._mover.of_one_text(frame, keys)
        together = self._masks[frame, keys]
        if isinstance(kind, ir.DataType):
            hidden = new.number(_HIDDEN_SCORE, kind)
            mask = new.add("Where", together, own or new.number(0, kind), hidden)
        else:
            mask = (
                new.add("Or", own, new.add("Not", together))
                if kind
                else new.add("And", own, together)
            )
        self._masks[key] = mask
        return mask

    def _tell_shape(self, node: ir.Node) -> None:
        """From the sizes of the call, so that no tensor is unpacked only to be measured."""
        layout = self._tracker.layouts[node.inputs[0]]
        part = layout[attribute(node, "start") : attribute(node, "end")]
        shape = self._new.add("Identity", self._mover.shape(part, self._mover.call_rows))
        self._new.substitute(node.outputs[0], shape)
        node.replace_input_with(0, self._tracker.mask)


def _is_private(value: ir.Value) -> bool:
    return only_reader(value, but_for_shape=True) is not None
