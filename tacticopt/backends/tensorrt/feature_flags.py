"""A record's builder features and plugins as trtexec's flags."""

from collections.abc import Iterator

from tacticopt.backends.tensorrt.knobs import SPARSE_WEIGHTS
from tacticopt.backends.tensorrt.release import release_of
from tacticopt.core.records.commands import spell_sources
from tacticopt.core.records.features import AMPERE_PLUS, is_python_plugin, preview_key
from tacticopt.core.records.record import Record
from tacticopt.core.text import parse_size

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
