"""Generates the `config.pbtxt` under which Triton runs an engine as it was timed and planned.

Its warm-up takes care: zeros may be no valid id, length or mask, and a failure fails the load.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tacticopt.backends.matching import needed_plugins
from tacticopt.core.errors import CorruptEntryError, InputError
from tacticopt.core.records.commands import spell_point
from tacticopt.core.records.formats import echo_notice, engine_dtype, engine_names
from tacticopt.core.records.interface import in_engine_layout
from tacticopt.core.records.knobs import BUCKETS, CUDA_GRAPH
from tacticopt.core.records.profiles import choose_profile, tritons_profile
from tacticopt.core.records.record import export_notice
from tacticopt.core.records.request import is_python_plugin
from tacticopt.core.records.serving import (
    ServingPlan,
    lists_every_shape,
    loses_graph,
    max_batch_size,
    why_unbatched,
    with_rows,
)
from tacticopt.core.records.tensors import (
    Array,
    Arrays,
    Shape,
    ShapeRange,
    TensorSpec,
    accepted_range,
)
from tacticopt.export.pbtxt import quoted
from tacticopt.store.entry import Entry

# The shape of each input, or the values of one that holds a shape.
Point = dict[str, Shape]


@dataclass(frozen=True)
class Port:
    # The engine's name for it, which is the model's unless an input is also an output.
    name: str
    spec: TensorSpec
    dtype: str
    # With the batch axis, and -1 for a size that varies.
    dims: Shape
    # The shapes that an input takes, or that an output has if the inputs have only one.
    accepted: ShapeRange | None
    # For an input that holds a shape: the range of its values.
    values: ShapeRange | None
    is_gpu: bool
    is_non_linear: bool

    @property
    def data_type(self) -> str:
        return f"TYPE_{self.dtype.upper().replace('FLOAT', 'FP')}"

    @property
    def is_shape(self) -> bool:
        return self.spec.holds_shape and self.is_gpu

    def is_dynamic(self, axis: int) -> bool:
        """ONNX Runtime's model keeps an axis dynamic that was tuned at one size."""
        declared = self.spec.dims[axis : axis + 1]
        return self.dims[axis] == -1 or not (
            self.is_gpu or isinstance(next(iter(declared), None), int)
        )

    def takes(self, axis: int, size: int) -> bool:
        if self.accepted:
            return self.accepted.min[axis] <= size <= self.accepted.max[axis]
        return self.dims[axis] in (-1, size)


class TritonConfig:
    def __init__(
        self,
        entry: Entry,
        name: str,
        files: Mapping[str, str],
        plan: ServingPlan | None,
    ) -> None:
        """`files` maps each compute capability to its engine's file."""
        self._record = record = entry.record
        self.name, self._plan = name, plan
        needs_python = any(map(is_python_plugin, needed_plugins(record)))
        if record.request.features.strip_weights or needs_python:
            raise InputError(
                "Triton's TensorRT back end can neither refit a stripped engine nor import a "
                "Python plugin.",
                "Search without --strip-weights, and give each plugin an aot_impl. Or call "
                "tacticopt.load from Triton's Python back end.",
            )
        self._inputs, self._outputs = record.interface.inputs, record.interface.outputs
        self._request = in_engine_layout(record.request)
        self._ranges = self._request.shapes
        self._is_gpu = record.target.backend != "cpu"
        if self._is_gpu and "TensorScatter" in record.model.operators:
            raise InputError(
                "This engine writes its cache in place, and Triton's TensorRT back end gives "
                "every output a buffer of its own.",
                "Call tacticopt.load from Triton's Python back end.",
            )
        if plan and set(plan.shapes) != {spec.name for spec in self._inputs}:
            raise CorruptEntryError(
                f"The serving plan in {entry.folder} is another model's.",
                "Run `tacticopt plan` on the entry again.",
            )
        inputs, outputs = entry.checked_sets()
        self.engine_batch = limit = max_batch_size(record, outputs)
        self.why_unbatched = why_unbatched(record)
        self._max_batch = min(limit, plan.max_batch) if plan else limit
        self._is_listed = not plan or lists_every_shape(plan.mix, plan.origin)
        self._points = self._expected_points()
        self._echoes = engine_names(record.model, entry.engine) if self._is_gpu else {}
        self.inputs = [self._port(spec, inputs, is_input=True) for spec in self._inputs]
        self.outputs = [self._port(spec, outputs, is_input=False) for spec in self._outputs]
        self.platform = "tensorrt_plan" if self._is_gpu else "onnxruntime_onnx"
        self.profiles = list(record.build.profiles) if self._is_gpu else []
        lines = [
            f"name: {quoted(name)}",
            f'platform: "{self.platform}"',
            f"max_batch_size: {self._max_batch}",
            *(f"input {{ {self._tensor(port)} }}" for port in self.inputs),
            *(f"output {{ {self._tensor(port)} }}" for port in self.outputs),
            *(self._for_tensorrt(files) if self._is_gpu else self._for_onnx_runtime(files)),
        ]
        if plan and self._max_batch:
            delay = f"max_queue_delay_microseconds: {round(1000 * plan.queue_delay_ms)}"
            lines.append(f"dynamic_batching {{ preferred_batch_size: {self._max_batch} {delay} }}")
        # All but the warm-up.
        self.settings = "\n".join(lines)

    def with_warmup(self, examples: Sequence[Arrays]) -> tuple[str, dict[str, bytes]]:
        """The whole text, and the files that its warm-up reads, by name."""
        warmup = Warmup(self.inputs, examples, is_batched=bool(self._max_batch))
        return "\n".join([self.settings, *warmup.samples(self._points), ""]), warmup.files

    def notices(self) -> Iterator[str]:
        """Where Triton will not run the engine as it was timed."""
        record, features = self._record, self._request.features
        yield from (echo_notice(name, *own) for name, own in self._echoes.items())
        if self.why_unbatched:
            yield self.why_unbatched
        if features.has_host_code:
            yield (
                "The plan carries code of its own, so start Triton with "
                "--backend-config=tensorrt,version-compatible=true."
            )
        if loss := export_notice(record.outcome):
            yield loss
        if features.weight_budget:
            yield "Triton streams no weights, so it needs room on the GPU for all of them."
        if loses_graph(record, self._max_batch):
            gain = record.outcome.gains.get(CUDA_GRAPH)
            yield (
                "Triton launches no CUDA graph for a model that it does not batch, so the graph's "
                f"gain{f' of {gain:.2f}x' if gain else ''} is lost. It keeps the graph if every "
                "input and output leads with a batch dimension whose range starts at 1."
            )
        elif record.outcome.settings.get(CUDA_GRAPH) and not self._is_listed:
            yield "The configuration has no CUDA graphs, as the plan's requests vary too much."
        profiles = self.profiles
        for point in self._points if len(profiles) > 1 else ():
            timed = choose_profile(profiles, point)
            if (taken := tritons_profile(profiles, point, bool(self._max_batch))) != timed:
                yield (
                    f"Triton will run {spell_point(point)} on optimization profile {taken}, and "
                    f"it was timed on profile {timed}. A search with --set profiles=wide gives an "
                    "engine that Triton runs as it was timed."
                )
        if self._max_batch < self.engine_batch:
            yield (
                f"The plan's batch limit is {self._max_batch}, so Triton refuses a larger request, "
                f"though the engine takes up to {self.engine_batch}."
            )

    def _expected_points(self) -> list[Point]:
        """The shapes that were timed, and the plan's smallest and largest batch."""
        optimum = {name: each.opt for name, each in self._ranges.items()}
        fixed = {spec.name: accepted_range(spec, self._ranges).opt for spec in self._inputs}
        timed = [each.shapes for each in self._request.served] or [optimum]
        points = [{**fixed, **point} for point in timed]
        if not self._max_batch:
            return points
        fitting = [point for point in points if _batch_of(point) <= self._max_batch]
        if not self._plan:
            return _distinct(fitting)
        # Only the timed shapes are sure to have inputs that a warm-up can run on.
        usual = self._plan.shapes if self._plan.origin in (None, "served") else points[0]
        return _distinct([*fitting, *(with_rows(usual, rows) for rows in (1, self._max_batch))])

    def _bucket_points(self) -> list[Point]:
        """Triton pads nothing, so a bucket of another dimension than the batch is rarely met."""
        outcome = self._record.outcome
        buckets = outcome.traffic and outcome.settings.get(BUCKETS) and outcome.traffic.buckets
        if not buckets or any(each.min[1:] != each.max[1:] for each in self._ranges.values()):
            return []
        return [point for point in buckets.ready if _batch_of(point) <= self._max_batch]

    def _planned_points(self) -> list[Point]:
        """A graph serves one shape, and under a lighter load every smaller batch forms."""
        if not self._plan:
            return []
        requests = [each.shapes for each in self._plan.mix] or [self._plan.shapes]
        return [with_rows(each, rows + 1) for each in requests for rows in range(self._max_batch)]

    def _port(self, spec: TensorSpec, sets: Sequence[Arrays], is_input: bool) -> Port:
        seen = {arrays[spec.name].shape for arrays in sets}
        shape, shapes = min(seen), self._ranges.get(spec.name)
        rank = len(shape)
        if shapes and not spec.holds_shape:
            pairs = zip(shapes.min, shapes.max, strict=True)
            dims = [low if low == high else -1 for low, high in pairs]
        elif len(spec.dims) == rank:
            dims = [dim if isinstance(dim, int) else -1 for dim in spec.dims]
        else:
            dims = [-1] * rank
        if not dims:
            raise InputError(
                f"Triton has no scalars, and {spec.name!r} is one.",
                "Export the model with the shape [1] for it.",
            )
        accepted = None if spec.holds_shape else shapes
        has_one_shape = len(seen) == 1 and all(r.min == r.max for r in self._ranges.values())
        if not accepted and (-1 not in dims or has_one_shape):
            accepted = ShapeRange(shape, shape, shape)
        features = self._request.features
        return Port(
            self._echoes.get(spec.name, (spec.name,) * 2)[not is_input],
            spec,
            engine_dtype(self._record.target, spec.dtype),
            tuple(dims),
            accepted,
            shapes if spec.holds_shape else None,
            self._is_gpu,
            spec.name in (features.input_formats if is_input else features.output_formats),
        )

    def _tensor(self, port: Port) -> str:
        dims = list(port.dims[bool(self._max_batch) :])
        fields = [f"name: {quoted(port.name)}", f"data_type: {port.data_type}"]
        fields.append(f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }")
        if port.is_shape:
            fields.append("is_shape_tensor: true")
        if port.is_non_linear:
            fields.append("is_non_linear_format_io: true")
        return " ".join(fields)

    def _for_tensorrt(self, files: Mapping[str, str]) -> Iterator[str]:
        # Triton fails to load a profile whose smallest batch is above its limit.
        listed = " ".join(
            f'profile: "{index}"'
            for index, profile in enumerate(self.profiles)
            if not self._max_batch or all(r.min[0] <= self._max_batch for r in profile.values())
        )
        if (core := self._request.features.dla_core) is not None:
            listed += f" secondary_devices {{ kind: KIND_NVDLA device_id: {core} }}"
        yield f"instance_group {{ kind: KIND_GPU count: {self._instances} {listed} }}"
        for capability, file in files.items():
            yield f"cc_model_filenames {{ key: {quoted(capability)} value: {quoted(file)} }}"
        if self._record.outcome.settings.get(CUDA_GRAPH) and self._max_batch and self._is_listed:
            yield "optimization { cuda { graphs: true"
            points = _distinct([*self._planned_points(), *self._points, *self._bucket_points()])
            yield from (f"  {self._graph(point)}" for point in points)
            yield "} }"

    def _graph(self, point: Point) -> str:
        fields = [f"batch_size: {_batch_of(point)}"]
        # With no shapes given, Triton takes the other dimensions from each profile's optimum.
        if any(each.min[1:] != each.max[1:] for each in self._ranges.values()):
            shapes = {port.name: list(point[port.spec.name][1:]) for port in self.inputs}
            fields += [
                f"input {{ key: {quoted(name)} value {{ dim: {shape} }} }}"
                for name, shape in shapes.items()
            ]
        return f"graph_spec {{ {' '.join(fields)} }}"

    def _for_onnx_runtime(self, files: Mapping[str, str]) -> Iterator[str]:
        settings = self._record.outcome.settings
        yield f"default_model_filename: {quoted(files[''])}"
        yield f"instance_group {{ kind: KIND_CPU count: {self._instances} }}"
        parameters = {
            "intra_op_thread_count": 0 if settings["threads"] == "auto" else settings["threads"],
            "execution_mode": int(settings["execution_mode"] == "parallel"),
            "enable_mem_arena": int(settings["memory_arena"]),
            "enable_mem_pattern": int(settings["memory_pattern"]),
        }
        for key, value in parameters.items():
            yield f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'

    @property
    def _instances(self) -> int:
        return self._plan.contexts if self._plan else 1


def _batch_of(point: Point) -> int:
    return next(iter(point.values()))[0]


def _distinct(points: list[Point]) -> list[Point]:
    return [point for index, point in enumerate(points) if point not in points[:index]]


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
