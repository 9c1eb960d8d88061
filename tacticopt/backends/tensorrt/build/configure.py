"""Applying settings to an IBuilderConfig, and reading and merging its timing caches.

TensorRT reports a cache's faults unreliably.

Each is read back, since TensorRT ignores most bad values without an error.
"""

import time
from collections.abc import Sequence
from typing import Any

from tacticopt.backends.tensorrt import knobs
from tacticopt.backends.tensorrt.features import builder_flags, level_name, preview_features
from tacticopt.backends.tensorrt.library import Library
from tacticopt.backends.tensorrt.network_typing import is_strong
from tacticopt.backends.tensorrt.routes import spell_route
from tacticopt.core.records.knobs import PRECISION, Settings
from tacticopt.core.records.progress import BUILD_WATCHER
from tacticopt.core.records.request import Features, Request
from tacticopt.core.text import parse_size

_ATTRIBUTES = {
    knobs.AVERAGING.name: "avg_timing_iterations",
    knobs.MIN_FIND.name: "min_timing_iterations",
    knobs.OPTIMIZATION_LEVEL.name: "builder_optimization_level",
    knobs.AUX_STREAMS.name: "max_aux_streams",
    knobs.MAX_TACTICS.name: "max_num_tactics",
}

_MAGIC_BYTES = 4


class Configurator:
    def __init__(self, library: Library, config: Any) -> None:
        self._library = library
        self._trt = library.trt
        self._config = config

    def apply(self, settings: Settings, request: Request) -> None:
        trt, config = self._trt, self._config
        self._set_precision(str(settings[PRECISION]), is_strong(self._library, settings))
        self._set_features(request.features)
        if settings.get(knobs.SPARSE_WEIGHTS.name):
            self.set_flag("SPARSE_WEIGHTS", True)
        if settings.get(knobs.DIRECT_IO.name):
            self.set_flag("DIRECT_IO", True)
        for knob, attribute in _ATTRIBUTES.items():
            if settings.get(knob, "auto") != "auto":
                self._set(attribute, settings[knob])
        if (workspace := settings.get(knobs.WORKSPACE.name, "default")) != "default":
            pool, limit = trt.MemoryPoolType.WORKSPACE, parse_size(str(workspace))
            config.set_memory_pool_limit(pool, limit)
            self._confirm("workspace", limit, config.get_memory_pool_limit(pool))
        if tiling := settings.get(knobs.TILING.name):
            level = getattr(trt.TilingOptimizationLevel, str(tiling).upper())
            self._set("tiling_optimization_level", level)
        if (l2_limit := settings.get(knobs.L2_TILING_LIMIT.name, "default")) != "default":
            self._set("l2_limit_for_tiling", parse_size(str(l2_limit)))
        if settings.get(knobs.TACTIC_HEURISTIC.name):
            self.set_flag("ENABLE_TACTIC_HEURISTIC", True)
        if settings.get(knobs.TARGET_ARCHITECTURE.name) == "current":
            current = trt.ComputeCapability.CURRENT
            self._set("num_compute_capabilities", 1)
            config.set_compute_capability(current, 0)
            self._confirm("compute capability", current, config.get_compute_capability(0))
        left_out = knobs.SOURCES_LEFT_OUT[str(settings.get(knobs.TACTIC_SOURCES.name, "default"))]
        self._set_tactic_sources(request.tactic_sources | dict.fromkeys(left_out, False))
        if route := spell_route(settings):
            self._set("build_route", route)
        # Keeps tactic names and layer origins in the plan, for `profile`.
        self._set("profiling_verbosity", trt.ProfilingVerbosity.DETAILED)
        if hasattr(trt, "IProgressMonitor"):
            # Kept here too, since it must live as long as the build.
            self._monitor = config.progress_monitor = _progress_monitor(trt)

    def embed(self, libraries: list[str]) -> None:
        self._set("plugins_to_serialize", libraries)

    def _set_features(self, features: Features) -> None:
        trt, config = self._trt, self._config
        for flag in builder_flags(features):
            self.set_flag(flag, True)
        if features.hardware_compatibility:
            level = getattr(trt.HardwareCompatibilityLevel, level_name(features))
            self._set("hardware_compatibility_level", level)
        if features.dla_core is not None:
            self._set("default_device_type", trt.DeviceType.DLA)
            self._set("DLA_core", features.dla_core)
        for name, is_on in features.preview.items():
            member = preview_features(self._library)[name]
            config.set_preview_feature(member, is_on)
            self._confirm(member.name, is_on, config.get_preview_feature(member))

    def _set_precision(self, precision: str, is_strong: bool) -> None:
        if precision == "fp32":
            self.set_flag("TF32", False)
        elif precision != "tf32" and not is_strong:
            for part in precision.split("+"):
                self.set_flag(part.upper(), True)

    def _set_tactic_sources(self, changes: dict[str, bool]) -> None:
        if not changes:
            return
        config = self._config
        mask = config.get_tactic_sources()
        for name, is_on in changes.items():
            bit = 1 << int(getattr(self._trt.TacticSource, name))
            mask = mask | bit if is_on else mask & ~bit
        config.set_tactic_sources(mask)
        self._confirm("tactic sources", mask, config.get_tactic_sources())

    def set_flag(self, name: str, is_on: bool) -> None:
        config, flag = self._config, getattr(self._trt.BuilderFlag, name)
        (config.set_flag if is_on else config.clear_flag)(flag)
        self._confirm(name, is_on, config.get_flag(flag))

    def _set(self, attribute: str, value: object) -> None:
        setattr(self._config, attribute, value)
        self._confirm(attribute, value, getattr(self._config, attribute))

    def _confirm(self, what: str, wanted: object, found: object) -> None:
        if found != wanted:
            raise self._library.failure(f"did not take {what} = {wanted}, and reads back {found}")


def _progress_monitor(trt: Any) -> Any:
    """Tells the watcher of the two innermost phases. TensorRT may call it from any thread."""
    watcher, began = BUILD_WATCHER.get(), time.monotonic()
    # The steps done and the steps in all, from the outermost phase inwards.
    phases: dict[str, tuple[int, int]] = {}

    def report() -> None:
        inner = [f"{name} {done}/{steps}" for name, (done, steps) in list(phases.items())[-2:]]
        watcher(": ".join(inner), time.monotonic() - began)

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            phases[name] = 0, steps
            report()

        def step_complete(self, name: str, step: int) -> bool:
            if counts := phases.get(name):
                phases[name] = step + 1, counts[1]
                report()
            # False would cancel the build.
            return True

        def phase_finish(self, name: str) -> None:
            phases.pop(name, None)
            report()

    return Monitor()


def attach_cache(library: Library, config: Any, data: bytes) -> Any:
    """Attach a timing cache. Keep the result alive: the config holds only a bare pointer."""
    cache = _read(config, data)
    if cache is None or not config.set_timing_cache(cache, False):
        raise library.failure(
            "refuses the timing cache, which is damaged or from another version or GPU"
        )
    return cache


def merge_caches(library: Library, builder: Any, caches: Sequence[bytes]) -> bytes:
    """Merge timing caches. Where two caches have timed a layer, the earlier cache wins."""

    def union(ordered: Sequence[bytes]) -> tuple[bytes, bool]:
        configs = [builder.create_builder_config() for _ in ordered]
        first, *others = (
            attach_cache(library, *pair) for pair in zip(configs, ordered, strict=True)
        )
        answers = [first.combine(other, False) for other in others]
        return bytes(first.serialize()), all(answers)

    merged, is_confirmed = union(caches)
    # 8.5 returns False even for identical caches. A full merge has the same size in either order.
    if not is_confirmed and len(union(caches[::-1])[0]) != len(merged):
        raise library.failure("cannot merge the timing caches")
    return merged


def _read(config: Any, data: bytes) -> Any:
    if not data:
        return config.create_timing_cache(data)
    empty = bytes(config.create_timing_cache(b"").serialize())
    if data[:_MAGIC_BYTES] != empty[:_MAGIC_BYTES]:
        return None
    cache = config.create_timing_cache(data)
    # TensorRT may silently replace an unreadable cache with an empty one.
    is_lost = cache is not None and len(bytes(cache.serialize())) == len(empty) != len(data)
    return None if is_lost else cache
