"""The JSON file beside an exported engine, from which any program can run it.

It is a public format, which docs/services.md defines. A field may be added to a version, and none
is removed or changes its meaning.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

from tacticopt.core.records.buckets import Buckets
from tacticopt.core.records.formats import LINEAR, engine_dtype, engine_names
from tacticopt.core.records.knobs import CUDA_GRAPH
from tacticopt.core.records.profiles import first_launch
from tacticopt.core.records.record import Record
from tacticopt.core.records.request import WEIGHTS_GRAPH_FILE
from tacticopt.core.records.tensors import TensorSpec, accepted_range
from tacticopt.core.records.traffic import EXPORTED, WINNER
from tacticopt.core.serial import to_json
from tacticopt.core.version import __version__
from tacticopt.export.pixels import describe_pixels
from tacticopt.store.entry import Entry
from tacticopt.store.store import Store

SCHEMA, VERSION = "tacticopt.engine", 1

Json = dict[str, Any]


def description_of(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def is_description(path: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        return bool(json.loads(path.read_bytes()).get("schema") == SCHEMA)
    return False


def describe(entry: Entry, store: Store, places: Mapping[str, Path], header_bytes: int) -> bytes:
    """`places` are where the entry's files have been written, by their names in the entry."""
    record = entry.record
    cache = places.get(record.cache_file or "")
    is_rtx = record.target.backend == "tensorrt-rtx"
    weights = places.get(WEIGHTS_GRAPH_FILE) if record.request.features.strip_weights else None
    content = {
        "schema": SCHEMA,
        "version": VERSION,
        "written_by": f"tacticopt {__version__}",
        "engine": places[record.engine_file].name,
        "files": {place.name: _checksum(place) for place in sorted(places.values())},
        "requires": _requirements(record),
        **describe_tensors(entry, store),
        "profiles": [each for each in record.build.profiles if each and _is_on_gpu(record)],
        "buckets": _buckets(None if record.outcome.packing else record.outcome.buckets),
        "launch": {
            "header_bytes": header_bytes,
            "runtime_cache": cache.name if cache and is_rtx else None,
            "refit_from": weights and weights.name,
            **_launch(record),
        },
        "latency": _latency(record),
        "accuracy": _accuracy(record),
        "model": {
            "file": record.model.given.file_name,
            "is_part": record.model.whole is not None,
            "tuned": record.created,
        },
        "preprocess": record.request.preprocess,
        "settings": record.outcome.settings,
    }
    return f"{json.dumps(to_json(content), indent=1)}\n".encode()


def _is_on_gpu(record: Record) -> bool:
    return record.target.backend != "cpu"


def _checksum(path: Path) -> Json:
    """A plain SHA-256, which any tool can check. The store's is a hash list for a large file."""
    if not (size := path.stat().st_size):
        return {"bytes": 0, "sha256": hashlib.sha256().hexdigest()}
    with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
        return {"bytes": size, "sha256": hashlib.sha256(data).hexdigest()}


def _requirements(record: Record) -> Json:
    target, features = record.target, record.request.features
    embedded = features.embedded(record.plugins)
    return {
        "library": target.backend if _is_on_gpu(record) else "onnxruntime",
        "version": target.version,
        "or_later": features.version_compatible and not features.exclude_lean_runtime,
        "device": target.device,
        "compute_capability": target.compute_capability,
        "hardware_compatibility": features.hardware_compatibility,
        "power_mode": target.power_mode,
        "os": target.os,
        "architecture": target.architecture,
        "plugins": [Path(each).name for each in record.plugins if each not in embedded],
        "memory_bytes": record.winner.memory_bytes,
    }


def describe_tensors(entry: Entry, store: Store) -> Json:
    record = entry.record
    interface, features = record.interface, record.request.features
    renamed = engine_names(record.model, entry.engine) if _is_on_gpu(record) else {}
    pixels = describe_pixels(record, store)

    def tensor(spec: TensorSpec, shape: list[int], side: int, formats: dict[str, str]) -> Json:
        return {
            "name": renamed[spec.name][side] if spec.name in renamed else spec.name,
            "dtype": engine_dtype(record.target, spec.dtype),
            "shape": shape,
            "axes": [dim if isinstance(dim, str) else None for dim in spec.dims],
            "format": formats.get(spec.name, LINEAR),
        }

    def taken(spec: TensorSpec) -> list[int]:
        accepted = accepted_range(spec, interface.shapes)
        ends = zip(accepted.min, accepted.max, strict=True)
        return [low if low == high else -1 for low, high in ends]

    def declared(spec: TensorSpec) -> list[int]:
        """An output's axis may have an input's name and another size."""
        return [dim if isinstance(dim, int) else -1 for dim in spec.dims]

    return {
        "inputs": [
            tensor(spec, taken(spec), 0, features.input_formats)
            | {"holds_shape": spec.holds_shape, "pixels": pixels.get(spec.name)}
            for spec in interface.inputs
        ],
        "outputs": [
            tensor(spec, declared(spec), 1, features.output_formats) for spec in interface.outputs
        ],
    }


def _buckets(buckets: Buckets | None) -> Json | None:
    if not (buckets and buckets.paddings):
        return None
    dimensions = [
        {
            "name": each.name,
            "sizes": each.sizes,
            "size_of": each.places,
            "inputs": each.inputs,
            "outputs": each.outputs,
            "in_front": each.is_in_front,
            "masks": each.masks,
        }
        for each in buckets.paddings
    ]
    return {"dimensions": dimensions, "fills": buckets.fills}


def _launch(record: Record) -> Json:
    settings, features = record.outcome.settings, record.request.features
    is_primed = record.target.backend == "tensorrt-rtx" and record.request.has_ranges
    return {
        "cuda_graph": bool(settings.get(CUDA_GRAPH)),
        "specialization": settings.get("specialization"),
        "first_launch": first_launch(record.interface.shapes) if is_primed else None,
        "host_code": features.has_host_code,
        "dla_core": features.dla_core,
        "weight_budget": features.weight_budget,
        "writes_inputs": _is_on_gpu(record) and "TensorScatter" in record.model.operators,
    }


def _latency(record: Record) -> Json:
    outcome = record.outcome
    return {
        "objective": record.request.objective,
        # A packed engine's is that of another file, which is not exported.
        "engine_ms": None if outcome.packing else outcome.latency_ms,
        "over_traffic": bool(outcome.replayed),
        "whole_calls": outcome.calls.get(EXPORTED),
        "whole_calls_through_load": outcome.calls.get(WINNER),
    }


def _accuracy(record: Record) -> Json:
    """Numbers alone, since the names of samples are the user's."""
    task = record.task and {k: v for k, v in vars(record.task).items() if k != "changed"}
    errors = record.accuracy.outputs
    return {
        "tolerance": record.accuracy.tolerance,
        "errors": [{"output": e.output, "gate": e.gate, "error": e.error} for e in errors],
        "task": task,
        "reference": record.evidence.reference,
        "made_up_inputs": record.evidence.made_up_inputs,
    }
