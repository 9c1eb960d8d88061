"""Generates the `config.pbtxt` under which Triton runs an engine as it was timed."""

from collections.abc import Iterator, Mapping, Sequence

from tacticopt.core.errors import InputError
from tacticopt.core.knobs import CUDA_GRAPH
from tacticopt.core.profiles import profiles_of
from tacticopt.core.record import Record
from tacticopt.core.tensors import Arrays, ShapeRange, TensorSpec
from tacticopt.store.entry import Entry

_FIRST_WITH_INT64 = 10


def triton_config(entry: Entry, name: str, plans: Mapping[str, str]) -> str:
    """`plans` maps each compute capability to its file."""
    record = entry.record
    inputs, outputs = entry.checked_sets()
    batch = _batch_range(record, inputs, outputs)
    is_gpu = record.target.backend != "cpu"
    lines = [
        f"name: {_quoted(name)}",
        f'platform: "{"tensorrt_plan" if is_gpu else "onnxruntime_onnx"}"',
        f"max_batch_size: {batch.max[0] if batch else 0}",
    ]
    for role, specs, sets in (
        ("input", record.interface.inputs, inputs),
        ("output", record.interface.outputs, outputs),
    ):
        lines += [f"{role} {{ {_tensor(s, record, sets[0], bool(batch))} }}" for s in specs]
    lines += _for_tensorrt(record, plans, batch) if is_gpu else _for_onnx_runtime(record, plans)
    return "\n".join(lines) + "\n"


def _batch_range(
    record: Record, inputs: Sequence[Arrays], outputs: Sequence[Arrays]
) -> ShapeRange | None:
    """The batch range, if all tensors share a leading dimension whose range starts at 1."""
    model, ranges = record.interface, record.interface.shapes
    if any(spec.holds_shape or spec.name not in ranges for spec in model.inputs):
        return None
    leads = {ShapeRange(r.min[:1], r.opt[:1], r.max[:1]) for r in ranges.values()}
    lead, names = leads.pop(), {spec.dims[:1] for spec in (*model.inputs, *model.outputs)}
    sizes = [
        {a.shape[:1] for a in (*x.values(), *y.values())}
        for x, y in zip(inputs, outputs, strict=True)
    ]
    is_shared = not leads and len(names) == 1 and all(len(each) == 1 for each in sizes)
    return lead if is_shared and lead.min == (1,) and lead.max > (1,) else None


def _tensor(spec: TensorSpec, record: Record, arrays: Arrays, is_batched: bool) -> str:
    rank, shapes = arrays[spec.name].ndim, record.interface.shapes.get(spec.name)
    if shapes and not spec.holds_shape:
        dims = [
            low if low == high else -1 for low, high in zip(shapes.min, shapes.max, strict=True)
        ]
    elif len(spec.dims) == rank:
        dims = [dim if isinstance(dim, int) else -1 for dim in spec.dims]
    else:
        dims = [-1] * rank
    if not dims:
        raise InputError(
            f"Triton has no scalars, and {spec.name!r} is one.",
            "Export the model with the shape [1] for it.",
        )
    dims = dims[is_batched:]
    fields = [f"name: {_quoted(spec.name)}", f"data_type: {_data_type(spec.dtype, record)}"]
    fields.append(f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }")
    if spec.holds_shape and record.target.backend != "cpu":
        fields.append("is_shape_tensor: true")
    return " ".join(fields)


def _data_type(dtype: str, record: Record) -> str:
    """Triton's name for the engine's type, which is narrower where TensorRT lacks the model's."""
    if record.target.backend != "cpu":
        has_int64 = int(record.target.version.partition(".")[0]) >= _FIRST_WITH_INT64
        dtype = {"float64": "float32", "int64": "int64" if has_int64 else "int32"}.get(dtype, dtype)
    return f"TYPE_{dtype.upper().replace('FLOAT', 'FP')}"


def _for_tensorrt(
    record: Record, plans: Mapping[str, str], batch: ShapeRange | None
) -> Iterator[str]:
    # Triton takes the profile whose optimum is nearest to a request's shapes.
    profiles = profiles_of(record.request, record.outcome.settings)
    listed = " ".join(f'profile: "{index}"' for index in range(len(profiles)))
    yield f"instance_group {{ kind: KIND_GPU count: 1 {listed} }}"
    for capability, file in plans.items():
        yield f"cc_model_filenames {{ key: {_quoted(capability)} value: {_quoted(file)} }}"
    if record.outcome.settings.get(CUDA_GRAPH):
        # With no shapes given, Triton captures the profile's optimum, which is what was timed.
        sizes = {next(iter(each.values())).opt[0] for each in profiles} if batch else {0}
        graphs = " ".join(f"graph_spec {{ batch_size: {size} }}" for size in sorted(sizes))
        yield f"optimization {{ cuda {{ graphs: true {graphs} }} }}"


def _for_onnx_runtime(record: Record, plans: Mapping[str, str]) -> Iterator[str]:
    settings = record.outcome.settings
    yield f"default_model_filename: {_quoted(plans[''])}"
    yield "instance_group { kind: KIND_CPU count: 1 }"
    parameters = {
        "intra_op_thread_count": 0 if settings["threads"] == "auto" else settings["threads"],
        "execution_mode": int(settings["execution_mode"] == "parallel"),
        "enable_mem_arena": int(settings["memory_arena"]),
        "enable_mem_pattern": int(settings["memory_pattern"]),
    }
    for key, value in parameters.items():
        yield f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


def _quoted(text: str) -> str:
    """Protobuf's text format takes any byte as an octal escape."""
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(plain)}"'
