"""A record's winning settings, builder features and plugins as a trtexec command."""

import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tacticopt.backends.tensorrt import knobs
from tacticopt.backends.tensorrt.knobs import SPARSE_WEIGHTS
from tacticopt.backends.tensorrt.library import STRONGLY_TYPED, Release, release_of
from tacticopt.backends.tensorrt.routes import spell_route
from tacticopt.core.records.commands import spell_shapes, spell_sources
from tacticopt.core.records.formats import LINEAR, echoed
from tacticopt.core.records.interface import WORDS, in_model_layout
from tacticopt.core.records.knobs import CUDA_GRAPH, PACKING, PRECISION
from tacticopt.core.records.profiles import Profile
from tacticopt.core.records.recipe import Recipe, float_type, quantized_type
from tacticopt.core.records.record import Record
from tacticopt.core.records.request import AMPERE_PLUS, is_python_plugin, preview_key
from tacticopt.core.text import parse_size
from tacticopt.rewrites.registry import rewrites_in

_COUNTS = {
    knobs.AVERAGING.name: "--avgTiming",
    knobs.MIN_FIND.name: "--minTiming",
    knobs.OPTIMIZATION_LEVEL.name: "--builderOptimizationLevel",
    knobs.AUX_STREAMS.name: "--maxAuxStreams",
    knobs.MAX_TACTICS.name: "--maxTactics",
}
_INT64 = _PROFILES = (9, 0)
_REPLAY_NOTE = (
    "To replay the winner's tactics, put its timing cache here first: `tacticopt export`."
)
# A selector leaves no trace in the cache, and an editable cache has keys that trtexec does not use.
_PINNED_NOTE = "Its timing cache may not replay those tactics in trtexec, so ship the engine."
_UNHASHED_NOTE = "This entry has no hash of its engine's graph, which may differ from the model."
_DECOMPOSED_OR_GUARDED = "operators that were decomposed, folded or guarded against overflow"

_STATIC_PLUGINS = (8, 6)
_SWITCHES = {
    "version_compatible": "--versionCompatible",
    "exclude_lean_runtime": "--excludeLeanRuntime",
    "refit": "--refit",
    "strip_weights": "--stripWeights",
    "weight_streaming": "--allowWeightStreaming",
    "gpu_fallback": "--allowGPUFallback",
}
_PREVIEWS = {
    preview_key(name): name
    for name in (
        "fasterDynamicShapes0805",
        "disableExternalTacticSourcesForCore0805",
        "profileSharing0806",
        "aliasedPluginIO1003",
        "runtimeActivationResize",
    )
}


@dataclass(frozen=True)
class Trtexec:
    command: str
    notes: tuple[str, ...]
    # Whether it has the winner's graph and all its settings. TensorRT may still pick other tactics.
    builds_winner: bool = False


def trtexec_for(record: Record, reference: str = "ENTRY") -> Trtexec | None:
    """Return the command and its notes, or None unless the back end is classic TensorRT."""
    if record.target.backend != "tensorrt":
        return None
    changes, beyond = _graph_changes(record), _beyond_any_line(record)
    doubts = [_UNHASHED_NOTE] * (record.winner.graph_sha256 is None)
    if changes:
        notes = [
            f"This line does not build the winner, whose graph differs in {', '.join(changes)}.",
            f"Only the exported graph {'comes close' if beyond else 'does'}, with the line that "
            f"this prints: `{graph_export_command(record, reference)}`.",
            *_notes_on(beyond),
        ]
    else:
        notes = [*doubts, *_notes_on(beyond), _replay_note(record)]
    shapes = _shape_flags([in_model_layout(each, record.request) for each in _within_flags(record)])
    words = ["trtexec", f"--onnx={record.model_path}", *shapes]
    if _has_input_flag(record) or _states_formats(record, "input"):
        words.append(_formats(record, "input"))
    words += _layer_flags(record, _named_layers(record))
    words += _flags(record)
    return Trtexec(shlex.join(words), tuple(notes), not (changes or beyond or doubts))


def graph_export_command(record: Record, reference: str) -> str | None:
    """The command that writes the winner's graph, or None if that is the model as given."""
    if record.target.backend == "cpu" or not _graph_changes(record):
        return None
    words = ["tacticopt", "export", reference, "--format", "onnx", "--output", "winner.onnx"]
    return shlex.join(words)


def command_for_graph(
    record: Record,
    graph: Path,
    fixed_inputs: Collection[str],
    fp32_layers: Sequence[str],
    required: Mapping[str, str] | None = None,
) -> Trtexec:
    """The command that builds an exported graph. trtexec refuses shapes for a fixed input."""
    holders = {spec.name for spec in record.model.inputs if spec.holds_shape}
    profiles, beyond = _within_flags(record), _beyond_any_line(record)
    words = [f"--onnx={graph}", *_shape_flags(profiles, set(fixed_inputs) - holders)]
    if record.target.backend == "tensorrt-rtx":
        words = ["tensorrt_rtx", *words, f"--saveEngine={record.engine_file}"]
        notes = ["The command has the shapes, and no other setting.", *_notes_on(beyond)]
        return Trtexec(shlex.join(words), tuple(notes))
    if _states_formats(record, "input"):
        words.append(_formats(record, "input"))
    words += _layer_flags(record, {**dict.fromkeys(fp32_layers, "fp32"), **(required or {})})
    notes = [*_notes_on(beyond), _replay_note(record)]
    return Trtexec(shlex.join(["trtexec", *words, *_flags(record)]), tuple(notes), not beyond)


def _notes_on(beyond: Sequence[str]) -> list[str]:
    return [f"No line builds all of the winner: no flag gives {', '.join(beyond)}."] * bool(beyond)


def _replay_note(record: Record) -> str:
    return _PINNED_NOTE if record.winner.recipe.tactics else _REPLAY_NOTE


def _states_formats(record: Record, side: str) -> bool:
    """`--directIO` holds only for the tensors whose format is stated."""
    formats = getattr(record.request.features, f"{side}_formats")
    return bool(formats or record.outcome.settings.get(knobs.DIRECT_IO.name))


def _is_lowered(record: Record) -> bool:
    """Whether the builder was given the graph in a lower float type than the model's."""
    floats = float_type(record.outcome.settings[PRECISION])
    return (
        record.build.is_strongly_typed
        and floats in ("fp16", "bf16")
        and floats != record.model.precision
    )


def _layer_flags(record: Record, types: Mapping[str, str]) -> Iterator[str]:
    """A weakly typed TensorRT takes layers' types from flags, and not from the graph."""
    if types:
        is_quantized = record.model.quantized or quantized_type(record.outcome.settings[PRECISION])
        is_obeyed = record.request.features.layer_precisions and not is_quantized
        yield f"--precisionConstraints={'obey' if is_obeyed else 'prefer'}"
        yield f"--layerPrecisions={','.join(map(':'.join, types.items()))}"
    if wide := [f"{name}:fp32" for name, precision in types.items() if precision == "fp32"]:
        yield f"--layerOutputTypes={','.join(wide)}"


def _named_layers(record: Record) -> dict[str, str]:
    """The layer precisions, if flags can give them. No trtexec matches globs as we do."""
    rules = record.request.features.layer_precisions
    has_globs = any(set(rule.pattern) & set("*?[") for rule in rules)
    return (
        {}
        if has_globs or record.build.is_strongly_typed
        else {r.pattern: r.precision for r in rules}
    )


def _has_input_flag(record: Record) -> bool:
    """Whether a flag gives the model the engine's inputs. No flag scales or transposes pixels."""
    types = record.request.input_types.values()
    return (
        bool(types)
        and not record.build.is_strongly_typed
        and not any(kind.is_pixels for kind in types)
    )


def _formats(record: Record, side: str) -> str:
    """trtexec takes a format for every tensor, or one for all."""
    has_int64 = release_of(record.target.version) >= _INT64
    narrowed = {"float64": "fp32", "int64": "int64" if has_int64 else "int32", **WORDS}
    interface, features = record.interface, record.request.features
    specs = interface.inputs if side == "input" else interface.outputs
    layouts = features.input_formats if side == "input" else features.output_formats
    formats = [layouts.get(spec.name, LINEAR) for spec in specs]
    # trtexec 11 takes the types from the model.
    if release_of(record.target.version) < STRONGLY_TYPED:
        types = (narrowed.get(spec.dtype, spec.dtype) for spec in specs)
        formats = [*map(":".join, zip(types, formats, strict=True))]
    return f"--{side}IOFormats={','.join(formats if len(set(formats)) > 1 else formats[:1])}"


def _graph_changes(record: Record) -> list[str]:
    """What the builder's graph had that the model lacks, and that no flag stands for."""
    settings, winner, target = record.outcome.settings, record.winner, record.target
    changes = [spec.knob for spec in rewrites_in(settings)]
    if _is_lowered(record):
        changes.append(f"its casts to {float_type(settings[PRECISION])}")
    if quantized_type(settings[PRECISION]) and not record.model.quantized:
        changes.append("its Q/DQ pairs")
    if record.request.input_types and not _has_input_flag(record):
        changes.append("its input types")
    if record.request.output_types and record.build.is_strongly_typed:
        changes.append("its output types")
    if record.request.ignore_padding:
        changes.append("its zeros at padded positions")
    if record.request.features.layer_precisions and not _named_layers(record):
        changes.append("its layer precisions")
    is_old = Release(target.backend, target.version).misreads_shorthands
    if record.model.has_shorthands and is_old:
        changes.append("attributes that this parser would misread")
    spellings = record.model.refused_spellings
    changes += [f"its {each}" for each in spellings if is_old or each != "local functions"]
    if echoed(record.model):
        changes.append("the name of an input that is also an output")
    changes += winner.recipe.for_accuracy.in_short()
    # Only the hash tells of these. Beside I/O types it cannot, so those count as a change too.
    if not changes and winner.graph_sha256 not in (None, record.model.file_sha256):
        is_retyped = record.request.input_types or record.request.output_types
        changes.append("its input and output types" if is_retyped else _DECOMPOSED_OR_GUARDED)
    return changes


def _beyond_any_line(record: Record) -> list[str]:
    """What not even the exported graph gives trtexec."""
    pinned = Recipe(tactics=record.winner.recipe.tactics).in_short()
    is_packed = bool(record.outcome.settings.get(PACKING))
    packed = ["its packed engine, which only `load` runs"] * is_packed
    plugins = ["its Python plugins"] * any(map(is_python_plugin, record.plugins))
    return [*pinned, *packed, *_other_profiles(record), *plugins]


def _within_flags(record: Record) -> list[Profile]:
    """trtexec 8 has no `--profile`, so it gets the first, which spans the whole range."""
    target, profiles = record.target, list(record.build.profiles)
    is_old = target.backend == "tensorrt" and release_of(target.version) < _PROFILES
    return profiles[:1] if is_old else profiles


def _other_profiles(record: Record) -> list[str]:
    others = record.build.profiles[len(_within_flags(record)) :]
    optima = "; ".join(spell_shapes(profile, "opt") for profile in others)
    return [f"its profiles for {optima}"] if others else []


def _shape_flags(profiles: Sequence[Profile], left_out: Collection[str] = ()) -> Iterator[str]:
    for index, ranges in enumerate(profiles):
        shapes = {name: each for name, each in ranges.items() if name not in left_out}
        if len(profiles) > 1:
            yield f"--profile={index}"
        for corner in ("min", "opt", "max") if shapes else ():
            yield f"--{corner}Shapes={spell_shapes(shapes, corner)}"


def _flags(record: Record) -> Iterator[str]:
    settings, release = record.outcome.settings, release_of(record.target.version)
    if route := spell_route(settings):
        yield f"--setBuildRoute={route}"
    if (precision := str(settings[PRECISION])) == "fp32":
        yield "--noTF32"
    elif precision != "tf32" and not record.build.is_strongly_typed:
        yield from (f"--{part}" for part in precision.split("+"))
    if record.build.is_strongly_typed and release < STRONGLY_TYPED:
        yield "--stronglyTyped"
    request = record.request
    if (request.output_types and not record.build.is_strongly_typed) or _states_formats(
        record, "output"
    ):
        yield _formats(record, "output")
    if settings.get(knobs.DIRECT_IO.name):
        yield "--directIO"
    for knob, flag in _COUNTS.items():
        if settings.get(knob, "auto") != "auto":
            yield f"{flag}={settings[knob]}"
    if (workspace := str(settings.get(knobs.WORKSPACE.name, "default"))) != "default":
        # A bare number of MiB is the one spelling that every version reads alike.
        yield f"--memPoolSize=workspace:{parse_size(workspace) / (1 << 20):.10g}"
    if (tiling := settings.get(knobs.TILING.name, "none")) != "none":
        yield f"--tilingOptimizationLevel={knobs.TILING.values.index(tiling)}"
    if (l2_limit := str(settings.get(knobs.L2_TILING_LIMIT.name, "default"))) != "default":
        yield f"--l2LimitForTiling={parse_size(l2_limit)}"
    if settings.get(knobs.TACTIC_HEURISTIC.name):
        yield "--heuristic"
    left_out = knobs.SOURCES_LEFT_OUT[str(settings.get(knobs.TACTIC_SOURCES.name, "default"))]
    if sources := record.request.tactic_sources | dict.fromkeys(left_out, False):
        yield f"--tacticSources={spell_sources(sources)}"
    yield from feature_flags(record)
    # trtexec 11 launches a graph unless told not to.
    if bool(settings.get(CUDA_GRAPH)) != (release >= STRONGLY_TYPED):
        yield "--useCudaGraph" if settings.get(CUDA_GRAPH) else "--noCudaGraph"
    yield from (f"--timingCacheFile={record.cache_file}", f"--saveEngine={record.engine_file}")


def feature_flags(record: Record) -> Iterator[str]:
    features = record.request.features
    yield from (flag for field, flag in _SWITCHES.items() if getattr(features, field))
    if features.sparsity or record.outcome.settings.get(SPARSE_WEIGHTS.name):
        yield "--sparsity=enable"
    if level := features.hardware_compatibility:
        word = level if level == AMPERE_PLUS else "sameComputeCapability"
        yield f"--hardwareCompatibilityLevel={word}"
    if budget := features.weight_budget:
        size = budget if budget.endswith("%") else f"{parse_size(budget)}B"
        yield f"--weightStreamingBudget={size}"
    if features.dla_core is not None:
        yield f"--useDLACore={features.dla_core}"
    if previews := {_PREVIEWS.get(key, key): is_on for key, is_on in features.preview.items()}:
        yield f"--preview={spell_sources(previews)}"
    is_recent = release_of(record.target.version) >= _STATIC_PLUGINS
    flags = ["--staticPlugins" if is_recent else "--plugins"]
    if features.embed_plugins:
        flags = ["--dynamicPlugins", "--setPluginsToSerialize"]
    libraries = (path for path in record.plugins if not is_python_plugin(path))
    yield from (f"{flag}={path}" for path in libraries for flag in flags)
