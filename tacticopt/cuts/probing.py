"""The types and shapes of inner tensors, which a model seldom declares.

A run gives each tensor's rank, and ONNX's inference then proves which sizes are fixed. The others
stay dynamic, and share a name if they changed together from run to run.
"""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Arrays, Dim, Shape, TensorSpec
from tacticopt.cuts.inner_inputs import BY_DATA, run_piece
from tacticopt.cuts.wiring import Names, Wiring, seeded
from tacticopt.data.resizing import extent_of, set_at
from tacticopt.data.shapes.dimensions import symbols_of
from tacticopt.model.graph import inferred_types, stripped_copy
from tacticopt.model.reading import io_type
from tacticopt.reference.outputs import keeping_open

Shapes = dict[str, Shape]
_SHAPE_OF = "tacticopt.shape/"
_NO_TENSORS = ("Sequence", "SplitToSequence", "Optional", "ZipMap")
_MOST_VARIED = 6


class UndeclaredError(InputError):
    """Neither the model nor a run tells a tensor's type and rank."""


class Probe:
    """Runs the model as far as `ends`, for the shape of every tensor on the way."""

    def __init__(self, wiring: Wiring, ends: Names, plugins: Sequence[str]) -> None:
        self._wiring, self._plugins = wiring, plugins
        self._piece = wiring.piece(ends)
        self._bare = stripped_copy(wiring.extract(self._piece, {}))
        self.dtypes: dict[str, str] = {}

    def shapes(self, sets: Iterable[Arrays]) -> list[Shapes]:
        """For each of the sets on which the model runs."""
        model, types = self._wiring.extract(self._piece, {}), inferred_types(self._bare)
        names = [
            name
            for node in model.graph.node
            for name in filter(None, node.output)
            if name in self._wiring.varying and _is_tensor(node.op_type, types.get(name))
        ]
        model.graph.node.extend(helper.make_node("Shape", [n], [_SHAPE_OF + n]) for n in names)
        model.graph.output.extend(ValueInfoProto(name=_SHAPE_OF + name) for name in names)
        found = []
        with tempfile.TemporaryDirectory() as folder, keeping_open():
            self._wiring.save(seeded(model), path := Path(folder, self._wiring.path.name))
            for arrays in sets:
                # A resized set may be one that the model does not take.
                with suppress(InputError):
                    own = {name: arrays[name] for name in self._piece.inputs}
                    (made,) = run_piece(path, [own], Path(folder), True, self._plugins)
                    self.dtypes |= {n: made[n].dtype.name for n in self._piece.outputs if n in made}
                    shapes = {name: tuple(made[_SHAPE_OF + name].tolist()) for name in names}
                    found.append({name: array.shape for name, array in arrays.items()} | shapes)
        return found

    def types(self, ranks: Mapping[str, Shape]) -> dict[str, ValueInfoProto]:
        """What ONNX can prove, once it is told the ranks that it could not work out."""
        model = ModelProto()
        model.CopyFrom(self._bare)
        # Inference leaves an output that has no type without one.
        untyped = [value for value in model.graph.output if not value.type.ByteSize()]
        for value in untyped:
            model.graph.output.remove(value)
        first = inferred_types(model)
        for name, shape in ranks.items():
            kind = first.get(name, ValueInfoProto()).type.tensor_type
            element = kind.elem_type or _element(self.dtypes.get(name))
            if element and not kind.HasField("shape"):
                told = helper.make_tensor_value_info(name, element, [None] * len(shape))
                model.graph.value_info.append(told)
        with suppress(
            onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError
        ):
            model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        return inferred_types(model)


def inner_specs(
    wiring: Wiring,
    names: Names,
    inputs: Sequence[TensorSpec],
    sets: Sequence[Arrays],
    plugins: Sequence[str],
) -> list[TensorSpec]:
    """`inputs` are the model's, and `sets` a few on which it should run."""
    if not names:
        return []
    probe = Probe(wiring, names, plugins)
    stated = {value.name: value for value in wiring.proto.graph.value_info}
    types, runs = probe.types({}), []
    unforeseen = wiring.of_unforeseen_size(inputs)
    own = {dim for spec in inputs for dim in spec.dims if isinstance(dim, str)}
    if sets and not all(_is_settled(types.get(name), own) for name in names):
        # Other values at the same shapes show the sizes that depend on values.
        point = {spec.name: extent_of(spec, sets[0][spec.name]) for spec in inputs}
        others = [set_at(point, inputs, None)] if unforeseen.intersection(names) else []
        runs = probe.shapes([*sets, sets[0], *others, *_varied(inputs, sets[0])])
        types = probe.types(runs[0]) if runs else types
    namer = _Namer(inputs, runs, unforeseen, wiring.counts())
    specs = []
    for name in names:
        known = (each[name].type for each in (types, stated) if name in each)
        kind = next((each for each in known if each.tensor_type.HasField("shape")), None)
        other = types.get(name, ValueInfoProto()).type.WhichOneof("value")
        if other not in (None, "tensor_type") or (kind and not io_type(kind.tensor_type.elem_type)):
            raise InputError(
                f"{name!r} has a type that cannot pass in or out of an engine as a NumPy array.",
                "Cut the model at a float, integer or boolean tensor.",
            )
        if kind is None:
            raise UndeclaredError(
                f"The type and rank of {name!r} are unknown: the model does not declare them, and "
                "ONNX Runtime does not compute that tensor on these inputs.",
                "Give --inputs on which the model runs, or cut it at another tensor.",
            )
        dims = enumerate(kind.tensor_type.shape.dim)
        sizes = tuple(d.dim_value or namer.name(name, axis, d.dim_param) for axis, d in dims)
        specs.append(TensorSpec(name, io_type(kind.tensor_type.elem_type) or "", sizes))
    return specs


class _Namer:
    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        runs: Sequence[Shapes],
        unforeseen: set[str],
        counts: Iterable[tuple[str, int]],
    ) -> None:
        self._runs, self._inputs, self._unforeseen = runs, inputs, unforeseen
        self._counts = {self._sizes(*each) for each in counts} - {()}
        self._own = {dim for spec in inputs for dim in spec.dims}
        # By the name that inference gave, or else by the size in each run.
        self._names: dict[object, str] = {}
        for spec in inputs:
            for axis, dim in enumerate(spec.dims):
                if isinstance(dim, str):
                    self._names[dim] = dim
                    if len(set(sizes := self._sizes(spec.name, axis))) > 1:
                        self._names.setdefault(sizes, dim)

    def name(self, tensor: str, axis: int, inferred: str) -> Dim:
        sizes = self._sizes(tensor, axis)
        # A count may have stayed the same in every run, or have matched a size of the model's.
        is_count = (
            tensor in self._unforeseen and sizes in self._counts and inferred not in self._own
        )
        together = (BY_DATA, sizes) if is_count else sizes if len(set(sizes)) > 1 else None
        keys: list[object] = [each for each in (inferred, together) if each]
        name = next((self._names[key] for key in keys if key in self._names), None)
        if name is None:
            given = [tuple(run[spec.name] for spec in self._inputs) for run in self._runs]
            is_by_data = len(set(zip(given, sizes, strict=False))) > len(set(given))
            is_by_data |= is_count or (tensor in self._unforeseen and len(set(sizes)) > 1)
            spellings = (f"{BY_DATA if is_by_data else 'size_'}{number}" for number in count(1))
            name = next(each for each in spellings if each not in self._names.values())
        for key in keys or [(tensor, axis)]:
            self._names.setdefault(key, name)
        return name

    def _sizes(self, tensor: str, axis: int) -> Shape:
        return tuple(size for run in self._runs for size in run.get(tensor, ())[axis:][:1])


def _varied(inputs: Sequence[TensorSpec], like: Arrays) -> list[Arrays]:
    """For each dynamic dimension a set in which it alone is doubled, and one in which all are."""
    specs = [spec for spec in inputs if spec.is_dynamic]
    symbols = list(dict.fromkeys(s for spec in specs for s in symbols_of(spec) if s))
    choices = [*([each] for each in symbols[:_MOST_VARIED]), *([symbols] if symbols[1:] else [])]
    sets = []
    for doubled in choices:
        point = {}
        for spec in specs:
            axes = zip(symbols_of(spec), like[spec.name].shape, strict=True)
            point[spec.name] = tuple(size * (1 + (symbol in doubled)) for symbol, size in axes)
        sets.append(set_at(point, specs, like))
    return sets


def _is_settled(value: ValueInfoProto | None, own: set[str]) -> bool:
    if value is None or not value.type.tensor_type.HasField("shape"):
        return False
    return all(dim.dim_value or dim.dim_param in own for dim in value.type.tensor_type.shape.dim)


def _is_tensor(operator: str, value: ValueInfoProto | None) -> bool:
    if value is not None and value.type.WhichOneof("value"):
        return bool(value.type.HasField("tensor_type"))
    return not operator.startswith(_NO_TENSORS)


def _element(dtype: str | None) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) if dtype else TensorProto.UNDEFINED
