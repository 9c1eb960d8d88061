"""Generates the `config.pbtxt` under which Triton runs an engine as it was timed and planned."""

import hashlib
from collections.abc import Iterator, Mapping

import numpy as np

from tacticopt.core.batching import loses_graph, max_batch_size
from tacticopt.core.commands import spell_point
from tacticopt.core.errors import CorruptEntryError, InputError
from tacticopt.core.features import is_python_plugin
from tacticopt.core.interface import in_engine_layout
from tacticopt.core.knobs import CUDA_GRAPH
from tacticopt.core.profiles import built_profiles, choose_profile, tritons_profile
from tacticopt.core.serving import ServingPlan
from tacticopt.core.tensors import Array, Arrays, Shape, TensorSpec, accepted_range
from tacticopt.store.entry import Entry

_FIRST_WITH_INT64 = 10

# The shape of each input, or the values of one that holds a shape.
Point = dict[str, Shape]


class TritonConfig:
    def __init__(
        self, entry: Entry, name: str, files: Mapping[str, str], plan: ServingPlan | None
    ) -> None:
        """`files` maps each compute capability to its engine's file."""
        self._record = record = entry.record
        self._plan = plan
        if record.request.features.strip_weights or any(map(is_python_plugin, record.plugins)):
            raise InputError(
                "Triton's TensorRT back end can neither refit a stripped engine nor import a "
                "Python plugin.",
                "Search without --strip-weights and --python-plugin, or call tacticopt.load from "
                "Triton's Python back end.",
            )
        self._inputs, self._outputs = record.interface.inputs, record.interface.outputs
        self._request = in_engine_layout(record.request)
        self._ranges = self._request.shapes
        self._is_gpu = record.target.backend != "cpu"
        if plan and set(plan.shapes) != {spec.name for spec in self._inputs}:
            raise CorruptEntryError(
                f"The serving plan in {entry.folder} is another model's.",
                "Run `tacticopt plan` on the entry again.",
            )
        inputs, outputs = entry.checked_sets()
        self._example = inputs[0]
        self._engine_batch = limit = max_batch_size(record, inputs, outputs)
        self._max_batch = min(limit, plan.max_batch) if plan else limit
        self._points = self._expected_points()
        # The files that the warm-up reads, by name.
        self.warmup_files: dict[str, bytes] = {}
        lines = [
            f"name: {_quoted(name)}",
            f'platform: "{"tensorrt_plan" if self._is_gpu else "onnxruntime_onnx"}"',
            f"max_batch_size: {self._max_batch}",
            *(f"input {{ {self._tensor(spec, inputs[0])} }}" for spec in self._inputs),
            *(f"output {{ {self._tensor(spec, outputs[0])} }}" for spec in self._outputs),
            *(self._for_tensorrt(files) if self._is_gpu else self._for_onnx_runtime(files)),
        ]
        if plan and self._max_batch:
            delay = f"max_queue_delay_microseconds: {round(1000 * plan.queue_delay_ms)}"
            lines.append(f"dynamic_batching {{ preferred_batch_size: {self._max_batch} {delay} }}")
        # All but the warm-up, whose values come from the inputs that an entry was checked on.
        self.settings = "\n".join(lines)
        self.text = "\n".join([*lines, *self._warmups(), ""])

    def notices(self) -> Iterator[str]:
        """Where Triton will not run the engine as it was timed."""
        record, features = self._record, self._request.features
        if features.has_host_code:
            yield (
                "The plan carries code of its own, so start Triton with "
                "--backend-config=tensorrt,version-compatible=true."
            )
        if features.weight_budget:
            yield "Triton streams no weights, so it needs room on the GPU for all of them."
        if loses_graph(record, self._max_batch):
            gain = record.outcome.gains.get(CUDA_GRAPH)
            yield (
                "Triton launches no CUDA graph for a model that it does not batch, so the graph's "
                f"gain{f' of {gain:.2f}x' if gain else ''} is lost. It keeps the graph if every "
                "input and output leads with a batch dimension whose range starts at 1."
            )
        profiles = built_profiles(record) if self._is_gpu else []
        for point in self._points if len(profiles) > 1 else ():
            timed = choose_profile(profiles, point)
            if (taken := tritons_profile(profiles, point, bool(self._max_batch))) != timed:
                yield (
                    f"Triton will run {spell_point(point)} on optimization profile {taken}, and "
                    f"it was timed on profile {timed}. A search with --set profiles=wide gives an "
                    "engine that Triton runs as it was timed."
                )
        if self._max_batch < self._engine_batch:
            yield (
                f"The plan's batch limit is {self._max_batch}, so Triton refuses a larger request, "
                f"though the engine takes up to {self._engine_batch}."
            )

    def _expected_points(self) -> list[Point]:
        """The shapes that were timed, and the plan's smallest and largest batch."""
        optimum = {name: each.opt for name, each in self._ranges.items()}
        fixed = {spec.name: accepted_range(spec, self._ranges).opt for spec in self._inputs}
        timed = [each.shapes for each in self._request.served] or [optimum]
        points = [{**fixed, **point} for point in timed]
        if not self._max_batch:
            return points
        points = [point for point in points if _batch_of(point) <= self._max_batch]
        return _distinct([*points, *self._planned_points({1, self._max_batch})])

    def _planned_points(self, sizes: set[int]) -> list[Point]:
        if not self._plan:
            return []
        shapes = self._plan.shapes
        return [{name: (size, *shapes[name][1:]) for name in shapes} for size in sorted(sizes)]

    def _tensor(self, spec: TensorSpec, arrays: Arrays) -> str:
        rank, shapes = arrays[spec.name].ndim, self._ranges.get(spec.name)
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
        dims = dims[bool(self._max_batch) :]
        fields = [f"name: {_quoted(spec.name)}", f"data_type: {_data_type(self._dtype(spec))}"]
        fields.append(f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }")
        if spec.holds_shape and self._is_gpu:
            fields.append("is_shape_tensor: true")
        features = self._request.features
        if spec.name in (
            features.input_formats if spec in self._inputs else features.output_formats
        ):
            fields.append("is_non_linear_format_io: true")
        return " ".join(fields)

    def _dtype(self, spec: TensorSpec) -> str:
        """The engine's type, which is narrower where TensorRT lacks the model's."""
        if not self._is_gpu:
            return spec.dtype
        has_int64 = int(self._record.target.version.partition(".")[0]) >= _FIRST_WITH_INT64
        narrowed = {"float64": "float32", "int64": "int64" if has_int64 else "int32"}
        return narrowed.get(spec.dtype, spec.dtype)

    def _for_tensorrt(self, files: Mapping[str, str]) -> Iterator[str]:
        # Triton fails to load a profile whose smallest batch is above its limit.
        listed = " ".join(
            f'profile: "{index}"'
            for index, profile in enumerate(built_profiles(self._record))
            if not self._max_batch or all(r.min[0] <= self._max_batch for r in profile.values())
        )
        if (core := self._request.features.dla_core) is not None:
            listed += f" secondary_devices {{ kind: KIND_NVDLA device_id: {core} }}"
        yield f"instance_group {{ kind: KIND_GPU count: {self._instances} {listed} }}"
        for capability, file in files.items():
            yield f"cc_model_filenames {{ key: {_quoted(capability)} value: {_quoted(file)} }}"
        if self._record.outcome.settings.get(CUDA_GRAPH) and self._max_batch:
            # A graph serves one shape, and under a lighter load every smaller batch forms.
            planned = self._planned_points(set(range(1, self._max_batch + 1)))
            yield "optimization { cuda { graphs: true"
            yield from (f"  {self._graph(point)}" for point in _distinct([*planned, *self._points]))
            yield "} }"

    def _graph(self, point: Point) -> str:
        fields = [f"batch_size: {_batch_of(point)}"]
        # With no shapes given, Triton takes the other dimensions from each profile's optimum.
        if any(each.min[1:] != each.max[1:] for each in self._ranges.values()):
            fields += [
                f"input {{ key: {_quoted(name)} value {{ dim: {list(shape[1:])} }} }}"
                for name, shape in point.items()
            ]
        return f"graph_spec {{ {' '.join(fields)} }}"

    def _for_onnx_runtime(self, files: Mapping[str, str]) -> Iterator[str]:
        settings = self._record.outcome.settings
        yield f"default_model_filename: {_quoted(files[''])}"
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

    def _warmups(self) -> Iterator[str]:
        for number, point in enumerate(self._points, 1):
            batch = _batch_of(point) if self._max_batch else 1
            inputs = " ".join(self._warmup_input(spec, point[spec.name]) for spec in self._inputs)
            yield f'model_warmup {{ name: "shapes {number}" batch_size: {batch} {inputs} }}'

    def _warmup_input(self, spec: TensorSpec, extent: Shape) -> str:
        example, dtype = self._example[spec.name], self._dtype(spec)
        shape = example.shape if spec.holds_shape else extent[bool(self._max_batch) :] or (1,)
        data = "zero_data: true"
        # Zeros may be no valid shape, length or mask, and a failed warm-up fails the model's load.
        if spec.holds_shape or (example.dtype.kind in "ib" and example.size and all(shape)):
            values: Array = np.array(extent) if spec.holds_shape else np.resize(example, shape)
            content = values.astype(dtype).tobytes()
            file = f"{hashlib.sha256(content).hexdigest()[:16]}.bin"
            self.warmup_files[file] = content
            data = f'input_data_file: "{file}"'
        value = f"data_type: {_data_type(dtype)} dims: {list(shape)} {data}"
        return f"inputs {{ key: {_quoted(spec.name)} value {{ {value} }} }}"


def _batch_of(point: Point) -> int:
    return next(iter(point.values()))[0]


def _distinct(points: list[Point]) -> list[Point]:
    return [point for index, point in enumerate(points) if point not in points[:index]]


def _data_type(dtype: str) -> str:
    return f"TYPE_{dtype.upper().replace('FLOAT', 'FP')}"


def _quoted(text: str) -> str:
    """Protobuf's text format takes any byte as an octal escape."""
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(plain)}"'
