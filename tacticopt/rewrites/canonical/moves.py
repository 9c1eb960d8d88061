"""Nodes that change nothing, and data movement that takes more steps than it needs."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from tacticopt.model.graph import attributes
from tacticopt.rewrites.canonical.shapes import Shapes
from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.match.patterns import (
    RESHAPES,
    Size,
    attribute,
    made_by,
    operand,
    order_of,
    scalar,
    sizes_of,
)

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1}


def unchanged_source(node: ir.Node, shapes: Shapes) -> ir.Value | None:
    """An earlier tensor that the node's one result is equal to."""
    source, result, operator = operand(node, 0), node.outputs[0], node.op_type
    if operator in RESHAPES:
        wanted = sizes_of(result)
        return next((v for v in _unreshaped(source) if _are_same(sizes_of(v), wanted)), None)
    keeps_shape = sizes_of(result) is not None and sizes_of(result) == sizes_of(source)
    match operator:
        case "Identity":
            is_idle = True
        case "Concat" | "Max" | "Mean" | "Min" | "Sum":
            is_idle = len(node.inputs) == 1
        case "Split":
            is_idle = len(node.outputs) == 1
        case "Dropout":
            is_idle = not any(node.inputs[2:]) or scalar(node.inputs[2]) == 0
        case "Cast":
            is_idle = source.dtype is not None and source.dtype == result.dtype
        case "Transpose":
            is_idle = (order := order_of(node)) is not None and order == sorted(order)
        case "Expand":
            is_idle = keeps_shape
        case "Tile":
            is_idle = set(shapes.held(node.inputs[-1]) or ()) == {1}
        case "Pad":
            pads = attribute(node, "pads") or shapes.held(next(iter(node.inputs[1:]), None))
            is_idle = set(pads or ()) == {0}
        case "Slice":
            steps = (shapes.held(each) or () for each in node.inputs[4:] if each)
            is_idle = keeps_shape and all(set(each) == {1} for each in steps)
        case _:
            return _other_than_neutral(node) if operator in _NEUTRAL else None
    return source if is_idle else None


def shortened(node: ir.Node, shapes: Shapes) -> ir.Node | None:
    """Put one new node in the place of a chain of moves that ends in this one."""
    earlier = made_by(node.inputs[0], "Transpose", *RESHAPES)
    if earlier is None:
        return None
    source, order = operand(earlier, 0), order_of(earlier)
    if node.op_type == "Transpose" and order and (later := order_of(node)):
        new = Replacement(node, earlier)
        made = new.node("Transpose", source, heir_of=node, perm=[order[at] for at in later])
    elif node.op_type != "Reshape":
        return None
    elif earlier.op_type in RESHAPES and 0 not in (shapes.held(node.inputs[-1]) or [0]):
        new = Replacement(node, earlier)
        made = new.node("Reshape", source, *node.inputs[1:], heir_of=node, **attributes(node))
    elif order and (flat := made_by(source, *RESHAPES)):
        whole = operand(flat, 0)
        if not (order := _unmerged_order(sizes_of(whole), sizes_of(source), order)):
            return None
        if not _are_same([(sizes_of(whole) or ())[at] for at in order], sizes_of(node.outputs[0])):
            return None
        new = Replacement(node, earlier, flat)
        made = new.node("Transpose", whole, heir_of=earlier, perm=order)
    else:
        return None
    new.substitute(node.outputs[0], made.outputs[0])
    return made


def _unreshaped(value: ir.Value) -> Iterator[ir.Value]:
    yield value
    while node := made_by(value, *RESHAPES):
        yield (value := operand(node, 0))


def _are_same(first: Sequence[Size] | None, second: Sequence[Size] | None) -> bool:
    """Of two shapes with as many elements, so that one size follows from the others."""
    if first is None or second is None or len(first) != len(second):
        return False
    return sum(one != other for one, other in zip(first, second, strict=True)) <= 1


def _unmerged_order(
    whole: Sequence[Size] | None, flat: Sequence[Size] | None, order: Sequence[int]
) -> list[int] | None:
    """A Transpose's order for the axes that there were before neighbouring ones were merged."""
    if whole is None or flat is None or (extra := len(whole) - len(flat)) < 1:
        return None
    for merged in range(len(flat)):
        if (*whole[:merged], *whole[merged + extra + 1 :]) == (*flat[:merged], *flat[merged + 1 :]):
            starts = [at + extra * (at > merged) for at in range(len(flat) + 1)]
            return [axis for at in order for axis in range(starts[at], starts[at + 1])]
    return None


def _other_than_neutral(node: ir.Node) -> ir.Value | None:
    for source, number in (node.inputs, node.inputs[::-1])[: 1 + (node.op_type in ("Add", "Mul"))]:
        # A number with more axes would add them to the result.
        fits = len(sizes_of(number) or ()) <= len(sizes_of(source) or ())
        if fits and scalar(number) == _NEUTRAL[node.op_type]:
            return source
    return None
