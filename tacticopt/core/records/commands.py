"""The command line that repeats a record's request, and shapes as its options take them."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tacticopt.core.records.interface import WORDS
from tacticopt.core.records.knobs import format_value, is_route
from tacticopt.core.records.options import OPTIONS, Option
from tacticopt.core.records.record import Record
from tacticopt.core.records.request import NO_FEATURES, SELECTIVE_GATES, Features, Request
from tacticopt.core.records.tensors import Shape, ShapeRange, TensorSpec, format_shape
from tacticopt.core.text import format_size

# Minimum, optimum and maximum of one dimension.
Sizes = tuple[int, int, int]

# Beyond this many inputs, as in a decoder with a cache, `--dim` is the readable form.
_MOST_LISTED = 4


def search_command(record: Record, *more: str) -> str:
    words, defaults = ["tacticopt", "search", record.given_path], Request()
    # Where several options fill one field, the first option is used.
    by_field = {each.request_field: each for each in reversed(OPTIONS) if each.request_field}
    for option in OPTIONS:
        field = option.request_field or ""
        value = getattr(record.request, field, None)
        if field == "shapes":
            value = record.request.outer_shapes | record.request.shapes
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
    ranges = record.request.outer_shapes | record.request.shapes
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
    "starts": lambda record: ["--from", spell_names(record.request.starts)],
    "ends": lambda record: ["--outputs", spell_names(record.request.ends)],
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


def spell_names(names: Iterable[str]) -> str:
    """The value of `--from` or `--outputs`, which is a row of CSV."""
    return ",".join(
        name if _is_bare(name) and not {*name} & {*',"'} else '"' + name.replace('"', '""') + '"'
        for name in names
    )


def cut_options(starts: Sequence[str], ends: Sequence[str]) -> str:
    """Always in quotes, by which `as_keywords` tells a value from the next word."""
    values = {"--from": spell_names(starts), "--outputs": spell_names(ends)}
    quoted = {flag: shlex.quote(value) for flag, value in values.items() if value}
    return " ".join(f"{f} {v}" if v[0] == "'" else f"{f} '{v}'" for f, v in quoted.items())


def spell_sources(changes: Mapping[str, bool]) -> str:
    return ",".join(f"{'+' if is_on else '-'}{name}" for name, is_on in changes.items())


def spell_sizes(sizes: Sizes) -> str:
    """As `--dim` takes them."""
    return str(sizes[0]) if sizes[0] == sizes[2] else ":".join(map(str, sizes))


def dim_options(sizes: Mapping[str, Sizes]) -> str:
    return " ".join("--dim " + shlex.quote(f"{n}={spell_sizes(s)}") for n, s in sizes.items())


def shape_options(ranges: Mapping[str, ShapeRange]) -> str:
    """Every input is listed, since a second --shapes replaces the first."""
    is_fixed = all(each.min == each.max for each in ranges.values())
    words = []
    for corner in ("opt",) if is_fixed else ("min", "opt", "max"):
        point = {name: getattr(each, corner) for name, each in ranges.items()}
        words += ["--shapes" if is_fixed else f"--{corner}-shapes", shapes_value(point)]
    return shlex.join(words)


def shapes_value(point: Mapping[str, Shape]) -> str:
    """The value of `--shapes`, before a shell's quoting."""
    return ",".join(f"{_quoted(name)}:{format_shape(shape)}" for name, shape in point.items())


def range_options(inputs: Iterable[TensorSpec], ranges: Mapping[str, ShapeRange]) -> str:
    """The options that ask for these ranges: `--dim` if the dimensions' names can say it all."""
    sizes = _by_dimension(inputs, ranges)
    return dim_options(sizes) if sizes else shape_options(ranges)


def point_options(inputs: Iterable[TensorSpec], point: Mapping[str, Shape]) -> str:
    """The options for one shape of each input, which `search`, `bench` and `profile` all take."""
    ranges = {name: ShapeRange(shape, shape, shape) for name, shape in point.items()}
    return range_options(inputs, ranges) if len(point) > _MOST_LISTED else shape_options(ranges)


def widening_options(
    inputs: Sequence[TensorSpec], ranges: Mapping[str, ShapeRange], point: Mapping[str, Shape]
) -> str | None:
    """The options for ranges that hold `point` too, or None if the model itself cannot take it."""
    wider = {}
    for spec in (each for each in inputs if each.name in ranges):
        own, shape = ranges[spec.name], point.get(spec.name, ranges[spec.name].opt)
        declared = () if spec.holds_shape else zip(spec.dims, shape, strict=False)
        if len(shape) != len(own.opt) or any(isinstance(d, int) and d != n for d, n in declared):
            return None
        low, high = tuple(map(min, own.min, shape)), tuple(map(max, own.max, shape))
        wider[spec.name] = ShapeRange(low, own.opt, high)
    if sizes := _by_dimension(inputs, wider):
        return dim_options(sizes)
    # An engine for pixels may have another layout than the model, which the shape options follow.
    is_moved = any(spec.dtype == "uint8" and len(spec.dims) > 2 for spec in inputs)
    return None if is_moved else shape_options(wider)


def _by_dimension(
    inputs: Iterable[TensorSpec], ranges: Mapping[str, ShapeRange]
) -> dict[str, Sizes] | None:
    """None if a dimension has no name that `--dim` can spell, or two sizes under one name."""
    sizes: dict[str, Sizes] = {}
    for spec in (each for each in inputs if each.name in ranges):
        if spec.holds_shape:
            return None
        own = ranges[spec.name]
        for dim, column in zip(spec.dims, zip(own.min, own.opt, own.max, strict=True), strict=True):
            if isinstance(dim, int):
                continue
            if (
                not dim
                or not _is_bare(dim)
                or "=" in dim
                or sizes.setdefault(dim, column) != column
            ):
                return None
    return sizes


def _is_bare(name: str) -> bool:
    return name == name.strip() and not re.match(r"['\"\u2018\u201c]", name)


def _quoted(name: str) -> str:
    if "," not in name and _is_bare(name):
        return name
    return f"'{name}'" if '"' in name else f'"{name}"'
