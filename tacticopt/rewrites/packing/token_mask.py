"""Finding the input that marks a text's padding, and zeroing the outputs at padded positions."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import HIDDEN_SCORE, ModelInfo, TensorSpec, TokenMask
from tacticopt.model.ir_model import downstream, opset_in, read_ir, save_like
from tacticopt.rewrites.match.editing import Replacement, tidy
from tacticopt.rewrites.match.patterns import fixed_sizes, is_op, other_operand, scalar
from tacticopt.rewrites.packing.layouts import ROWS, TOKENS
from tacticopt.rewrites.packing.tracking import Tracker, can_pack

# The first with Range, and with Equal for floats.
_OLDEST_OPSET = 11


def find_mask(info: ModelInfo, model: ir.Model) -> TokenMask | None:
    """By the graph alone, which is in its canonical form. The reference has the last word."""
    given = {value.name or "": value for value in model.graph.inputs}
    mask = _by_role(info) or _by_token(info, given)
    if mask is None or opset_in(model.graph) < _OLDEST_OPSET:
        return None
    fixed = {name: fixed_sizes(value, Request()) for name, value in given.items()}
    tracker = Tracker(model, mask.name, fixed)
    if mask.name not in (spec.name for spec in info.inputs if spec.is_mask):
        # A token may be looked for to other ends, as a classifier's last one is.
        tests = downstream(node.outputs[0] for node in _tests(given[mask.name]))
        if not any(
            n.outputs[0] in tests for n, step in tracker.steps.items() if step.keys is not None
        ):
            return None
    sizes, is_fixed = tuple(tracker.counts.values()), fixed[mask.name][1] is not None

    def has_tokens(output: ir.Value) -> bool:
        """A fixed number of tokens may also be the number of features."""
        if is_fixed:
            return tracker.ever_followed.get(output, ())[:2] == ((ROWS,), (TOKENS,))
        return (tracker.shape_of(output) or ())[:2] == sizes

    return replace(
        mask,
        inputs=tuple(value.name or "" for value in tracker.inputs),
        outputs={
            value.name or "": len(tracker.shape_of(value) or ())
            for value in model.graph.outputs
            if has_tokens(value)
        },
        can_pack=tracker.counts[ROWS] > 1 and can_pack(model, tracker),
    )


def _by_role(info: ModelInfo) -> TokenMask | None:
    """A model with two masks, as for an encoder and a decoder, has no one kind of padding."""
    masks = [spec for spec in info.inputs if spec.is_mask and len(spec.dims) == 2]
    masks = [spec for spec in masks if spec.role and spec.role.kind == "mask"] or masks
    return TokenMask(masks[0].name, _fill(masks[0])) if len(masks) == 1 else None


def _fill(mask: TensorSpec) -> int:
    is_added = mask.shows_at_zero and mask.dtype.startswith("float")
    return HIDDEN_SCORE if is_added else int(mask.shows_at_zero)


def _by_token(info: ModelInfo, given: dict[str, ir.Value]) -> TokenMask | None:
    """For a model that makes its own mask, as `ids != 0`."""
    if any(spec.is_mask for spec in info.inputs):
        return None
    for spec in (spec for spec in info.inputs if spec.table_rows and len(spec.dims) == 2):
        tokens = {scalar(other_operand(n, given[spec.name])) for n in _tests(given[spec.name])}
        if len(tokens) == 1 and (token := tokens.pop()) is not None and token >= 0:
            return TokenMask(spec.name, int(token))
    return None


def _tests(tokens: ir.Value) -> list[ir.Node]:
    return [node for node in tokens.consumers() if is_op(node, "Equal")]


def zero_padding(path: Path, destination: Path, mask: TokenMask) -> None:
    """The graph's last step under `--ignore-padding`."""
    model = read_ir(path)
    graph = model.graph
    values = next(value for value in graph.inputs if value.name == mask.name)
    graph.append(anchor := ir.node("Identity", [values], name="ignore_padding"))
    new = Replacement(anchor)
    # As floats, which hold any token's number, and which every comparison takes.
    floats = new.add("Cast", values, to=ir.DataType.FLOAT)
    fill = new.number(mask.fill, ir.DataType.FLOAT)
    if mask.fill < 0:
        shown = new.add("Greater", floats, fill)
    else:
        shown = new.add("Not", new.add("Equal", floats, fill))
    for position, output in enumerate(graph.outputs):
        if (name := output.name) and name in mask.outputs and output.dtype:
            ones = [1] * (mask.outputs[name] - 2)
            spread = new.add("Reshape", shown, new.integers([0, 0, *ones]))
            if output.dtype == ir.DataType.BOOL:
                blanked = new.add("And", spread, output)
            else:
                blanked = new.add("Where", spread, output, new.number(0, output.dtype))
            blanked.type, blanked.shape = output.type, output.shape
            output.name, blanked.name = blanked.name, name
            graph.outputs[position] = blanked
    tidy(model)
    save_like(model, path, destination)
