"""A record's winning settings as a trtexec command."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from tacticopt.backends.tensorrt import knobs
from tacticopt.backends.tensorrt.routes import spell_route
from tacticopt.core.commands import spell_shapes, spell_sources
from tacticopt.core.knobs import CUDA_GRAPH, PRECISION
from tacticopt.core.profiles import profiles_of
from tacticopt.core.recipe import eight_bit_type
from tacticopt.core.record import Record
from tacticopt.core.units import parse_size
from tacticopt.rewrites.registry import rewrites_in

_COUNTS = {
    knobs.AVERAGING.name: "--avgTiming",
    knobs.MIN_FIND.name: "--minTiming",
    knobs.OPTIMIZATION_LEVEL.name: "--builderOptimizationLevel",
    knobs.AUX_STREAMS.name: "--maxAuxStreams",
}
_STRONGLY_TYPED = (11, 0)
_STATIC_PLUGINS = (8, 6)


@dataclass(frozen=True)
class Trtexec:
    command: str
    notes: tuple[str, ...]


def trtexec_for(record: Record) -> Trtexec | None:
    """Return the command and its notes, or None unless the back end is classic TensorRT."""
    if record.target.backend != "tensorrt":
        return None
    release = tuple(int(part) for part in record.target.version.split(".")[:2])
    notes = ["To replay the winner's tactics, put its timing cache here first: `tacticopt export`."]
    precision = str(record.outcome.settings[PRECISION])
    is_lowered = precision in ("fp16", "bf16") and precision != record.model.precision
    if release >= _STRONGLY_TYPED and is_lowered:
        notes.append(f"This TensorRT takes precision from the model: convert it to {precision}.")
    if beyond := _beyond_flags(record):
        notes.append(f"No flag gives the rest of this engine: {', '.join(beyond)}.")
    return Trtexec(shlex.join(["trtexec", *_flags(record, release)]), tuple(notes))


def _beyond_flags(record: Record) -> list[str]:
    settings = record.outcome.settings
    rewrites = [spec.knob for spec in rewrites_in(settings)]
    is_quantized = eight_bit_type(settings[PRECISION]) and not record.model.quantized
    return [*rewrites, *["its Q/DQ pairs"] * bool(is_quantized), *record.winner.recipe.in_short()]


def _flags(record: Record, release: tuple[int, ...]) -> Iterator[str]:
    settings = record.outcome.settings
    yield f"--onnx={record.model_path}"
    profiles = profiles_of(record.request, settings)
    for index, shapes in enumerate(profiles):
        if len(profiles) > 1:
            yield f"--profile={index}"
        for corner in ("min", "opt", "max") if shapes else ():
            yield f"--{corner}Shapes={spell_shapes(shapes, corner)}"
    if route := spell_route(settings):
        yield f"--setBuildRoute={route}"
    if (precision := str(settings[PRECISION])) == "fp32":
        yield "--noTF32"
    elif precision != "tf32" and release < _STRONGLY_TYPED:
        yield from (f"--{part}" for part in precision.split("+"))
    for knob, flag in _COUNTS.items():
        if settings.get(knob, "auto") != "auto":
            yield f"{flag}={settings[knob]}"
    if (workspace := str(settings.get(knobs.WORKSPACE.name, "default"))) != "default":
        # A bare number of MiB is the one spelling that every version reads alike.
        yield f"--memPoolSize=workspace:{parse_size(workspace) / (1 << 20):.10g}"
    if (tiling := settings.get(knobs.TILING.name, "none")) != "none":
        yield f"--tilingOptimizationLevel={knobs.TILING.values.index(tiling)}"
    if settings.get(knobs.TACTIC_HEURISTIC.name):
        yield "--heuristic"
    left_out = knobs.SOURCES_LEFT_OUT[str(settings.get(knobs.TACTIC_SOURCES.name, "default"))]
    if sources := record.request.tactic_sources | dict.fromkeys(left_out, False):
        yield f"--tacticSources={spell_sources(sources)}"
    flag = "--staticPlugins" if release >= _STATIC_PLUGINS else "--plugins"
    yield from (f"{flag}={plugin}" for plugin in record.plugins)
    # trtexec 11 launches a graph unless told not to.
    if bool(settings.get(CUDA_GRAPH)) != (release >= _STRONGLY_TYPED):
        yield "--useCudaGraph" if settings.get(CUDA_GRAPH) else "--noCudaGraph"
    yield from (f"--timingCacheFile={record.cache_file}", f"--saveEngine={record.engine_file}")
