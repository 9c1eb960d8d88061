"""Statistics of a model's intermediate tensors, and the nodes that may leave FP16's range.

Each tensor is reduced inside the graph, since all the tensors together would not fit in memory.
"""

import math
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from tacticopt.core.arrays.saved_sets import Sets
from tacticopt.core.records.tensors import Array
from tacticopt.model.element_types import float_tensors
from tacticopt.model.graph import FreshNames, carries_values, data_tensors, opset_of
from tacticopt.model.node_names import origins_of, read_with_node_names
from tacticopt.model.weights import save_standalone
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
    model: ModelProto,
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
    probes = _Probes(model, places)
    watched = {
        name: (probes.peak(name), probes.sample(name), probes.shape(name)) for name in tensors
    }
    by_channel = {name: probes.by_channel(name, layout) for name, layout in channels.items()}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "watched.onnx")
        probes.expose([name for each in (*watched.values(), *by_channel.values()) for name in each])
        save_standalone(model, folder, path)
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
    """The channel of each element that `_Probes.sample` takes from a tensor of this shape."""
    padded = [1] * ((layout.rank or 0) - len(shape)) + shape.tolist()
    count, *inner = padded[1:] if layout.rank else padded[-1:]
    positions = (places * shape.prod()).astype(int)
    return np.asarray(positions // max(1, math.prod(inner)) % count, np.int32)


class _Probes:
    def __init__(self, model: ModelProto, places: Array) -> None:
        self._graph = model.graph
        self._opset = opset_of(model)
        self._fresh = FreshNames(model.graph)
        self._flat: dict[str, str] = {}
        self._any_length = self._constant(np.array([-1]))
        self._zero = self._constant(np.zeros(1, np.float32))
        self._places = self._constant(places)

    def peak(self, name: str) -> str:
        return self._add("ReduceMax", self._add("Abs", self._flattened(name)), keepdims=0)

    def shape(self, name: str) -> str:
        return self._add("Shape", name)

    def sample(self, name: str) -> str:
        size = self._add("Cast", self._add("Size", name), to=TensorProto.DOUBLE)
        scaled = self._add("Mul", self._places, size)
        places = self._add("Cast", scaled, to=TensorProto.INT64)
        return self._add("Gather", self._flattened(name), places)

    def by_channel(self, name: str, layout: Channels) -> tuple[str, str]:
        """Add per-channel reductions, and return the names of the means and of the peaks."""
        axes = [0, *range(2, layout.rank or 2)]
        if layout.rank:
            # The operand of an addition may have fewer axes than its sum.
            name = self._add("Mul", name, self._constant(np.ones((1,) * layout.rank, np.float32)))
        else:
            name = self._add("Reshape", name, self._constant(np.array([-1, layout.width])))

        def reduced(operator: str, tensor: str) -> str:
            if self._opset >= _AXES_ARE_AN_INPUT:
                return self._add(operator, tensor, self._constant(np.array(axes)), keepdims=0)
            return self._add(operator, tensor, axes=axes, keepdims=0)

        return reduced("ReduceMean", name), reduced("ReduceMax", self._add("Abs", name))

    def expose(self, names: Collection[str]) -> None:
        self._graph.ClearField("output")
        self._graph.output.extend(ValueInfoProto(name=name) for name in names)

    def _flattened(self, name: str) -> str:
        """Flatten a tensor and append a zero, so that even an empty tensor has a value."""
        if name not in self._flat:
            flat = self._add("Reshape", name, self._any_length)
            self._flat[name] = self._add("Concat", flat, self._zero, axis=0)
        return self._flat[name]

    def _constant(self, array: Array) -> str:
        return self._add("Constant", value=numpy_helper.from_array(array))

    def _add(self, operator: str, *inputs: str, **attributes: object) -> str:
        result = self._fresh("probe", str(len(self._graph.node)))
        self._graph.node.append(helper.make_node(operator, inputs, [result], **attributes))  # type: ignore[arg-type]
        return result


def float_nodes(path: Path) -> list[str]:
    """Return the nodes that read or write input-dependent FP32 tensors, in graph order."""
    return list(_float_data(read_with_node_names(path)))


def beyond_fp16(path: Path, sets: Sets) -> list[str]:
    """Return the nodes that touch a tensor whose peak, on any set, is beyond FP16's range."""
    model = read_with_node_names(path)
    by_node = _float_data(model)
    tensors = list(dict.fromkeys(name for names in by_node.values() for name in names))
    activity = (tensors and watch(model, path.parent, tensors, sets)) or {}
    # A tensor that is already infinite in FP32, such as a mask's bias, loses nothing.
    beyond = {
        name
        for name, seen in activity.items()
        if _TOO_LARGE < seen.peak < np.inf or 0 < seen.least_peak < _TOO_SMALL
    }
    return [node for node, names in by_node.items() if beyond.intersection(names)]


def _float_data(model: ModelProto) -> dict[str, list[str]]:
    """The FP32 activations that each of the user's nodes reads or writes."""
    graph = model.graph
    data = data_tensors(graph) & float_tensors(model)

    def touched(node: NodeProto) -> list[str]:
        read = (name for at, name in enumerate(node.input) if carries_values(node, at))
        return [name for name in (*read, *node.output) if name in data]

    by_origin: dict[str, list[str]] = {}
    for node in graph.node:
        for origin in origins_of(node) if (names := touched(node)) else ():
            by_origin.setdefault(origin, []).extend(names)
    return by_origin
