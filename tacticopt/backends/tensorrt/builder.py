"""Parsing a model and building one candidate from it."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from tacticopt.backends.protocol import Built
from tacticopt.backends.tensorrt.configure import Configurator
from tacticopt.backends.tensorrt.layer_types import keep_in_fp32
from tacticopt.backends.tensorrt.library import ECHOED_PREFIX, Library, deprecations_accepted
from tacticopt.backends.tensorrt.offers import make_offer, precision_knob
from tacticopt.backends.tensorrt.operators import SIZED_BY_DATA, check_kernels, cure_for_unparsed
from tacticopt.backends.tensorrt.routes import read_routes
from tacticopt.backends.tensorrt.runtime import ENGINE_FILE, TIMING_CACHE_FILE
from tacticopt.backends.tensorrt.tactics import steering
from tacticopt.backends.tensorrt.timing_cache import attach_cache, merge_caches
from tacticopt.core.errors import BackendError, InputError, MachineError
from tacticopt.core.knobs import PRECISION, Offer, Route, Settings
from tacticopt.core.profiles import Profile, profiles_of
from tacticopt.core.recipe import NO_RECIPE, Recipe
from tacticopt.core.request import Request
from tacticopt.core.source import Source
from tacticopt.core.tensors import ModelInfo, accepted_range
from tacticopt.gpu.driver import Driver
from tacticopt.gpu.presence import tensorrt_cure
from tacticopt.rewrites.pipeline import model_for, spelled_graph

# The oldest architecture that RTX builds for when it is not told which.
_PORTABLE_CAPABILITY = (8, 0)


class TensorRTBuilder:
    def __init__(self, library: Library, driver: Driver | None) -> None:
        """RTX can parse and build with no driver at all."""
        self._library = library
        self._driver = driver
        self._capability = driver.device.compute_capability if driver else _PORTABLE_CAPABILITY

    def offer(self, model: ModelInfo, request: Request) -> Offer:
        return make_offer(self._library, self._capability, model, request)

    def inspect(self, source: Source) -> list[str]:
        with self._device(), deprecations_accepted():
            builder = self._new_builder(source.plugins)
            check_kernels(self._library, builder, source)
            path = spelled_graph(source, source.path, self._library.unparsed_operators)
            try:
                network = self._parse(builder, path, source.model)
            except BackendError as error:
                raise InputError(
                    error.cause, cure_for_unparsed(source.model, error.cause)
                ) from error
            self._profile(builder, network, source, source.request.shapes)
        notices = []
        tensors = (*source.model.inputs, *source.model.outputs)
        if wide := ", ".join(repr(spec.name) for spec in tensors if spec.dtype == "float64"):
            notices.append(f"TensorRT has no float64, so {wide} will be computed as float32.")
        return notices

    def build(
        self,
        source: Source,
        settings: Settings,
        folder: Path,
        timing_cache: bytes = b"",
        recipe: Recipe = NO_RECIPE,
    ) -> Built:
        """A full `timing_cache` replays the choices of the build that filled it."""
        library = self._library
        path = self.graph_for(source, settings, recipe)
        with ExitStack() as stack:
            started = time.monotonic()
            stack.enter_context(self._device())
            stack.enter_context(deprecations_accepted())
            builder = self._new_builder(source.plugins)
            network = self._parse(builder, path, source.model)
            config = builder.create_builder_config()
            Configurator(library, config).apply(settings, source.request)
            if not library.strongly_typed and (recipe.fp32_nodes or path != source.path):
                keep_in_fp32(library.trt, network, config, path, recipe.fp32_nodes)
            for ranges in profiles_of(source.request, settings):
                profile = self._profile(builder, network, source, ranges)
                if profile is not None and config.add_optimization_profile(profile) < 0:
                    raise library.failure("refuses the shapes")
            steerer = None if recipe.tactics is None else steering(library, recipe.tactics)
            given = b"" if steerer and not steerer.takes_a_cache else timing_cache
            cache = None if library.is_rtx else attach_cache(library, config, given)
            if steerer:
                steerer.attach(config, cache)
                stack.enter_context(library.listening(steerer.read))
            plan = builder.build_serialized_network(network, config)
            if plan is None:
                raise library.failure("could not build the engine")
            seconds = time.monotonic() - started
            (folder / ENGINE_FILE).write_bytes(plan)
            if cache is not None:
                # Other tools are better served by a similar build's timings than by none.
                kept = timing_cache if steerer and not steerer.fills_a_cache else b""
                (folder / TIMING_CACHE_FILE).write_bytes(
                    kept or config.get_timing_cache().serialize()
                )
            built = Built(seconds, *steerer.findings(plan)) if steerer else Built(seconds)
        if self._keeps_plain_flag(source, settings, recipe):
            return replace(built, unguarded=_nodes_to_guard(source, path))
        return built

    def graph_for(self, source: Source, settings: Settings, recipe: Recipe = NO_RECIPE) -> Path:
        """The ONNX file that `build` parses."""
        library = self._library
        return model_for(
            source,
            settings,
            recipe,
            library.strongly_typed,
            library.quantizable(self._capability),
            unparsed=library.unparsed_operators,
            qdq_form=library.qdq_form,
            plain_flag=self._keeps_plain_flag(source, settings, recipe),
        )

    def routes(self, request: Request) -> tuple[Route, ...]:
        with self._device():
            config = self._new_builder(()).create_builder_config()
            return read_routes(config.all_build_routes, request.knobs)

    def merge_caches(self, caches: Sequence[bytes]) -> bytes:
        with self._device(), deprecations_accepted():
            return merge_caches(self._library, self._new_builder(()), caches)

    def reference_settings(self, model: ModelInfo) -> Settings:
        knob = precision_knob(self._library, self._capability, model)
        return {PRECISION: (*knob.fallbacks, knob.default)[0]}

    def _keeps_plain_flag(self, source: Source, settings: Settings, recipe: Recipe) -> bool:
        """Whether this is the expert baseline of a weakly typed TensorRT."""
        if self._library.strongly_typed or recipe.fp32_nodes:
            return False
        return all(
            settings.get(knob.name, knob.default)
            == (knob.default if knob.expert is None else knob.expert)
            for knob in self.offer(source.model, source.request).knobs
            if knob.stage != "launch"
        )

    def _device(self) -> AbstractContextManager[None]:
        return self._driver.activate() if self._driver else nullcontext()

    def _new_builder(self, plugins: Sequence[str]) -> Any:
        library = self._library
        logger = library.logger
        library.load_plugins(plugins)
        library.forget_complaints()
        try:
            return library.trt.Builder(logger)
        except TypeError as error:  # how pybind11 reports a factory that returned null
            raise MachineError(
                library.failure("cannot start on this GPU").cause,
                "For a TensorRT that suits the GPU and its driver, "
                f"{tensorrt_cure(library.backend, is_broken=True)}",
            ) from error

    def _parse(self, builder: Any, path: Path, model: ModelInfo) -> Any:
        library = self._library
        network = library.create_network(builder)
        parser = library.trt.OnnxParser(network, library.logger)
        would_misread = model.has_shorthands and library.misreads_shorthands
        if not would_misread and parser.parse_from_file(str(path)):
            # The parser takes a declared 0 for a fixed size, and the copy below leaves it open.
            inputs = map(network.get_input, range(network.num_inputs))
            if not any(0 in tuple(tensor.shape) for tensor in inputs):
                return network
        # TensorRT 8 cannot read local functions, and no version reads an opset below 7.
        from tacticopt.model.compatibility import make_compatible

        data, folder = make_compatible(path)
        network = library.create_network(builder)
        parser = library.trt.OnnxParser(network, library.logger)
        if parser.parse(data, str(folder / path.name)):
            library.forget_complaints()
            return network
        if not parser.num_errors:
            raise library.failure("cannot parse the model")
        error = parser.get_error(0)
        raise BackendError(
            f"{library.title} cannot parse {_describe_node(data, error.node())}: {error.desc()}"
        )

    def _profile(self, builder: Any, network: Any, source: Source, ranges: Profile) -> Any:
        # TensorRT 8 cannot size a data-dependent tensor without a profile, even of fixed shapes.
        needs_profile = ranges or not SIZED_BY_DATA.isdisjoint(source.model.operators)
        profile = builder.create_optimization_profile() if needs_profile else None
        # The parser gives an input that is also an output another name.
        specs = {f"{ECHOED_PREFIX}{spec.name}": spec for spec in source.model.inputs}
        specs |= {spec.name: spec for spec in source.model.inputs}
        for index in range(network.num_inputs):
            tensor = network.get_input(index)
            spec = specs.get(tensor.name)
            if tensor.is_shape_tensor and spec and not spec.holds_shape:
                raise InputError(
                    f"TensorRT needs the values of input {tensor.name!r} to work out a shape.",
                    "Export the model with that input as a constant.",
                )
            if spec is None or profile is None or not (spec.dims or spec.holds_shape):
                continue
            shapes = ranges.get(spec.name) or accepted_range(spec, ranges)
            if tensor.is_shape_tensor:
                profile.set_shape_input(tensor.name, shapes.min, shapes.opt, shapes.max)
            elif not spec.holds_shape:
                profile.set_shape(tensor.name, shapes.min, shapes.opt, shapes.max)
        return profile


def _nodes_to_guard(source: Source, path: Path) -> tuple[str, ...]:
    from tacticopt.rewrites.precision.guards import guarded_nodes

    is_lowerable = source.model.precision == "fp32" and not source.model.quantized
    return tuple(guarded_nodes(path, "fp16")) if is_lowerable else ()


def _describe_node(data: bytes, index: int) -> str:
    """Describe the failing node, of which parsers before 10.0 give only the index."""
    import onnx

    nodes = onnx.load_model_from_string(data).graph.node
    if not 0 <= index < len(nodes):
        return "the model"
    node = nodes[index]
    domain = f" of the domain {node.domain}" if node.domain else ""
    return f"node {node.name or index!r}, operator {node.op_type}{domain}"
