"""Builder features: which TensorRT has each, and how a build asks for it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tacticopt.backends.tensorrt.library import Library
from tacticopt.core.errors import InputError, suggest
from tacticopt.core.records.formats import ECHO_SUFFIX, LINEAR
from tacticopt.core.records.request import AMPERE_PLUS, Features, preview_key

_AMPERE = (8, 0)
# The features that are one member of `BuilderFlag`.
_FLAGS = {
    "sparsity": "SPARSE_WEIGHTS",
    "version_compatible": "VERSION_COMPATIBLE",
    "exclude_lean_runtime": "EXCLUDE_LEAN_RUNTIME",
    "refit": "REFIT",
    "strip_weights": "STRIP_PLAN",
    "weight_streaming": "WEIGHT_STREAMING",
    "gpu_fallback": "GPU_FALLBACK",
}


def check_features(library: Library, capability: tuple[int, int], features: Features) -> None:
    """Refuse what this TensorRT or GPU lacks. RTX lists some names that do nothing there."""
    trt, is_classic, level = library.trt, not library.is_rtx, features.hardware_compatibility
    levels = getattr(trt, "HardwareCompatibilityLevel", None)
    is_ampere = capability >= _AMPERE
    wants_bf16 = any(each.precision == "bf16" for each in features.layer_precisions)
    has_bf16 = library.strongly_typed or library.release >= (10, 0)
    # Each is: whether it is asked for, its option, whether it exists here, and what it needs.
    needs = (
        (features.sparsity, "--sparsity", is_ampere, "an Ampere or later GPU"),
        (
            features.version_compatible,
            "--version-compatible",
            is_classic and library.has_flag(_FLAGS["version_compatible"]),
            "classic TensorRT 8.6 or later",
        ),
        (
            level,
            f"--hardware-compatibility {level}",
            is_classic and is_ampere and hasattr(levels, level_name(features)),
            f"classic TensorRT {'8.6' if level == AMPERE_PLUS else '10.9'} or later, and an Ampere "
            "or later GPU",
        ),
        (
            features.strip_weights,
            "--strip-weights",
            library.has_flag(_FLAGS["strip_weights"]),
            "TensorRT 10.0 or later",
        ),
        (
            features.weight_streaming,
            "--weight-streaming",
            hasattr(trt.ICudaEngine, "weight_streaming_budget_v2"),
            "TensorRT 10.1 or later",
        ),
        (
            features.embed_plugins,
            "--embed-plugins",
            is_classic and library.has_setting("plugins_to_serialize"),
            "classic TensorRT 8.6 or later",
        ),
        (features.dla_core is not None, "--dla-core", is_classic, "classic TensorRT"),
        (
            wants_bf16,
            "A bf16 layer",
            is_ampere and has_bf16,
            "TensorRT 10 and an Ampere or later GPU",
        ),
    )
    for is_asked, option, exists, needed in needs:
        if is_asked and not exists:
            here = f"{library.title}, compute capability {capability[0]}.{capability[1]}"
            raise InputError(
                f"{option} needs {needed}. This is {here}.",
                "Leave it out, or search on such a machine.",
            )
    for word in (*features.input_formats.values(), *features.output_formats.values()):
        if not hasattr(trt.TensorFormat, word.upper()):
            raise InputError(f"{library.title} has no format {word}.", "Choose another.")
    known = preview_features(library) if features.preview else {}
    for name in (each for each in features.preview if each not in known):
        names = [member.name for member in known.values()]
        raise InputError(f"{library.title} has no preview feature {name!r}.", suggest(name, names))


def check_dla_core(builder: Any, core: int | None) -> None:
    if core is not None and core >= (count := builder.num_DLA_cores):
        raise InputError(
            f"There is no DLA core {core}: this machine has {count}, numbered from 0.",
            "Search on a Jetson or DRIVE board that has DLA, with TensorRT up to 10.7 or from "
            "11.4 on. Or leave --dla-core out.",
        )


def check_takes_plugins(library: Library) -> None:
    if not library.takes_plugins:
        raise InputError(
            f"{library.title} takes no plugins: its parser refuses their operators.",
            "Use --backend tensorrt, or leave --plugin and --python-plugin out.",
        )


@contextmanager
def plugins_advised_truly(library: Library) -> Iterator[None]:
    """Add to a cure that advises a plugin, if this TensorRT would refuse that too."""
    try:
        yield
    except InputError as error:
        if library.takes_plugins or "--plugin" not in error.cure:
            raise
        cure = f"{error.cure} {library.title} takes no plugins, so one needs --backend tensorrt."
        raise type(error)(error.cause, cure) from error


def load_into(library: Library, builder: Any, libraries: Iterable[str]) -> None:
    for path in libraries:
        if builder.get_plugin_registry().load_library(path) is None:
            raise InputError(
                library.failure(f"cannot put {path} into a plan").cause,
                "The library must export getCreators or getPluginCreators, and setLoggerFinder.",
            )


def builder_flags(features: Features) -> list[str]:
    return [flag for field, flag in _FLAGS.items() if getattr(features, field)]


def level_name(features: Features) -> str:
    is_ampere = features.hardware_compatibility == AMPERE_PLUS
    return "AMPERE_PLUS" if is_ampere else "SAME_COMPUTE_CAPABILITY"


def preview_features(library: Library) -> dict[str, Any]:
    members = library.trt.PreviewFeature.__members__
    return {preview_key(name): member for name, member in members.items()}


def set_formats(trt: Any, network: Any, features: Features, is_direct: bool = False) -> None:
    """DIRECT_IO holds only for a tensor whose format is stated, so with it all are."""
    usual = LINEAR if is_direct else None

    def restrict(tensors: Iterable[Any], formats: dict[str, str]) -> None:
        for tensor in tensors:
            if word := formats.get(tensor.name.removesuffix(ECHO_SUFFIX), usual):
                name = "LINEAR" if word == LINEAR else word.upper()
                tensor.allowed_formats = 1 << int(getattr(trt.TensorFormat, name))

    if features.input_formats or is_direct:
        restrict(map(network.get_input, range(network.num_inputs)), features.input_formats)
    if features.output_formats or is_direct:
        restrict(map(network.get_output, range(network.num_outputs)), features.output_formats)
