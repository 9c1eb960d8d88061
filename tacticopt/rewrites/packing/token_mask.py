"""Finding the input that marks a text's padding, and the tensors that share its tokens.

Names and sizes may agree by chance, so all of it is read from what the graph does.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import HIDDEN_SCORE, ModelInfo, TensorSpec, TokenMask
from tacticopt.model.ir_model import Tensor, downstream, name_of, opset_in, reads_values
from tacticopt.rewrites.match.patterns import fixed_sizes, is_op, nodes_of, other_operand, scalar
from tacticopt.rewrites.packing.layouts import ROWS, TOKENS
from tacticopt.rewrites.packing.tracking import PRODUCTS, Sizes, Tracker, can_pack

# The first with Range, and with Equal for floats.
_OLDEST_OPSET = 11
_PICKS = ("Compress", "Gather", "GatherElements", "GatherND")
_OTHER_TOKENS = 17


def find_mask(info: ModelInfo, model: ir.Model) -> TokenMask | None:
    """Of a graph in its canonical form. None unless the mask goes into an attention."""
    given = {name_of(value): value for value in model.graph.inputs}
    masks = [spec for spec in info.inputs if spec.is_mask]
    mask = _by_role(masks) if masks else _by_token(info, given)
    if mask is None or opset_in(model.graph) < _OLDEST_OPSET:
        return None
    # The tensors that say which positions are hidden.
    hiding = [given[mask.name]] if masks else [n.outputs[0] for n in _tests(given[mask.name])]
    fixed = {name: fixed_sizes(value, Request()) for name, value in given.items()}
    keys = _masked_keys(model, hiding)
    alike = (name for name, sizes in fixed.items() if sizes[:2] == fixed[mask.name])
    texts = [name for name in alike if not keys.isdisjoint(_stream([given[name]]))]
    if not texts:
        return None
    mask = replace(mask, inputs=tuple(dict.fromkeys([*texts, mask.name])))
    mask, tracker = _with_own_lengths(model, mask, fixed)
    picks_anywhere = _picks_by_input(model, tracker, hiding)
    return replace(
        mask,
        outputs=_token_outputs(model, mask, tracker, fixed),
        can_pack=tracker.counts[ROWS] > 1 and can_pack(model, tracker) and not picks_anywhere,
    )


def _by_role(masks: list[TensorSpec]) -> TokenMask | None:
    """A model with two masks, as for an encoder and a decoder, has no one kind of padding."""
    (mask, *others) = [s for s in masks if s.role and s.role.kind == "mask"] or masks
    if others or len(mask.dims) != 2 or any(len(spec.dims) > 2 for spec in masks):
        return None
    if not mask.shows_at_zero:
        return TokenMask(mask.name, fill=0, showing=1)
    return TokenMask(mask.name, HIDDEN_SCORE if mask.dtype.startswith("float") else 1, showing=0)


def _by_token(info: ModelInfo, given: Mapping[str, ir.Value]) -> TokenMask | None:
    """For a model that makes its own mask, as `ids != 0`."""
    for spec in (spec for spec in info.inputs if spec.table_rows and len(spec.dims) == 2):
        tokens = {scalar(other_operand(n, given[spec.name])) for n in _tests(given[spec.name])}
        if len(tokens) == 1 and (token := tokens.pop()) is not None and token >= 0:
            return TokenMask(spec.name, int(token), showing=None)
    return None


def _tests(tokens: ir.Value) -> list[ir.Node]:
    return [node for node in tokens.consumers() if is_op(node, "Equal")]


def _masked_keys(model: ir.Model, hiding: Iterable[Tensor]) -> set[Tensor]:
    """The keys of each attention that gets the mask."""

    def is_light(node: ir.Node, _: int) -> bool:
        return reads_values(node) and not is_op(node, "Softmax", *PRODUCTS)

    masked = downstream(hiding, is_light)
    scores = [n.inputs[0] for n in nodes_of(model, "Softmax") if n.inputs[0] in masked]
    products = (n for n in nodes_of(model, "MatMul") if _is_variable(n.inputs[1]))
    return {n.inputs[1] for n in products if downstream(n.outputs, is_light).intersection(scores)}


def _is_variable(value: Tensor) -> bool:
    return value is not None and value.const_value is None


def _stream(starts: Iterable[Tensor]) -> set[Tensor]:
    """What comes of these tokens, but not by way of keys and values, as a decoder's states do."""
    return downstream(
        starts, lambda node, at: reads_values(node) and not (is_op(node, "MatMul") and at == 1)
    )


def _with_own_lengths(model: ir.Model, mask: TokenMask, fixed: Sizes) -> tuple[TokenMask, Tracker]:
    """An input is as long as the mask only if the graph's shapes fail without that."""
    tracker = Tracker(model, mask, fixed)
    for name in (name for name, sizes in fixed.items() if None in sizes[1:] and name != mask.name):
        inputs = tuple(each for each in mask.inputs if each != name)
        apart = replace(mask, inputs=inputs, other_lengths=(*mask.other_lengths, name))
        if (other := Tracker(model, apart, fixed)).understands_as_much_as(tracker):
            mask, tracker = apart, other
    return mask, tracker


def _picks_by_input(model: ir.Model, tracker: Tracker, hiding: list[ir.Value]) -> bool:
    """Whether an input chooses a position to read, which no sample of inputs could show safe."""
    tests = {value.producer() for value in hiding}
    choices = downstream(
        (value for value in model.graph.inputs if value not in hiding),
        lambda node, at: node not in tests and tracker.stays_shallow(node, at),
    )
    states, tokens = downstream(tracker.deep), tracker.counts[TOKENS]
    return any(
        node.inputs[0] in states and node.inputs[1] in choices
        for node in nodes_of(model, *_PICKS)
        # The tokens may have been merged with the rows.
        if any(size % tokens == 0 for size in tracker.shape_of(node.inputs[0]) or [0])
    )


def _token_outputs(
    model: ir.Model, mask: TokenMask, tracker: Tracker, fixed: Sizes
) -> dict[str, int]:
    """With their ranks."""
    is_fixed = fixed[mask.name][1] is not None
    trackers = [tracker] if is_fixed else [tracker, Tracker(model, mask, fixed, _OTHER_TOKENS)]
    stream = _stream(tracker.inputs).difference(model.graph.inputs)
    deep = downstream(tracker.deep)

    def has_tokens(output: ir.Value) -> bool:
        if any((t.shape_of(output) or ())[:2] != (*t.counts.values(),) for t in trackers):
            return False
        # A fixed number of tokens may also be the number of a text's features.
        return not is_fixed or len(tracker.shape_of(output) or ()) > 2 or is_followed(output)

    def is_followed(value: Tensor) -> bool:
        """Also through layers that keep the shape, such as a Softmax along the text."""
        if layout := tracker.ever_followed.get(value):
            return layout[:2] == ((ROWS,), (TOKENS,))
        node, shape = value and value.producer(), tracker.shape_of(value)
        alike = (v for v in (node.inputs if node else ()) if tracker.shape_of(v) == shape)
        return any(is_followed(each) for each in alike if each in deep)

    found = (v for v in model.graph.outputs if v in stream and v in deep and has_tokens(v))
    return {name_of(value): len(tracker.shape_of(value) or ()) for value in found}
