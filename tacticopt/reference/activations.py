"""Activation statistics: the peaks, means and samples of a model's intermediate tensors.

Each tensor is reduced inside the graph, since all the tensors together would not fit in memory.
"""

import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from tacticopt.core.saved_sets import Sets
from tacticopt.core.tensors import Array
from tacticopt.model.graph import FreshNames
from tacticopt.model.nodes import opset_of
from tacticopt.model.weights import save_standalone
from tacticopt.reference.outputs import compute_reference

_SAMPLED = 1 << 16
_AXES_ARE_AN_INPUT = 18


@dataclass(frozen=True)
class Activity:
    """The statistics of one activation tensor over all input sets."""

    # The largest magnitude.
    peak: float
    # Values sampled at random positions.
    sample: Array
    # The mean number of elements.
    size: float
    # Per-channel statistics, if they were requested.
    means: Array | None = None
    peaks: Array | None = None


def watch(
    model: ModelProto,
    folder: Path,
    tensors: Sequence[str],
    sets: Sets,
    ranks: dict[str, int] | None = None,
) -> dict[str, Activity] | None:
    """Collect statistics for `tensors`, or return None if ONNX Runtime cannot run the model.

    The tensors in `ranks` also get per-channel statistics. `folder` holds the model's external
    data. `model` is modified, and unusable afterwards.
    """
    probes = _Probes(model, max(1, _SAMPLED // len(sets)))
    peaks = {name: probes.peak(name) for name in tensors}
    samples = {name: probes.sample(name) for name in tensors}
    sizes = {name: probes.size(name) for name in tensors}
    by_channel = {name: probes.by_channel(name, rank) for name, rank in (ranks or {}).items()}
    means = {name: pair[0] for name, pair in by_channel.items()}
    tops = {name: pair[1] for name, pair in by_channel.items()}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "watched.onnx")
        probes.expose(
            [name for each in (peaks, samples, sizes, means, tops) for name in each.values()]
        )
        save_standalone(model, folder, path)
        found = compute_reference(path, sets, made_up=False)
    if found is None:
        return None
    return {
        name: Activity(
            float(np.max([outputs[peaks[name]] for outputs in found])),
            np.concatenate([outputs[samples[name]] for outputs in found]),
            float(np.mean([outputs[sizes[name]] for outputs in found])),
            np.mean([outputs[means[name]] for outputs in found], axis=0) if name in means else None,
            np.max([outputs[tops[name]] for outputs in found], axis=0) if name in tops else None,
        )
        for name in tensors
    }


class _Probes:
    def __init__(self, model: ModelProto, sampled: int) -> None:
        self._graph = model.graph
        self._opset = opset_of(model)
        self._fresh = FreshNames(model.graph)
        self._flat: dict[str, str] = {}
        self._any_length = self._constant(np.array([-1]))
        self._zero = self._constant(np.zeros(1, np.float32))
        self._places = self._constant(np.random.default_rng(0).random(sampled))

    def peak(self, name: str) -> str:
        return self._add("ReduceMax", self._add("Abs", self._flattened(name)), keepdims=0)

    def size(self, name: str) -> str:
        return self._add("Cast", self._add("Size", name), to=TensorProto.DOUBLE)

    def sample(self, name: str) -> str:
        scaled = self._add("Mul", self._places, self.size(name))
        places = self._add("Cast", scaled, to=TensorProto.INT64)
        return self._add("Gather", self._flattened(name), places)

    def by_channel(self, name: str, rank: int) -> tuple[str, str]:
        """Add per-channel reductions, and return the names of the means and of the peaks."""
        axes = [0, *range(2, rank)]
        # The operand of an addition may have fewer axes than its sum.
        name = self._add("Mul", name, self._constant(np.ones((1,) * rank, np.float32)))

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
