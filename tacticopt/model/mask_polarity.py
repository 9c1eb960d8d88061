"""Whether a mask's ones keep values or hide them. Models differ, and names seldom tell."""

import math
from collections.abc import Callable

from onnx import NodeProto

from tacticopt.model.graph import Flow
from tacticopt.model.roles import MOVERS

# A score that is lowered by this much is hidden from a Softmax.
_PENALTY = -100

# The one value that a tensor holds: None for data, and NaN for a constant that is not known.
Fill = Callable[[str], float | None]


def keeping_value(name: str, flow: Flow, fill: Fill) -> int | None:
    """The mask's value where nothing is hidden: 0 or 1, or None unless all of its uses agree."""
    votes = set()
    is_turned = {name: False}
    frontier = [name]
    for tensor in frontier:
        for node, position in flow.readers([tensor]):
            others = [fill(each) for at, each in enumerate(node.input) if at != position]
            if (turns := _turns(node, position, others)) is not None:
                fresh = [output for output in node.output if output not in is_turned]
                is_turned |= dict.fromkeys(fresh, is_turned[tensor] != turns)
                frontier += fresh
            elif (keeps := _keeps(node, position, others)) is not None:
                votes.add(int(keeps != is_turned[tensor]))
    return votes.pop() if len(votes) == 1 else None


def _turns(node: NodeProto, position: int, others: list[float | None]) -> bool | None:
    """Whether its result is the mask turned over, or None if that is no mask."""
    if node.op_type in MOVERS | {"And", "Or", "Resize"}:
        return False if position == 0 or node.op_type in ("And", "Or") else None
    if node.op_type == "Not" or (node.op_type, position, others) == ("Sub", 1, [1]):
        return True
    if len(others) != 1 or (bound := others[0]) is None or not 0 <= bound <= 1:
        return None
    if node.op_type == "Equal":
        return bound == 0
    return (node.op_type == "Less") != position if node.op_type in ("Greater", "Less") else None


def _keeps(node: NodeProto, position: int, others: list[float | None]) -> bool | None:
    """Whether it keeps values where the mask is 1, or None if it applies no mask."""
    if any(math.isnan(each or 0) for each in others):
        return None
    if node.op_type == "Mul" and len(others) == 1:
        return True if others[0] is None else False if others[0] < _PENALTY else None
    if (node.op_type, position, len(others)) != ("Where", 0, 2) or others[0] == others[1]:
        return None
    chosen, otherwise = others
    return chosen is None or (otherwise is not None and chosen > otherwise)
