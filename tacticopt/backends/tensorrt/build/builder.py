"""Building one candidate from a model, or refitting an earlier engine with its weights."""

import shutil
import time
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from tacticopt.backends.protocol import Built, EngineFiles, GraphForm
from tacticopt.backends.tensorrt.build.capabilities import make_offer, precision_knob
from tacticopt.backends.tensorrt.build.configure import Configurator, attach_cache, merge_caches
from tacticopt.backends.tensorrt.build.layer_precisions import constrain_types
from tacticopt.backends.tensorrt.build.parsing import optimization_profile, parse, parse_with_parser
from tacticopt.backends.tensorrt.build.tactics import steering
from tacticopt.backends.tensorrt.build.unsupported import (
    check_formats,
    check_kernels,
    check_quantization,
    cure_for_unparsed,
)
from tacticopt.backends.tensorrt.features import (
    check_dla_core,
    load_into,
    plugins_advised_truly,
    set_formats,
)
from tacticopt.backends.tensorrt.knobs import DIRECT_IO
from tacticopt.backends.tensorrt.library import Library, deprecations_accepted
from tacticopt.backends.tensorrt.network_typing import is_strong, must_be_strong
from tacticopt.backends.tensorrt.routes import read_routes
from tacticopt.backends.tensorrt.run.loaded import (
    LoadedEngine,
    refit_from_file,
    refit_from_network,
    refits_from_files,
)
from tacticopt.backends.tensorrt.run.runtime import ENGINE_FILE, TIMING_CACHE_FILE
from tacticopt.core.errors import BackendError, InputError, RefusedOperatorError
from tacticopt.core.files import sha256_file
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.knobs import PRECISION, STRONGLY_TYPED, Capabilities, Route, Settings
from tacticopt.core.records.profiles import profiles_of, with_buckets
from tacticopt.core.records.recipe import Recipe
from tacticopt.core.records.request import WEIGHTS_DATA_FILE, WEIGHTS_GRAPH_FILE, Request
from tacticopt.core.records.tensors import ModelInfo
from tacticopt.gpu.driver import Driver

# The oldest architecture that RTX builds for when it is not told which.
_PORTABLE_CAPABILITY = (8, 0)


class TensorRTBuilder:
    def __init__(self, library: Library, driver: Driver | None) -> None:
        """RTX can parse and build with no driver at all."""
        self._library = library
        self._driver = driver
        self._capability = driver.device.compute_capability if driver else _PORTABLE_CAPABILITY
        # TensorRT unloads its kernel library with the last builder, and takes seconds to load it.
        self._idle_builder: Any = None

    def offer(self, model: ModelInfo, request: Request) -> Capabilities:
        return make_offer(self._library, self._capability, model, request)

    def inspect_graph(self, graph: Path, source: BuildInput) -> list[str]:
        with self._device(), deprecations_accepted(), plugins_advised_truly(self._library):
            builder = self._builder_for(source)
            check_dla_core(builder, source.request.features.dla_core)
            _check_layer_precisions(self._library, source)
            check_kernels(self._library, builder, graph, source)
            check_formats(self._library, builder, source.request.features)
            try:
                is_typed = must_be_strong(self._library, source.model, source.request)
                network = parse(self._library, builder, graph, source, is_typed)
            except BackendError as error:
                check_quantization(source)
                raise RefusedOperatorError(
                    error.cause, cure_for_unparsed(source.model, error.cause)
                ) from error
            optimization_profile(builder, network, source, source.request.shapes)
        notices = []
        tensors = (*source.model.inputs, *source.model.outputs)
        if wide := ", ".join(repr(spec.name) for spec in tensors if spec.dtype == "float64"):
            notices.append(f"TensorRT has no float64, so {wide} will be computed as float32.")
        return notices

    def build_engine(
        self,
        graph: Path,
        source: BuildInput,
        settings: Settings,
        folder: Path,
        timing_cache: bytes,
        recipe: Recipe,
    ) -> Built:
        """A full `timing_cache` replays the choices of the build that filled it."""
        library, features = self._library, source.request.features
        settings = self._with_typing(source, settings)
        path = _graph_to_parse(graph, source, folder)
        is_typed = is_strong(library, settings)
        with ExitStack() as stack:
            started = time.monotonic()
            stack.enter_context(self._device())
            stack.enter_context(deprecations_accepted())
            builder = self._builder_for(source)
            network, parser, parsed = parse_with_parser(library, builder, path, source, is_typed)
            config = builder.create_builder_config()
            (configurator := Configurator(library, config)).apply(settings, source.request)
            embedded = features.embedded(source.plugins)
            if features.version_compatible and not features.exclude_lean_runtime:
                # The parser makes plugins of a few operators, which another version may lack.
                load_into(library, builder, used := list(parser.get_used_vc_plugin_libraries()))
                embedded += used
            if embedded:
                configurator.embed(embedded)
            rules = features.layer_precisions
            if not is_typed and (recipe.fp32_nodes or rules or path != source.path):
                constrain_types(library.trt, network, config, path, recipe.fp32_nodes, rules)
            set_formats(library.trt, network, features, bool(settings.get(DIRECT_IO.name)))
            for ranges in with_buckets(profiles_of(source.request, settings), recipe.profiles):
                profile = optimization_profile(builder, network, source, ranges)
                if profile is not None and config.add_optimization_profile(profile) < 0:
                    raise library.failure("refuses the shapes")
            steerer = None if recipe.tactics is None else steering(library, recipe.tactics)
            given = b"" if steerer and not steerer.takes_a_cache else timing_cache
            if steerer and library.edits_timing_cache:
                # It changes the layers' keys, and NVIDIA's sample sets it before it makes a cache.
                configurator.set_flag("EDITABLE_TIMING_CACHE", True)
            cache = None if library.is_rtx else attach_cache(library, config, given)
            if steerer:
                steerer.attach(config, cache)
                stack.enter_context(library.listening(steerer.read))
            plan = builder.build_serialized_network(network, config)
            if plan is None:
                raise library.failure("could not build the engine")
            seconds = time.monotonic() - started
            (folder / f"{source.prefix}{ENGINE_FILE}").write_bytes(plan)
            if cache is not None:
                # Other tools are better served by a similar build's timings than by none.
                kept = timing_cache if steerer and not steerer.fills_a_cache else b""
                (folder / f"{source.prefix}{TIMING_CACHE_FILE}").write_bytes(
                    kept or config.get_timing_cache().serialize()
                )
            built = Built(seconds, *steerer.findings(plan)) if steerer else Built(seconds)
            return built if parsed == path else replace(built, folded_sha256=sha256_file(parsed))

    def refit(
        self,
        graph: Path,
        source: BuildInput,
        settings: Settings,
        folder: Path,
        earlier: EngineFiles,
    ) -> Built:
        library = self._library
        path = _graph_to_parse(graph, source, folder)
        started = time.monotonic()
        if source.request.features.strip_weights:
            shutil.copyfile(earlier.engine, folder / ENGINE_FILE)
        else:
            with self._device(), deprecations_accepted(), ExitStack() as stack:
                loaded = LoadedEngine(library, replace(earlier, cache=None))
                stack.callback(loaded.release, self)
                if refits_from_files(library):
                    refit_from_file(library, loaded.engine, path)
                else:
                    builder = self._builder_for(source)
                    refit_from_network(
                        library, loaded.engine, parse(library, builder, path, source)
                    )
                (folder / ENGINE_FILE).write_bytes(loaded.engine.serialize())
        if earlier.cache:
            shutil.copyfile(earlier.cache, folder / earlier.cache.name)
        return Built(time.monotonic() - started)

    def graph_form(self, source: BuildInput, settings: Settings, recipe: Recipe) -> GraphForm:
        library, settings = self._library, self._with_typing(source, settings)
        return GraphForm(
            is_strong(library, settings),
            library.quantizable(self._capability),
            library.unparsed_operators,
            self._keeps_plain_flag(source, settings, recipe),
            library.qdq_form,
        )

    def unparsed_operators(self) -> Collection[str]:
        return self._library.unparsed_operators

    def routes(self, request: Request) -> tuple[Route, ...]:
        with self._device():
            config = self._new_builder(()).create_builder_config()
            return read_routes(config.all_build_routes, request.knobs)

    def merge_caches(self, caches: Sequence[bytes]) -> bytes:
        with self._device(), deprecations_accepted():
            return merge_caches(self._library, self._new_builder(()), caches)

    def reference_settings(self, model: ModelInfo) -> Settings:
        knob = precision_knob(self._library, self._capability, model, Request())
        return {PRECISION: "fp32" if "fp32" in knob.named_values else knob.default}

    def _with_typing(self, source: BuildInput, settings: Settings) -> Settings:
        is_forced = must_be_strong(self._library, source.model, source.request)
        return {**settings, STRONGLY_TYPED: True} if is_forced else settings

    def _keeps_plain_flag(self, source: BuildInput, settings: Settings, recipe: Recipe) -> bool:
        """Whether this is the expert baseline of a weakly typed TensorRT."""
        if is_strong(self._library, settings) or recipe.edits_graph:
            return False
        return all(
            settings.get(knob.name, knob.default)
            == (knob.default if knob.expert is None else knob.expert)
            for knob in self.offer(source.model, source.request).knobs
            if knob.stage != "launch"
        )

    def _device(self) -> AbstractContextManager[None]:
        return self._driver.activate() if self._driver else nullcontext()

    def _builder_for(self, source: BuildInput) -> Any:
        """A library that goes into the plan stays out of the global registry.

        Loading the engine registers the plan's own copy, which a second one would clash with.
        """
        embedded = source.request.features.embedded(source.plugins)
        builder = self._new_builder([path for path in source.plugins if path not in embedded])
        load_into(self._library, builder, embedded)
        return builder

    def _new_builder(self, plugins: Sequence[str]) -> Any:
        library = self._library
        library.load_plugins(plugins)
        library.forget_complaints()
        self._idle_builder = self._idle_builder or library.start("Builder")
        return library.start("Builder")


def _check_layer_precisions(library: Library, source: BuildInput) -> None:
    from tacticopt.model.node_names import check_rules_match

    model, rules = source.model, source.request.features.layer_precisions
    is_typed = must_be_strong(library, model, source.request)
    if rules and (model.quantized or model.precision != "fp32") and is_typed:
        raise InputError(
            f"--layer-precision needs an FP32 model, and {model.file_name} has its own types.",
            "Export the model in FP32, or set the types in the graph.",
        )
    check_rules_match(source.path, rules)


def _graph_to_parse(path: Path, source: BuildInput, folder: Path) -> Path:
    """A stripped engine is refitted as it is loaded, so its graph is saved beside it."""
    if not source.request.features.strip_weights:
        return path
    import onnx

    from tacticopt.model.compatibility import make_compatible
    from tacticopt.model.weights import gather_weights

    data, weights_folder = make_compatible(path)
    model = onnx.load_model_from_string(data)
    gather_weights(model, weights_folder, folder / WEIGHTS_DATA_FILE, WEIGHTS_DATA_FILE)
    (folder / WEIGHTS_GRAPH_FILE).write_bytes(model.SerializeToString())
    return folder / WEIGHTS_GRAPH_FILE
