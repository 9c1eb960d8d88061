"""The knobs offered for a model: those that this TensorRT has and that have an effect."""

from dataclasses import replace

from tacticopt.backends.call_knobs import (
    SEQUENCE_PACKING,
    SHAPE_BUCKETS,
    why_no_buckets,
    why_no_packing,
)
from tacticopt.backends.host import usable_cores
from tacticopt.backends.tensorrt.features import check_features, check_takes_plugins
from tacticopt.backends.tensorrt.knobs import (
    ATTENTION_QDQ,
    AUX_STREAMS,
    AVERAGING,
    DIRECT_IO,
    GRAPH,
    L2_TILING_LIMIT,
    LAYER_FORMS,
    MAX_TACTICS,
    MIN_FIND,
    OPTIMIZATION_LEVEL,
    OWN_PROFILES,
    SOURCES_LEFT_OUT,
    SPARSE_WEIGHTS,
    SPECIALIZATION,
    TACTIC_HEURISTIC,
    TACTIC_SOURCES,
    TARGET_ARCHITECTURE,
    TILING,
    TYPING,
    WORKSPACE,
)
from tacticopt.backends.tensorrt.library import Library
from tacticopt.backends.tensorrt.network_typing import has_both_typings, must_be_strong
from tacticopt.core.errors import InputError, suggest
from tacticopt.core.records.knobs import PRECISION, Capabilities, Knob
from tacticopt.core.records.profiles import PROFILES, WIDE, layouts
from tacticopt.core.records.recipe import SPLIT_TF32
from tacticopt.core.records.request import AMPERE_PLUS, NO_FEATURES, Request
from tacticopt.core.records.tensors import ModelInfo
from tacticopt.core.text import format_size
from tacticopt.rewrites import registry

_AMPERE = (8, 0)
_LARGEST_PARALLEL_MODEL = 1 << 30
_READ_FROM: dict[str | None, tuple[int, ...]] = {"int4": (10, 0), "fp4": (10, 8)}
_NO_MIN_FIND = "TensorRT removed min-find iterations in 10.0"


def make_offer(
    library: Library, capability: tuple[int, int], model: ModelInfo, request: Request
) -> Capabilities:
    if request.features != NO_FEATURES:
        check_features(library, capability, request.features)
    if request.plugins_sha256:
        check_takes_plugins(library)
    if not library.is_rtx and library.release < (first := _READ_FROM.get(model.quantized, ())):
        raise InputError(
            f"{model.file_name} is quantized to {str(model.quantized).upper()}, "
            f"which {library.title} does not read.",
            f"Use TensorRT {'.'.join(map(str, first))} or later, or give the float model.",
        )
    if model.quantized in ("fp8", "fp4") and request.features.hardware_compatibility == AMPERE_PLUS:
        raise InputError(
            f"{model.file_name} is quantized to {model.quantized.upper()}, which Ampere GPUs lack.",
            "Give --hardware-compatibility same-compute-capability.",
        )
    sources = _tactic_sources_knob(library, model, request)
    ways = layouts(request)
    # RTX runs a profile with a range of shapes as slowly as the `wide` profile.
    likeliest = ways[1 : 2 if library.is_rtx else 3]
    profiles = Knob(
        PROFILES, "How the shapes are split", ways, WIDE, leads=likeliest, is_structural=True
    )
    rtx_times_nothing = library.is_rtx and "TensorRT-RTX does not time or search tactics"
    not_rtx = not library.is_rtx and "only TensorRT-RTX has it"

    quantizable = _quantizable(library, capability, model, request)
    not_quantized = not quantizable and "tacticopt cannot quantize this model here"
    has_direct_io = library.has_flag("DIRECT_IO") and not library.is_rtx
    has_attention = {"MatMul", "Softmax"}.issubset(model.operators)

    def lacks(setting: str) -> str | bool:
        return not library.has_setting(setting) and f"{library.title} does not have it"

    # In the order in which their leads are tried, each with any reason for leaving it out.
    candidates: list[tuple[Knob, str | bool | None]] = [
        (precision_knob(library, capability, model, request), False),
        (profiles, len(profiles.values) < 2 and "it needs a range of shapes, and --serve"),
        (TARGET_ARCHITECTURE, not_rtx),
        *((s.as_knob(), s.why_absent(model, request, library.backend)) for s in registry.REWRITES),
        (_typing_knob(library, model, request), _why_one_typing(library, model, request)),
        (SPARSE_WEIGHTS, _why_dense(capability, model, request)),
        (ATTENTION_QDQ, not_quantized or (not has_attention and "the model has no attention")),
        (SPECIALIZATION, not_rtx or (not request.has_ranges and "every input has a single shape")),
        (OPTIMIZATION_LEVEL, rtx_times_nothing or lacks("builder_optimization_level")),
        (MIN_FIND, rtx_times_nothing or (bool(lacks(MIN_FIND.name)) and _NO_MIN_FIND)),
        (_workspace_knob(library, request), False),
        (AVERAGING, rtx_times_nothing),
        (_aux_streams_knob(library), lacks("max_aux_streams")),
        (TILING, rtx_times_nothing or lacks("tiling_optimization_level")),
        (L2_TILING_LIMIT, rtx_times_nothing or lacks("l2_limit_for_tiling")),
        (MAX_TACTICS, rtx_times_nothing or lacks("max_num_tactics")),
        (TACTIC_HEURISTIC, _why_no_heuristic(library, capability)),
        (sources, rtx_times_nothing or (len(sources.values) < 2 and "no source is left to vary")),
        (DIRECT_IO, not has_direct_io and "only classic TensorRT has it"),
        (LAYER_FORMS, _why_no_forms(model, request)),
        (GRAPH, False),
        (SHAPE_BUCKETS, why_no_buckets(model, request)),
        (OWN_PROFILES, _why_no_own_profiles(model, request)),
        (SEQUENCE_PACKING, why_no_packing(model, request)),
    ]
    repeat_best = not library.is_rtx and not library.has_setting(MIN_FIND.name)
    notices = []
    if repeat_best:
        notices.append(f"{_NO_MIN_FIND}, so the best settings are built repeatedly instead.")
    elif library.is_rtx:
        notices.append(f"{rtx_times_nothing}, so averaging and min-find iterations do not apply.")
    builds_at_once = library.is_rtx and model.size_bytes <= _LARGEST_PARALLEL_MODEL
    return Capabilities(
        knobs=tuple(knob for knob, reason in candidates if not reason),
        accuracy_knob=PRECISION,
        absent={knob.name: str(reason) for knob, reason in candidates if reason},
        notices=tuple(notices),
        has_expert=True,
        builds_vary=not library.is_rtx,
        repeat_best=repeat_best,
        has_timing_cache=not library.is_rtx,
        # Classic TensorRT times its tactics again for each profile.
        bucket_profiles=7 if library.is_rtx else 3,
        mixes_precisions=model.precision == "fp32" and not model.quantized,
        steers_tactics=not library.is_rtx,
        quantizable=quantizable,
        has_routes=library.has_setting("all_build_routes") and not library.is_rtx,
        memory_knob=WORKSPACE.name,
        steadying={} if lacks("max_aux_streams") else {AUX_STREAMS.name: 0},
        parallel_builds=max(1, min(4, usable_cores() // 4)) if builds_at_once else 1,
    )


def precision_knob(
    library: Library, capability: tuple[int, int], model: ModelInfo, request: Request
) -> Knob:
    is_ampere, is_strong = capability >= _AMPERE, must_be_strong(library, model, request)
    # DLA has no FP32. A strongly typed model with Q/DQ nodes of its own cannot be lowered.
    is_on_dla = request.features.dla_core is not None and not (is_strong and model.quantized)
    needs_half = is_on_dla or (not is_strong and _needs_the_fp16_flag(request))
    fallbacks: tuple[str, ...] = ()
    unsearched: tuple[str, ...] = ()
    if model.quantized:
        # Casts between a Q/DQ pair and its layer would undo the quantization, so no graph pass.
        with_half = not is_strong or model.precision == "fp16"
        values = [model.quantized] if model.precision == "fp32" and not needs_half else []
        values += [f"{model.quantized}+fp16"] if with_half or not values else []
        default, expert = values[0], values[-1]
    elif model.precision in ("fp16", "bf16"):
        values, default, expert = [model.precision], model.precision, model.precision
    elif needs_half:
        values, default, expert = ["fp16"], "fp16", "fp16"
    else:
        has_bf16 = is_ampere and (is_strong or library.has_flag("BF16"))
        default, expert = "tf32" if is_ampere else "fp32", "fp16"
        values = ["fp16", *(["bf16"] if has_bf16 else []), default]
        fallbacks = ("fp32",) if is_ampere else ()
        if is_ampere and library.is_rtx and model.precision == "fp32":
            # RTX multiplies in TF32 whatever its flag says.
            fallbacks, unsearched = (SPLIT_TF32,), fallbacks
        if model.precision == "fp64" and is_strong:
            # The graph pass converts only FP32, so it would label an unchanged model as FP16.
            values, expert = [default], default
    return Knob(
        PRECISION,
        "The type that layers compute in",
        tuple(values),
        default,
        expert,
        leads=tuple(values),
        fallbacks=fallbacks,
        # BF16 runs no faster than FP16 and has fewer digits, so only its range can help.
        second_choices=tuple(values[1:]) if values[0] == "fp16" else (),
        on_request=unsearched
        + tuple(
            value
            for kind in _quantizable(library, capability, model, request)
            for value in (f"{kind}+fp16", kind)[: 1 if needs_half else 2]
        ),
        is_structural=True,
    )


def _needs_the_fp16_flag(request: Request) -> bool:
    """A weakly typed layer can be held only to a type that a flag allows."""
    return any(each.precision == "fp16" for each in request.features.layer_precisions)


def _typing_knob(library: Library, model: ModelInfo, request: Request) -> Knob:
    is_fixed = must_be_strong(library, model, request)
    return replace(TYPING, values=(True,), default=True, leads=()) if is_fixed else TYPING


def _why_one_typing(library: Library, model: ModelInfo, request: Request) -> str | bool:
    if not has_both_typings(library, request):
        return "only TensorRT 10 has both typings, and its DLA takes only one"
    is_convertible = model.precision == "fp32" and not model.quantized
    is_offered = is_convertible or must_be_strong(library, model, request)
    return not is_offered and "this model's graph cannot be converted to FP16"


def _why_no_forms(model: ModelInfo, request: Request) -> str | bool:
    if request.features.dla_core is not None:
        return "forms are timed on the GPU, and not on DLA"
    return bool(model.quantized) and "a form would part a layer from its Q/DQ pairs"


def _why_no_own_profiles(model: ModelInfo, request: Request) -> str | bool:
    if (reason := why_no_buckets(model, request)) and why_no_packing(model, request):
        return reason
    if request.served:
        return f"with --serve, the knob {PROFILES} does that"
    features = request.features
    is_refitted = features.refit or features.strip_weights
    return (
        is_refitted or features.dla_core is not None
    ) and "a refitted engine is built only once, and DLA has one shape"


def _why_dense(capability: tuple[int, int], model: ModelInfo, request: Request) -> str | bool:
    if request.features.sparsity:
        return "--sparsity has turned it on for every build"
    if capability < _AMPERE:
        return "it needs an Ampere or later GPU"
    return not model.has_sparse_weights and "the model's weights are not pruned 2:4"


def _quantizable(
    library: Library, capability: tuple[int, int], model: ModelInfo, request: Request
) -> dict[str, tuple[str, ...]]:
    # DLA takes no Q/DQ nodes.
    if model.quantized or model.precision != "fp32" or request.features.dla_core is not None:
        return {}
    present = {"product"} if {"Gemm", "MatMul"}.intersection(model.operators) else set()
    present |= {"convolution"} if "Conv" in model.operators else set()
    is_portable = request.features.hardware_compatibility == AMPERE_PLUS
    by_type = library.quantizable(_AMPERE if is_portable else capability)
    return {name: kinds for name, kinds in by_type.items() if present.intersection(kinds)}


def _workspace_knob(library: Library, request: Request) -> Knob:
    if request.max_memory is not None:
        # Fractions of the limit, since the weights and the activations need the rest.
        sizes = tuple(format_size(max(1, request.max_memory // n >> 20) << 20) for n in (4, 32))
        leads = tuple(dict.fromkeys(sizes))
        return replace(WORKSPACE, values=("default", *leads), leads=leads)
    # On RTX a limit saves memory and changes no speed, so it may be set but is not searched.
    return replace(WORKSPACE, values=("default",), leads=()) if library.is_rtx else WORKSPACE


def _aux_streams_knob(library: Library) -> Knob:
    # On RTX a limit mostly gives the same engine, and never a clearly faster one.
    unsearched = replace(AUX_STREAMS, values=("auto",), leads=(), fallbacks=(0,))
    return unsearched if library.is_rtx else AUX_STREAMS


def _tactic_sources_knob(library: Library, model: ModelInfo, request: Request) -> Knob:
    for name in request.tactic_sources:
        if name not in library.tactic_sources:
            raise InputError(
                f"{library.title} has no tactic source {name}.",
                suggest(name, library.tactic_sources),
            )
    has_convolutions = not {"Conv", "ConvTranspose"}.isdisjoint(model.operators)

    def matters(value: str) -> bool:
        names = SOURCES_LEFT_OUT[value]
        is_free = request.tactic_sources.keys().isdisjoint(names)
        is_used = bool(library.library_sources) if value == "no-libraries" else has_convolutions
        return is_free and is_used and set(names) <= set(library.tactic_sources)

    values = [value for value in TACTIC_SOURCES.values[1:] if matters(str(value))]
    return replace(TACTIC_SOURCES, values=("default", *values))


def _why_no_heuristic(library: Library, capability: tuple[int, int]) -> str | bool:
    if not library.has_tactic_heuristic:
        return "only TensorRT 8.5 has it"
    return capability < _AMPERE and "it needs an Ampere or later GPU"
