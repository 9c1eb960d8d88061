"""Operators that the rewrites know under other names. Each gives its results, or None to stay."""

from collections.abc import Callable

import onnx_ir as ir

from tacticopt.rewrites.expansions import EXPANSIONS, Results
from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.match.patterns import attribute, operand, sizes_of


def _cast_like(node: ir.Node, new: Replacement) -> Results:
    """Otherwise a constant that is cast like an activation would pass for one."""
    if (dtype := operand(node, 1).dtype) is None or node.attributes:
        return None
    return [new.add("Cast", node.inputs[0], heir_of=node, to=dtype)]


def _einsum(node: ir.Node, new: Replacement) -> Results:
    """As a MatMul, if it is one but for the order of its axes."""
    given, _, wanted = attribute(node, "equation").replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != 2 or any(len(set(each)) < len(each) for each in (*terms, wanted)):
        return None
    left, right = terms
    batch, rows, columns = (
        [letter for letter in wanted if (letter in left, letter in right) == places]
        for places in ((True, True), (True, False), (False, True))
    )
    summed = sorted(set(left + right) - set(wanted))
    is_product = len(summed) == len(columns) == 1 and summed[0] in left and summed[0] in right
    if not (is_product and rows) or (batch and len(rows) > 1):
        return None
    # An Einsum broadcasts along the sum too.
    widths = {
        (sizes_of(v) or ())[t.index(summed[0])] for v, t in zip(node.inputs, terms, strict=True)
    }
    if len(widths) > 1:
        return None

    def arranged(value: ir.Value | None, had: str | list[str], needed: str | list[str]) -> ir.Value:
        return new.add("Transpose", value, perm=[had.index(letter) for letter in needed])

    first = arranged(node.inputs[0], left, batch + rows + summed)
    second = arranged(node.inputs[1], right, batch + summed + columns)
    product = new.add("MatMul", first, second, heir_of=node)
    return [arranged(product, batch + rows + columns, wanted)]


SYNONYMS: dict[str, Callable[[ir.Node, Replacement], Results]] = {
    "Attention": EXPANSIONS["Attention"],
    "CastLike": _cast_like,
    "Einsum": _einsum,
}
