"""Keeps the entries that release 0.1.0 tuned at the first input set's shape."""

from collections.abc import Callable
from dataclasses import replace

from tacticopt.core.request import Request
from tacticopt.core.shape_text import range_options
from tacticopt.core.tensors import ModelInfo
from tacticopt.data.shapes import FROM_INPUTS
from tacticopt.tuning.request import Resolved


def as_stored(
    resolved: Resolved, model: ModelInfo, is_stored: Callable[[Request], bool]
) -> Resolved:
    """The request with its former optimum, if the store has that search and not today's."""
    if resolved.former is None or is_stored(resolved.request):
        return resolved
    if not is_stored(former := resolved.former):
        return resolved
    notice = (
        "The stored search has the first input set's shape as its optimum: "
        f"{range_options(model.inputs, former.shapes)}. To tune for the typical set instead, "
        f"search with: {range_options(model.inputs, resolved.request.shapes)}"
    )
    others = [each for each in resolved.notices if not each.startswith(FROM_INPUTS)]
    return replace(resolved, request=former, notices=[notice, *others])
