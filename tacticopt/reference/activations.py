"""Statistics of a model's intermediate tensors, and the nodes that may leave FP16's range.

Each tensor is reduced inside the graph, since all the tensors together would not fit in memory.
"""

import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from tacticopt.core.arrays.saved_sets import Sets
from tacticopt.core.records.tensors import Array
from tacticopt.model.element_types import float_tensors
from tacticopt.model.ir_model import (
    add_initializer,
    as_written,
    downstream,
    fresh_name,
    named_node,
    opset_in,
    reads_values,
    save_ir,
)
from tacticopt.model.node_names import origins_of, read_with_node_names
from tacticopt.reference.outputs import compute_reference

_SAMPLED = 1 << 18
_AXES_ARE_AN_INPUT = 18

# Half of FP16's largest number, since other inputs will go further than the samples did.
_TOO_LARGE = float(np.finfo(np.float16).max) / 2
_TOO_SMALL = float(np.finfo(np.float16).smallest_normal)


class Channels(NamedTuple):
    """Where a tensor has its channels: on axis 1 of `rank` axes, or else on the last axis."""

    rank: int | None
    width: int = 0


@dataclass(frozen=True)
class Activity:
    """The statistics of one activation tensor over all input sets."""

    # The largest magnitude.
    peak: float
    # That of the set where it is smallest, among those where it is not 0.
    least_peak: float
    # Values sampled at random positions.
    sample: Array
    # The mean number of elements.
    size: float
    # Per-channel statistics, if they were requested, and each sampled value's channel.
    means: Array | None = None
    peaks: Array | None = None
    sample_channels: Array | None = None


def watch(
    model: ir.Model,
    folder: Path,
    tensors: Sequence[str],
    sets: Sets,
    channels: Mapping[str, Channels] | None = None,
) -> dict[str, Activity] | None:
    """Collect statistics for `tensors`, or return None if ONNX Runtime cannot run the model.

    The tensors in `channels` also get per-channel statistics. `folder` holds the model's external
    data. `model` is modified, and unusable afterwards.
    """
    sampled = _SAMPLED // len(sets) if channels else 1
    places, channels = np.random.default_rng(0).random(max(1, sampled)), channels or {}
    probes, named = _Probes(model.graph, places), ir.convenience.create_value_mapping(model.graph)
    watched = {name: probes.whole(named[name]) for name in tensors}
    by_channel = {name: probes.by_channel(named[name], each) for name, each in channels.items()}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "watched.onnx")
        save_ir(model, folder, path)
        found = compute_reference(path, sets, made_up=False)
    if found is None:
        return None

    def activity(name: str) -> Activity:
        peaks, samples, shapes = ([outputs[probe] for outputs in found] for probe in watched[name])
        size = float(np.mean([shape.prod() for shape in shapes]))
        least = float(min(filter(None, peaks), default=0))
        whole = Activity(float(np.max(peaks)), least, np.concatenate(samples), size)
        # The operand of an addition may also have more axes than the convolution's result.
        if name not in channels or len(shapes[0]) > (channels[name].rank or math.inf):
            return whole
        means, tops = ([outputs[probe] for outputs in found] for probe in by_channel[name])
        sampled = np.concatenate([_channels_at(places, shape, channels[name]) for shape in shapes])
        return replace(
            whole, means=np.mean(means, axis=0), peaks=np.max(tops, axis=0), sample_channels=sampled
        )

    return {name: activity(name) for name in tensors}


def _channels_at(places: Array, shape: Array, layout: Channels) -> Array:
    """The channel of each element that `_Probes.whole` samples from a tensor of this shape."""
    padded = [1] * ((layout.rank or 0) - len(shape)) + shape.tolist()
    width, *inner = padded[1:] if layout.rank else padded[-1:]
    positions = (places * shape.prod()).astype(int)
    return np.asarray(positions // max(1, math.prod(inner)) % width, np.int32)


class _Probes:
    """Adds reductions to a graph, as its only outputs. Its methods return their names."""

    def __init__(self, graph: ir.Graph, places: Array) -> None:
        self._graph = graph
        self._count = count()
        self._any_length = self._constant(np.array([-1]))
        self._zero = self._constant(np.zeros(1, np.float32))
        self._places = self._constant(places)
        graph.outputs.clear()

    def whole(self, tensor: ir.Value) -> list[str]:
        """The peak, the sample and the shape."""
        # With a zero appended, even an empty tensor has a value.
        flat = self._add(
            "Concat", self._add("Reshape", tensor, self._any_length), self._zero, axis=0
        )
        peak = self._add("ReduceMax", self._add("Abs", flat), keepdims=0)
        size = self._add("Cast", self._add("Size", tensor), to=ir.DataType.DOUBLE)
        places = self._add("Cast", self._add("Mul", self._places, size), to=ir.DataType.INT64)
        return self._expose(peak, self._add("Gather", flat, places), self._add("Shape", tensor))

    def by_channel(self, tensor: ir.Value, layout: Channels) -> list[str]:
        """The means and the peaks."""
        axes = [0, *range(2, layout.rank or 2)]
        if layout.rank:
            # The operand of an addition may have fewer axes than its sum.
            tensor = self._add(
                "Mul", tensor, self._constant(np.ones((1,) * layout.rank, np.float32))
            )
        else:
            tensor = self._add("Reshape", tensor, self._constant(np.array([-1, layout.width])))

        def reduced(operator: str, operand: ir.Value) -> ir.Value:
            if opset_in(self._graph) >= _AXES_ARE_AN_INPUT:
                return self._add(operator, operand, self._constant(np.array(axes)), keepdims=0)
            return self._add(operator, operand, axes=axes, keepdims=0)

        return self._expose(
            reduced("ReduceMean", tensor), reduced("ReduceMax", self._add("Abs", tensor))
        )

    def _expose(self, *results: ir.Value) -> list[str]:
        self._graph.outputs.extend(results)
        return [str(each.name) for each in results]

    def _constant(self, array: Array) -> ir.Value:
        return add_initializer(self._graph, self._name(), array)

    def _add(self, operator: str, *inputs: ir.Value, **given: Any) -> ir.Value:
        self._graph.append(node := named_node(operator, inputs, self._name(), **given))
        return node.outputs[0]

    def _name(self) -> str:
        return fresh_name(self._graph, "probe", str(next(self._count)))


def float_nodes(path: Path) -> list[str]:
    """Return the nodes that read or write input-dependent FP32 tensors, in graph order."""
    return list(_float_data(path)[1])


def beyond_fp16(path: Path, sets: Sets) -> list[str]:
    """Return the nodes that touch a tensor whose peak, on any set, is beyond FP16's range."""
    model, by_node = _float_data(path)
    tensors = list(dict.fromkeys(name for names in by_node.values() for name in names))
    activity = (tensors and watch(model, path.parent, tensors, sets)) or {}
    # A tensor that is already infinite in FP32, such as a mask's bias, loses nothing.
    beyond = {
        name
        for name, seen in activity.items()
        if _TOO_LARGE < seen.peak < np.inf or 0 < seen.least_peak < _TOO_SMALL
    }
    return [node for node, names in by_node.items() if beyond.intersection(names)]


def _float_data(path: Path) -> tuple[ir.Model, dict[str, list[str]]]:
    """The model, and the FP32 activations that each of the user's nodes reads or writes."""
    proto = read_with_node_names(path)
    floats, model = float_tensors(proto), as_written(proto, path.parent)
    data = downstream(model.graph.inputs)
    by_origin: dict[str, list[str]] = {}
    for node, written in zip(model.graph, proto.graph.node, strict=True):
        touched = (*(node.inputs if reads_values(node) else ()), *node.outputs)
        names = [each.name for each in touched if each and each in data and each.name in floats]
        for origin in origins_of(written) if names else ():
            by_origin.setdefault(origin, []).extend(names)
    return model, by_origin
