"""The names of the tensors that a network's layers read and write."""

from collections.abc import Iterable
from typing import Any


def written_by(layers: Iterable[Any]) -> list[str]:
    return [layer.get_output(at).name for layer in layers for at in range(layer.num_outputs)]


def read_by(layer: Any) -> list[str]:
    tensors = (layer.get_input(place) for place in range(layer.num_inputs))
    return [tensor.name for tensor in tensors if tensor is not None]
