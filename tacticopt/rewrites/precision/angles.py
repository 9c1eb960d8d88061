"""The nodes that compute an angle. At 4,000 radians FP16 counts in steps of two."""

import math

from tacticopt.rewrites.precision.dataflow import (
    ARITHMETIC,
    MOVES,
    PRODUCTS,
    ROUNDINGS,
    Dataflow,
    Tensor,
    key,
    kind,
    operators,
)

_PERIODIC = operators("Cos Sin Tan")
_STEPS = ARITHMETIC | MOVES | ROUNDINGS | operators("CumSum Exp Log ReduceSum Resize")


def angle_nodes(flow: Dataflow) -> set[Tensor]:
    """Their keys, back to the integers or inputs that the angles come from."""
    found = {key(node) for node in flow.nodes if kind(node) in _PERIODIC}
    exact = _exact_tensors(flow) if found else set()
    for node in reversed(flow.nodes):
        wanted = [
            key(reader) in found for tensor in node.outputs for reader, _ in flow.readers(tensor)
        ]
        if key(node) in exact:
            is_needed = any(wanted)
        else:
            # A layer has rounded it already, so only the steps that serve the angle alone count.
            is_needed = kind(node) in _STEPS and bool(wanted) and all(wanted)
        if is_needed and key(node) in flow.floats:
            found.add(key(node))
    return found


def _exact_tensors(flow: Dataflow) -> set[Tensor]:
    """Those that come of inputs or integers by arithmetic, and not by way of a network."""
    # How many more products each may pass. One projects coordinates, and two make a network.
    products_left: dict[Tensor, float] = dict.fromkeys(flow.inputs, 1)
    for node in flow.nodes:
        if kind(node) in _STEPS | PRODUCTS:
            operands = flow.data_operands(node)
            # What is looked up in a table is no longer a position.
            start = math.inf if operands or kind(node) == "Cast" else 1
            left = min((products_left.get(tensor, -1) for tensor in operands), default=start)
            products_left |= dict.fromkeys(node.outputs, left - (kind(node) in PRODUCTS))
    return {tensor for tensor, left in products_left.items() if left >= 0}
