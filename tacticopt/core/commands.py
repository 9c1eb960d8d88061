"""A record as the `tacticopt search` command that asks for the same."""

import shlex
from collections.abc import Mapping

from tacticopt.core.knobs import format_value, is_route
from tacticopt.core.record import Record
from tacticopt.core.request import DEFAULT_TOLERANCE
from tacticopt.core.tensors import Shape, ShapeRange, format_shape
from tacticopt.core.units import format_size


def search_command(record: Record, *more: str) -> str:
    request = record.request
    words = ["tacticopt", "search", record.model_path]
    if all(shapes.min == shapes.max for shapes in request.shapes.values()):
        corners = {"--shapes": "opt"}
    else:
        corners = {f"--{corner}-shapes": corner for corner in ("min", "opt", "max")}
    for option, corner in corners.items() if request.shapes else ():
        words += [option, spell_shapes(request.shapes, corner)]
    for served in request.served:
        words += ["--serve", f"{spell_point(served.shapes)}@{served.weight:g}"]
    if request.inputs_sha256:
        words += ["--inputs", "YOUR_INPUTS"]
    if request.tolerance != DEFAULT_TOLERANCE:
        words += ["--tolerance", repr(request.tolerance)]
    for output, kind in request.gates.items():
        words += ["--gate", f"{output}={kind}"]
    for knob, values in request.knobs.items():
        if is_route(knob):
            words.append(f"--build-route={knob}=[{'|'.join(map(str, values))}]")
        else:
            words += ["--set", f"{knob}={','.join(map(format_value, values))}"]
    ceilings = {"--max-memory": request.max_memory, "--max-engine-size": request.max_engine_size}
    words += (f"{option}={format_size(size)}" for option, size in ceilings.items() if size)
    if request.tactic_sources:
        words.append(f"--tactic-sources={spell_sources(request.tactic_sources)}")
    for plugin in record.plugins:
        words += ["--plugin", plugin]
    if request.objective != "median":
        words += ["--objective", request.objective]
    return shlex.join([*words, *more])


def spell_shapes(ranges: Mapping[str, ShapeRange], corner: str) -> str:
    return spell_point({name: getattr(shapes, corner) for name, shapes in ranges.items()})


def spell_point(shapes: Mapping[str, Shape]) -> str:
    """In trtexec's grammar, which wants quotes around a name with a colon."""
    quoted = {f"'{name}'" if ":" in name else name: shape for name, shape in shapes.items()}
    return ",".join(f"{name}:{format_shape(shape)}" for name, shape in quoted.items())


def spell_sources(changes: Mapping[str, bool]) -> str:
    return ",".join(f"{'+' if is_on else '-'}{name}" for name, is_on in changes.items())
