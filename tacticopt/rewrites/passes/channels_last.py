"""Channels-last layout: go between pictures and tokens with no copy.

TensorRT-RTX stores a convolution's tensors with the channels last, so a picture and its tokens are
the same bytes. It sees that only where one Transpose moves the channels, and only on the way to
tokens. The way back is a copy, unless a normalization comes after the Transpose and does it for
free; one that comes before it is split into two kernels. So the layers between a normalization and
a picture are computed as pictures.
"""

from collections.abc import Iterator

import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.rewrites.expansions import normalized
from tacticopt.rewrites.match.editing import Replacement, bypass, infer_shapes, tidy
from tacticopt.rewrites.match.linear_layers import CONVOLUTIONS, LinearLayer
from tacticopt.rewrites.match.patterns import (
    attribute,
    constant,
    is_op,
    is_tokenwise,
    known_size,
    made_by,
    nodes_of,
    only_reader,
    operand,
    other_operand,
    sizes_of,
    token_operands,
)
from tacticopt.rewrites.match.token_moves import (
    MOVES,
    Sizes,
    TokenMove,
    as_picture,
    as_tokens,
    chain_before,
    fixed_form,
    reshaped,
)

_NORM = "LayerNormalization"


def matches(model: ir.Model) -> bool:
    moves = list(_moves(model))
    is_roundabout = any(_is_roundabout(move) or _norm_before(move) for move in moves)
    return is_roundabout or bool(_as_pictures(model, moves)) or _awaits_sizes(model)


def apply(model: ir.Model, request: Request) -> None:
    for move in list(_moves(model)):
        if _is_roundabout(move) or _norm_before(move):
            _respell(move)
    tidy(model)
    infer_shapes(model)
    moves = list(_moves(model))
    pictures = _Pictures(moves)
    for node, sizes in _as_pictures(model, moves).items():
        pictures.convert(node, sizes)
    for move in moves:
        pictures.shorten(move)


def _moves(model: ir.Model) -> Iterator[TokenMove]:
    """For each tensor that moves end in, the longest chain of them that is understood."""
    pictures = _picture_values(model)
    for node in nodes_of(model, *MOVES):
        result = node.outputs[0]
        if not only_reader(result, *MOVES, but_for_shape=True):
            chain = chain_before(result)
            found = (
                TokenMove.of(chain[start:], chain[start].inputs[0] in pictures, result in pictures)
                for start in range(len(chain))
            )
            if move := next(filter(None, found), None):
                yield move


def _awaits_sizes(model: ir.Model) -> bool:
    """Whether tokens become a picture with several dynamic sizes, which a request will fix."""
    pictures = _picture_values(model)
    for picture in pictures:
        chain = chain_before(picture)
        if fixed_form(sizes_of(picture) or ()).count(-1) > 1 and any(map(_is_transpose, chain)):
            source = operand(chain[0], 0)
            has_channels = known_size(source, -1) == (known_size(picture, 1) or 0)
            is_slow = len(chain) > 1 or made_by(source, _NORM)
            if has_channels and is_slow and source not in pictures:
                return True
    return False


def _picture_values(model: ir.Model) -> set[ir.Value]:
    """What convolutions read and write, and the tensors whose axes are bound to those."""
    found: set[ir.Value] = set()
    for node in (*model.graph, *reversed(model.graph)):
        if is_op(node, *CONVOLUTIONS):
            found.update((operand(node, 0), node.outputs[0]))
        elif not is_op(node, *MOVES, _NORM, "MatMul", "Einsum"):
            values = [value for value in (*node.inputs, *node.outputs) if value and value.shape]
            ranks = {len(value.shape or ()) for value in values if value in found}
            found.update(value for value in values if len(value.shape or ()) in ranks)
    return found


def _is_roundabout(move: TokenMove) -> bool:
    """Whether a Reshape stands between a picture and the Transpose that moves its channels."""
    if not (move.from_picture or move.to_picture) or not any(map(_is_transpose, move.nodes)):
        return False
    # Joining a class token is a copy in any case.
    if move.from_picture and only_reader(move.result, "Concat", but_for_shape=True):
        return False
    ends = [move.nodes[0]] * move.from_picture + [move.nodes[-1]] * move.to_picture
    is_direct = len(move.nodes) == 1 or all(map(_is_transpose, ends))
    return not is_direct and not (move.from_picture and move.to_picture)


def _is_transpose(node: ir.Node) -> bool:
    return is_op(node, "Transpose")


def _norm_before(move: TokenMove) -> ir.Node | None:
    """A normalization whose tokens are only read in another order."""
    norm = made_by(move.source, _NORM)
    is_private = all(only_reader(operand(node, 0), but_for_shape=True) for node in move.nodes)
    if not (norm and is_private and move.reorders and _operands(norm)) or move.from_picture:
        return None
    return norm if all(len(each.shape or ()) == 1 for each in norm.inputs[1:] if each) else None


def _respell(move: TokenMove) -> None:
    norm = _norm_before(move)
    new = Replacement(*move.nodes[::-1], *filter(None, [norm]))
    value = operand(norm, 0) if norm else move.source
    value = as_tokens(new, value, len(move.before)) if move.from_picture else value
    value = move.on_tokens(new, value)
    if norm:
        epsilon = attribute(norm, "epsilon", 1e-5)
        value = new.add(_NORM, value, *norm.inputs[1:], heir_of=norm, epsilon=epsilon)
    value = as_picture(new, value, len(move.after)) if move.to_picture else value
    new.substitute(move.result, value)


def _operands(node: ir.Node) -> list[ir.Value]:
    """The tokens that a node reads, if it can read them as pictures too."""
    if not is_tokenwise(node) or is_op(node, "ReduceMean", "RMSNormalization"):
        return []
    sizes = fixed_form(sizes_of(node.outputs[0]) or ())
    tokens = [value for value in token_operands(node) if constant(value) is None]
    if len(sizes) < 2 or sizes.count(-1) > 1 or not known_size(node.outputs[0], -1):
        return []
    if is_op(node, "MatMul"):
        return tokens if LinearLayer.of(node) else []
    for value in filter(None, node.inputs):
        if value in tokens:
            fits = sizes_of(value) == sizes_of(node.outputs[0])
        else:
            tensor = constant(value)
            fits = tensor is not None and set(tensor.shape[:-1]) <= {1}
        if not fits:
            return []
    return tokens


def _as_pictures(model: ir.Model, moves: list[TokenMove]) -> dict[ir.Node, Sizes]:
    """The nodes on tokens that should work on pictures, and those pictures' sizes, in order."""
    plain = [move for move in moves if not move.reorders]
    # The tokens that can be had as a picture with no copy.
    pictured = {m.result: m.before for m in plain if m.from_picture and not m.to_picture}
    free, movable, chosen = set(pictured), set[ir.Node](), dict[ir.Node, Sizes]()
    for node in model.graph:
        tokens = _operands(node)
        if tokens and (is_op(node, _NORM) or free.issuperset(tokens)):
            # A normalization's kernel can also write its input as a picture.
            free.update((*tokens, node.outputs[0]))
            movable.add(node)
        # An activation fuses with the convolution before it.
        if tokens and not is_op(node, _NORM, "MatMul") and all(v in pictured for v in tokens):
            pictured[node.outputs[0]] = chosen[node] = pictured[tokens[0]]
    wanted = {m.source: m.after for m in plain if m.to_picture and not m.from_picture}
    for node in reversed(model.graph):
        result = node.outputs[0]
        if result in wanted and node in movable:
            chosen[node] = (*wanted[result][:-1], known_size(result, -1) or 0)
            wanted.update(dict.fromkeys(_operands(node), chosen[node]))
    return {node: chosen[node] for node in model.graph if node in chosen}


class _Pictures:
    """The picture of each converted value. The value itself becomes that picture's tokens."""

    def __init__(self, moves: list[TokenMove]) -> None:
        self._of = {
            _key(move.result, move.before): move.source
            for move in moves
            if move.from_picture and not (move.to_picture or move.reorders)
        }

    def convert(self, node: ir.Node, sizes: Sizes) -> None:
        result, rank = node.outputs[0], len(sizes)
        if not result.uses() and not result.is_graph_output():
            return
        bias = _bias_after(node)
        new, tokens = Replacement(node, *filter(None, [bias])), _operands(node)
        if layer := is_op(node, "MatMul") and LinearLayer.of(node):
            kernel = (*layer.weight_shape[::-1], *[1] * (rank - 2))
            weights = [new.weight(lambda: layer.weight.numpy().T, layer.weight.dtype, kernel)]
            if bias:
                weights.append(other_operand(bias, result))
                result = bias.outputs[0]
            source = self._picture(new, tokens[0], sizes)
            picture = new.add("Conv", source, *weights, heir_of=node, kernel_shape=kernel[2:])
        else:
            inputs = [
                self._picture(new, value, sizes) if value in tokens else _column(new, value, rank)
                for value in node.inputs
            ]
            if is_op(node, _NORM):
                # LayerNormalization has no way to say that only axis 1 is meant.
                picture = normalized(node, new, inputs, [1])[0]
            else:
                picture = new.copy(node, *inputs)
        restored, shape = as_tokens(new, picture, rank), fixed_form(sizes_of(node.outputs[0]) or ())
        restored = restored if shape == fixed_form(sizes) else reshaped(new, restored, shape)
        new.substitute(result, restored)
        self._of[_key(restored, sizes)] = picture

    def shorten(self, move: TokenMove) -> None:
        picture = self._of.get(_key(move.source, move.after))
        if picture and move.to_picture and not move.reorders:
            bypass(move.nodes[-1], picture)

    def _picture(self, new: Replacement, tokens: ir.Value, sizes: Sizes) -> ir.Value:
        key = _key(tokens, sizes)
        if key not in self._of:
            shape = [*fixed_form(sizes[:-1]), known_size(tokens, -1) or 0]
            fits = fixed_form(sizes_of(tokens) or ()) == shape
            self._of[key] = as_picture(
                new, tokens if fits else reshaped(new, tokens, shape), len(shape)
            )
        return self._of[key]


def _key(tokens: ir.Value, sizes: Sizes) -> object:
    """The same tokens may make pictures of several sizes."""
    return (tokens, *fixed_form(sizes[:-1]))


def _bias_after(node: ir.Node) -> ir.Node | None:
    result = node.outputs[0]
    add = only_reader(result, "Add") if is_op(node, "MatMul") else None
    bias = constant(other_operand(add, result)) if add else None
    return add if bias is not None and bias.shape == [known_size(result, -1)] else None


def _column(new: Replacement, value: ir.Value | None, rank: int) -> ir.Value | None:
    """A constant for each channel, so that it broadcasts over a picture."""
    tensor = constant(value)
    if tensor is None or tensor.shape in ([], [1]):
        return value
    return new.constant(tensor.numpy().reshape(-1, *[1] * (rank - 2)))
