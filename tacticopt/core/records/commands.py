"""The `tacticopt search` command line that repeats a record's request."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tacticopt.core.records.features import NO_FEATURES, Features
from tacticopt.core.records.interface import WORDS
from tacticopt.core.records.knobs import format_value, is_route
from tacticopt.core.records.options import OPTIONS, Option
from tacticopt.core.records.record import Record
from tacticopt.core.records.request import SELECTIVE_GATES, Request
from tacticopt.core.records.tensors import Shape, ShapeRange, format_shape
from tacticopt.core.text import format_size


def search_command(record: Record, *more: str) -> str:
    words, defaults = ["tacticopt", "search", record.model_path], Request()
    # Where several options fill one field, the first option is used.
    by_field = {each.request_field: each for each in reversed(OPTIONS) if each.request_field}
    for option in OPTIONS:
        field = option.request_field or ""
        value = getattr(record.request, field, None)
        if by_field.get(field) is option and value != getattr(defaults, field):
            words += (
                _SPELLERS[field](record) if field in _SPELLERS else _spell_scalar(option, value)
            )
    return shlex.join([*words, *more])


def _spell_scalar(option: Option, value: Any) -> list[str]:
    flag = option.flags[0]
    if option.kind == "switch":
        return [flag]
    return [f"{flag}={format_size(value)}"] if option.kind == "size" else [flag, str(value)]


def _spell_ranges(record: Record) -> Iterator[str]:
    ranges = record.request.shapes
    if all(shapes.min == shapes.max for shapes in ranges.values()):
        yield from ("--shapes", spell_shapes(ranges, "opt"))
    else:
        for corner in ("min", "opt", "max"):
            yield from (f"--{corner}-shapes", spell_shapes(ranges, corner))


def _spell_gates(record: Record) -> list[str]:
    """A gate may decline an output that was not named, so `*` and a list of names differ."""
    gates, judged, may_be_named = record.request.gates, record.gates, record.request.gates_sha256
    kinds = list(gates.values()) if len(gates) == len(record.model.outputs) else []
    unnamed = [kind for name, kind in gates.items() if not may_be_named or name not in judged]
    every = next((k for k in unnamed if k in SELECTIVE_GATES and kinds.count(k) > 1), None)
    named = (n for n, kind in gates.items() if kind != every or (may_be_named and n in judged))
    return _repeated("--gate", [*filter(None, [every]), *(f"{n}={gates[n]}" for n in named)])


def _spell_knobs(record: Record) -> Iterator[str]:
    for knob, values in record.request.knobs.items():
        if is_route(knob):
            yield f"--build-route={knob}=[{'|'.join(map(str, values))}]"
        else:
            yield from ("--set", f"{knob}={','.join(map(format_value, values))}")


def _repeated(flag: str, values: Iterable[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]


def spell_features(features: Features) -> Iterator[str]:
    """The flags that ask for these builder features."""
    for option in (each for each in OPTIONS if each.group == "features"):
        flag, value = option.flags[0], getattr(features, option.keyword)
        if value == getattr(NO_FEATURES, option.keyword):
            continue
        if option.kind == "list":
            yield f"{flag}={spell_sources(value)}"
        elif option.kind == "assignments":
            items = map("=".join, value.items()) if isinstance(value, dict) else map(str, value)
            yield from _repeated(flag, items)
        else:
            yield from _spell_scalar(option, value)


# For the fields of a request that are more than one number or word.
_SPELLERS: dict[str, Callable[[Record], Iterable[str]]] = {
    "shapes": _spell_ranges,
    "served": lambda record: _repeated(
        "--serve", (f"{spell_point(s.shapes)}@{s.weight:g}" for s in record.request.served)
    ),
    "inputs_sha256": lambda record: [
        *("--inputs", "YOUR_INPUTS"),
        *(("--labels", "YOUR_LABELS") if record.evidence.has_label_file else ()),
    ],
    "gates": _spell_gates,
    "input_types": lambda record: _repeated(
        "--input-type", (f"{n}={WORDS[t.dtype]}" for n, t in record.request.input_types.items())
    ),
    "output_types": lambda record: _repeated(
        "--output-type", (f"{n}={WORDS[t]}" for n, t in record.request.output_types.items())
    ),
    "knobs": _spell_knobs,
    "features": lambda record: spell_features(record.request.features),
    "tactic_sources": lambda record: [
        f"--tactic-sources={spell_sources(record.request.tactic_sources)}"
    ],
    "plugins_sha256": lambda record: _repeated("--plugin", record.plugins),
}


def spell_shapes(ranges: Mapping[str, ShapeRange], corner: str) -> str:
    return spell_point({name: getattr(shapes, corner) for name, shapes in ranges.items()})


def spell_point(shapes: Mapping[str, Shape]) -> str:
    """Format shapes in trtexec's grammar, which needs quotes around a colon or a comma."""
    quoted = {f"'{n}'" if ":" in n or "," in n else n: shape for n, shape in shapes.items()}
    return ",".join(f"{name}:{format_shape(shape)}" for name, shape in quoted.items())


def spell_sources(changes: Mapping[str, bool]) -> str:
    return ",".join(f"{'+' if is_on else '-'}{name}" for name, is_on in changes.items())
