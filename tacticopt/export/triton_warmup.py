"""Triton's warm-up. Zeros may be no valid id, length or mask, and a failure fails the load."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from tacticopt.core.records.tensors import Array, Arrays
from tacticopt.export.pbtxt import quoted
from tacticopt.export.triton_ports import Point, Port


def needs_example(port: Port) -> bool:
    return port.dtype.startswith(("int", "bool")) and not port.spec.holds_shape


def warmup_file_name(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:16]}.bin"


class Warmup:
    def __init__(self, ports: Sequence[Port], examples: Sequence[Arrays], is_batched: bool) -> None:
        self._ports, self._examples, self._is_batched = ports, examples, is_batched
        # The files that the samples read, by name.
        self.files: dict[str, bytes] = {}

    def samples(self, points: Sequence[Point]) -> Iterator[str]:
        if not self._examples and any(map(needs_example, self._ports)):
            return
        for number, point in enumerate(points, 1):
            batch = next(iter(point.values()))[0] if self._is_batched else 1
            inputs = " ".join(self._input(port, point) for port in self._ports)
            yield f'model_warmup {{ name: "shapes {number}" batch_size: {batch} {inputs} }}'

    def _input(self, port: Port, point: Point) -> str:
        name, extent = port.spec.name, point[port.spec.name]
        shape, values = extent[self._is_batched :] or (1,), None
        if port.spec.holds_shape:
            shape, values = (len(extent),), np.array(extent)
        elif needs_example(port) and all(shape) and (example := self._example(point)[name]).size:
            values = np.resize(example, shape)
        data = "zero_data: true" if values is None else self._file(values.astype(port.dtype))
        value = f"data_type: {port.data_type} dims: {list(shape)} {data}"
        return f"inputs {{ key: {quoted(port.name)} value {{ {value} }} }}"

    def _example(self, point: Point) -> Arrays:
        """A length or an index is valid only for the sizes that it was made for."""
        axes = slice(self._is_batched, None)
        shaped = [port.spec.name for port in self._ports if not port.spec.holds_shape]
        fitting = (
            each
            for each in self._examples
            if all(each[name].shape[axes] == point[name][axes] for name in shaped)
        )
        return next(fitting, self._examples[0])

    def _file(self, values: Array) -> str:
        self.files[name := warmup_file_name(values.tobytes())] = values.tobytes()
        return f'input_data_file: "{name}"'
