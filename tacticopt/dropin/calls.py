"""A call as an engine sees it: its tensors, and a signature for everything else."""

import inspect
import math
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch

from tacticopt.core.records.tensors import Shape
from tacticopt.core.serial import digest
from tacticopt.dropin.containers import UnsupportedError, class_name, container_of
from tacticopt.dropin.decoders import Decoder
from tacticopt.frontends.calls import unique
from tacticopt.frontends.examples import Parameters

PLAIN = frozenset({type(None), bool, int, float, str})
_CONSTANTS = PLAIN | {torch.dtype, torch.device, torch.Size}
_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

# A class, and then: for a tensor its type, device, rank and whether it is channels last; for a
# container its keys and the trees of their values; for a constant itself.
Tree = tuple[Any, ...]


class Signature(NamedTuple):
    tree: Tree
    # A decoder's `prompt` or `step`.
    stage: str
    autocast: Any
    # If a tensor is given twice, where each first comes. A module may ask `key is query`.
    firsts: tuple[int, ...]

    def sha256(self) -> str:
        """The same in every process, and on each of a machine's GPUs."""
        return digest(_portable(tuple(self)))


class Call(NamedTuple):
    signature: Signature
    tensors: list[Any]
    shapes: tuple[Shape, ...]
    # Each container among the arguments, the dict of them all first.
    containers: list[Any]
    # The arguments that a decoder's call came without.
    added: tuple[str, ...]


class Reader:
    """Reads the calls of one `forward`."""

    def __init__(self, module: Any, forward: Any) -> None:
        try:
            self._parameters = Parameters.of(forward)
        except (TypeError, ValueError):
            self._parameters = Parameters((), (), ())
        self._decoder = Decoder.of(module, self._parameters.named)

    def read(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        parameters, given, count = self._parameters, dict(kwargs), len(args) + len(kwargs)
        for place, value in enumerate(args):
            given[parameters.name_at(place)] = value
        if len(given) != count:
            raise UnsupportedError("an argument is given twice")
        stage, added = self._decoder.complete(given) if self._decoder else ("", ())
        # In the order of the signature, so that the caller's order changes nothing.
        ordered = {name: given[name] for name in parameters.named if name in given}
        ordered.update(given)
        tensors: list[Any] = []
        containers: list[Any] = []
        tree = scan(ordered, tensors, containers)
        if not tensors:
            raise UnsupportedError("it takes no tensor")
        where = "cuda" if tensors[0].is_cuda else "cpu"
        autocast = torch.get_autocast_dtype(where) if torch.is_autocast_enabled(where) else None
        shapes = tuple([tensor.shape for tensor in tensors])
        ids = list(map(id, tensors))
        firsts = tuple(map(ids.index, ids)) if len(set(ids)) < len(ids) else ()
        return Call(Signature(tree, stage, autocast, firsts), tensors, shapes, containers, added)

    def by_place(self, count: int) -> list[str]:
        return [self._parameters.name_at(place) for place in range(count)]


def scan(value: Any, tensors: list[Any], containers: list[Any], is_traced: bool = False) -> Tree:
    """The value's tree. Its tensors and containers are added to the lists."""
    kind: type = type(value)
    if kind in _TENSORS or (is_traced and isinstance(value, torch.Tensor)):
        if value.is_nested or value.layout is not torch.strided:
            raise UnsupportedError("a sparse or nested tensor cannot cross to an engine")
        tensors.append(value)
        rank = value.ndim
        # Convolutions hand that layout on to their results.
        is_last = rank in _CHANNELS_LAST and not is_traced and _is_channels_last(value)
        return torch.Tensor, value.dtype, value.device, rank, is_last
    if kind is float and not abs(value) > 0:
        # As keys, 0.0 and -0.0 would be one, and each NaN another.
        return repr(value), math.nan if math.isnan(value) else value
    if kind in _CONSTANTS or isinstance(value, Enum):
        return kind, value
    items = container_of(kind).items(value)
    if kind is not tuple:
        for other in containers:
            if other is value:
                raise UnsupportedError(f"it takes the same {kind.__name__} twice")
    containers.append(value)
    trees = [scan(each, tensors, containers, is_traced) for each in items.values()]
    return kind, tuple(items), tuple(trees)


def _is_channels_last(tensor: Any) -> bool:
    layout = _CHANNELS_LAST[tensor.ndim]
    return not tensor.is_contiguous() and tensor.is_contiguous(memory_format=layout)


def rebuilt(tree: Tree, tensors: Iterator[Any]) -> Any:
    """A value with this tree, around other tensors."""
    if tree[0] is torch.Tensor:
        return next(tensors)
    if len(tree) == 2:
        return tree[1]
    kind, keys, trees = tree
    items = {key: rebuilt(each, tensors) for key, each in zip(keys, trees, strict=True)}
    return container_of(kind).make(kind, items)


def tensor_names(tree: Tree) -> list[str]:
    """Each tensor is named for its argument, and the keys that lead to it."""

    def paths(own: Tree, path: str) -> Iterator[str]:
        if own[0] is torch.Tensor:
            yield path
        elif len(own) == 3:
            for key, each in zip(own[1], own[2], strict=True):
                yield from paths(each, joined(path, key))

    names: list[str] = []
    for path in paths(tree, ""):
        names.append(unique(path, names.__contains__))
    return names


def joined(path: str, key: object) -> str:
    word = "".join(each if each.isascii() and each.isalnum() else "_" for each in str(key))
    return f"{path}_{word}" if path else word


def _portable(value: Any) -> Any:
    if type(value) is tuple:
        return list(map(_portable, value))
    if inspect.isclass(value):
        return class_name(value)
    return value.type if isinstance(value, torch.device) else repr(value)
