"""An LSTM with its steps written out, and the products with its inputs done at once before them.

A step is then two kernels in the place of four, and both directions share them.
"""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile

import numpy as np
import onnx_ir as ir

from tacticopt.rewrites.forms.parts.layout import END, Layout, Size, fixed_shape
from tacticopt.rewrites.match.patterns import attribute, constant, is_op, operand

# In the whole graph, since a build's time grows faster than their number: 256 add a minute.
_MOST_STEPS = 192
_GATES = 4


def values(node: ir.Node) -> Sequence[int]:
    if not (_steps(node) and node.graph):
        return ()
    earlier = takewhile(lambda each: each is not node, node.graph)
    return (1,) if sum(map(_steps, (*earlier, node))) <= _MOST_STEPS else ()


def _steps(node: ir.Node) -> int:
    """0 unless it is an LSTM that can be unrolled."""
    if not is_op(node, "LSTM"):
        return 0
    given = {name for name, each in node.attributes.items() if each.value}
    source, *weights, lengths, _, _, peepholes = _operands(node)
    is_plain = given <= {"direction", "hidden_size"} and not (lengths or peepholes)
    is_stored = all(constant(each) is not None for each in weights if each)
    steps = [*fixed_shape(source), None][0] if source else None
    return steps if is_plain and is_stored and steps and steps <= _MOST_STEPS else 0


def apply(node: ir.Node, value: int) -> None:
    source, new = operand(node, 0), Layout(node)
    inner, outer, *biases = (t.numpy() for t in map(constant, node.inputs[1:4]) if t is not None)
    ways, _, width = outer.shape
    steps, direction = fixed_shape(source)[0] or 0, attribute(node, "direction", "forward")
    sizes: dict[str, Size] = {"step": steps, "batch": new.size_of(source, 1), "way": ways}
    sizes |= {"in": inner.shape[2], "gates": _GATES * width, "state": width}

    def in_order_of_reading(sequence: ir.Value) -> ir.Value:
        """By step, direction and sample. It is its own inverse."""
        if direction == "forward":
            return sequence
        *forward, backward = new.split(sequence, [1] * ways, 1)
        backward = new.add("Slice", backward, *map(new.integers, ([-1], [-END], [0], [-1])))
        return new.add("Concat", *forward, backward, axis=1)

    rows = new.rearrange(source, [["step"], ["batch"], ["in"]], [["step", "batch"], ["in"]], sizes)
    weight = new.constant(np.ascontiguousarray(inner.reshape(-1, inner.shape[2]).T))
    driven = new.add("MatMul", rows, weight, heir_of=node)
    for bias in biases:
        driven = new.add("Add", driven, new.constant(bias.reshape(ways, 2, -1).sum(1).ravel()))
    by_step = [["step"], ["way"], ["batch"], ["gates"]]
    driven = new.rearrange(driven, [["step", "batch"], ["way", "gates"]], by_step, sizes)
    driven = in_order_of_reading(driven)
    shape = new.sizes([ways, sizes["batch"], width])
    zeros = new.add("Expand", new.constant(np.zeros((), outer.dtype)), shape)
    hidden, cell = (each or zeros for each in _operands(node)[5:7])
    recurrent, states = new.constant(np.ascontiguousarray(outer.swapaxes(1, 2))), []
    for step in range(steps):
        own = new.add("Gather", driven, new.constant(np.array(step, np.int64)))
        hidden, cell = _step(new, own, new.add("MatMul", hidden, recurrent), cell, width)
        states.append(hidden)
    joined, apart = [["step", "way"], ["batch"], ["state"]], [*by_step[:3], ["state"]]
    sequence = new.rearrange(new.add("Concat", *states, axis=0), joined, apart, sizes)
    for old, result in zip(
        node.outputs, (in_order_of_reading(sequence), hidden, cell), strict=False
    ):
        if old.name:
            new.substitute(old, new.add("Identity", result))


def _operands(node: ir.Node) -> list[ir.Value | None]:
    return [*node.inputs, *[None] * 8][:8]


def _step(
    new: Layout, driven: ir.Value, fed_back: ir.Value, cell: ir.Value, width: int
) -> tuple[ir.Value, ir.Value]:
    # Split before they are added: RTX cannot compile a batched product with the Add fused into it.
    parts = (new.split(each, [width] * _GATES, 2) for each in (driven, fed_back))
    *gates, candidate = map(partial(new.add, "Add"), *parts)
    taken, shown, kept = (new.add("Sigmoid", gate) for gate in gates)
    added = new.add("Mul", taken, new.add("Tanh", candidate))
    cell = new.add("Add", new.add("Mul", kept, cell), added)
    return new.add("Mul", shown, new.add("Tanh", cell)), cell
