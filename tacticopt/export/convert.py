"""`tacticopt convert`: the graph of a search's first candidate at one precision, with no GPU."""

import os
import shlex
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tacticopt.backends.choice import GPU_MODULES, is_installed
from tacticopt.backends.preparation import prepare_and_build, prepare_and_inspect
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.build.capabilities import make_offer
from tacticopt.backends.tensorrt.build.unsupported import check_quantization
from tacticopt.backends.tensorrt.library import Library, Release, import_library
from tacticopt.backends.tensorrt.network_typing import is_strong
from tacticopt.core.errors import BackendError, InputError, MachineError, RefusedOperatorError
from tacticopt.core.files import path_from
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.formats import echoed, graph_notices
from tacticopt.core.records.knobs import PRECISION, STRONGLY_TYPED, Capabilities, Settings
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.recipe import NO_RECIPE, QUANTIZED_TYPES, Recipe, quantized_type
from tacticopt.core.records.record import Accuracy
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import ModelInfo, ShapeRange
from tacticopt.cuts.advice import with_cut
from tacticopt.cuts.resolving import resolve_cut, uncut
from tacticopt.data.reading import check_input_sizes
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.export.graph import GraphFile, read_for
from tacticopt.export.simulated_repair import Repair, SimulatedGate
from tacticopt.frontends.model_file import ModelFile
from tacticopt.frontends.objects import Model, model_file
from tacticopt.model.node_names import descendants_of
from tacticopt.model.reading import read_with_graph
from tacticopt.request.resolve import Options, Resolved, resolve_or_advise
from tacticopt.rewrites.applying import describe_model
from tacticopt.rewrites.pipeline import model_for, with_interface
from tacticopt.rewrites.registry import rewrites_in, unchecked_notices
from tacticopt.store.originals import Originals, files_of, real_output
from tacticopt.store.store import Store
from tacticopt.tuning.notices import nothing_to_quantize
from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.space import Space
from tacticopt.tuning.validation.export_check import check_export
from tacticopt.tuning.validation.host_checks import check_on_host

# The graph is for a GPU that has every precision.
_CAPABILITY = (9, 0)
_ASSUMED_VERSIONS = {"tensorrt": "11.0", "tensorrt-rtx": "1.4"}
# A graph that is asked for in 8 bits has no wider one to fall back on, as a search has.
_QUANTIZED_TOLERANCE = 0.1


@dataclass(frozen=True)
class Conversion:
    files: list[Path]
    backend: str
    precision: str
    # False where precision is a builder flag, so that the graph's floats are as they were given.
    strongly_typed: bool
    # The rewrites that changed the graph, of those that the settings turn on.
    rewrites: list[str]
    settings: Settings
    shapes: dict[str, ShapeRange]
    # In simulation. None where ONNX Runtime cannot run the model.
    accuracy: Accuracy | None
    made_up_inputs: bool
    # The nodes that the simulation showed to need a wider type.
    recipe: Recipe


@dataclass(frozen=True)
class _GraphKnobs:
    """Offers the knobs that change the graph."""

    library: Library

    def offer(self, model: ModelInfo, request: Request) -> Capabilities:
        offer = make_offer(self.library, _CAPABILITY, model, request)
        own = tuple(
            k
            for k in offer.knobs
            if k.name in (PRECISION, STRONGLY_TYPED) or k.is_bundled or k.needs_quantization
        )
        others = (k.name for k in offer.knobs if k not in own)
        reasons = dict.fromkeys(others, "it is a builder setting, and changes no graph")
        return replace(offer, knobs=own, absent=offer.absent | reasons)


def convert(
    model: Model,
    output: Path,
    backend: str | None,
    keywords: Mapping[str, Any],
    force: bool,
    progress: Progress,
) -> Conversion:
    """Without a `backend`, the installed one is taken, or else classic TensorRT."""
    backend = backend or next(filter(is_installed, GPU_MODULES), "tensorrt")
    options = _options(keywords)
    # A pretrained model's export lasts no longer than the command, which has no store.
    with tempfile.TemporaryDirectory() as folder:
        found = model_file(model, options.keywords, store := Store(folder), progress)
        options = replace(options, **found.changes)
        return _convert(found, options, output, backend, force, store, progress)


def _convert(
    found: ModelFile,
    options: Options,
    output: Path,
    backend: str,
    force: bool,
    store: Store,
    progress: Progress,
) -> Conversion:
    path = found.path
    model = read_with_graph(path, is_cut=True)[0] if options.is_cut else describe_model(path)
    originals = Originals([*files_of(model, path), *_given_files(options)], [model])
    destination = GraphFile(real_output(output), force, originals)
    library = _library(backend, progress)
    if options.is_cut:
        path, model, resolved, _ = resolve_cut(path, options, _GraphKnobs(library), store, progress)
    else:
        resolved = resolve_or_advise(options, model, _GraphKnobs(library), path, progress)
    for notice in unchecked_notices(model):
        progress.notice(notice)
    request, settings = resolved.request, _first_settings(resolved)
    check_input_sizes(model.inputs, request.shapes)
    is_typed = is_strong(library, settings)
    for notice in (*_typing_notices(library, is_typed), *resolved.notices):
        progress.notice(notice)
    if found.export:
        check_export(found.export, found.path, *uncut(model, resolved), progress)
    with tempfile.TemporaryDirectory() as scratch:
        source = BuildInput(path, model, request, resolved.plugins, Path(scratch))
        progress.stage("Checking the model")
        builder = TensorRTBuilder(library, None)
        try:
            for notice in _inspect(library, builder, source):
                progress.notice(notice)
            file, specs = source.scratch / "all.npz", source.interface.model_inputs
            sets = ValidationSets(file, resolved.dataset, specs, request, made_up=resolved.made_up)
            for notice in (*sets.notices, *check_on_host(source, sets)):
                progress.notice(notice)
        except RefusedOperatorError as error:
            try_part = partial(_inspect, library, builder, builds=True)
            raise with_cut(error, source, resolved, try_part, progress) from error.__cause__
        analysis = Analysis(source, sets, resolved.offer, progress)
        _check_quantizable(resolved.offer, model, analysis, settings)
        source = replace(source, calibration=analysis.quantization.calibration_file(settings))
        graph_of = partial(_graph, library, source, settings)
        # Where a flag sets the precision, the typed graph shows what that flag does at worst.
        simulated = partial(graph_of, is_typed=True)
        recipe, accuracy = _repaired(
            simulated, source, resolved, sets, analysis, settings, progress
        )
        progress.stage("Writing the graph")
        idle = analysis.idle_rewrites(settings)
        graph, folder = read_for(library, graph_of(recipe, is_typed))
        if recipe.fp32_nodes and not is_typed:
            progress.notice(_flags_notice(descendants_of(recipe.fp32_nodes, graph.graph)))
        files = destination.write(graph, folder)
    for notice in graph_notices(echoed(model)):
        progress.notice(notice)
    rewrites = [spec.knob for spec in rewrites_in(settings) if spec.knob not in idle]
    return Conversion(
        files,
        backend,
        str(settings[PRECISION]),
        is_typed,
        rewrites,
        settings,
        source.interface.shapes,
        accuracy,
        sets.is_synthetic,
        recipe,
    )


def _inspect(
    library: Library, builder: TensorRTBuilder, source: BuildInput, builds: bool = False
) -> list[str]:
    # Classic TensorRT's parser does not start without a GPU.
    if not library.is_rtx or isinstance(library, Release):
        check_quantization(source)
        return []
    notices = prepare_and_inspect(builder, source)
    if builds:
        prepare_and_build(builder, source, builder.reference_settings(source.model), source.scratch)
    return notices


def _graph(
    library: Library, source: BuildInput, settings: Settings, recipe: Recipe, is_typed: bool
) -> Path:
    graph = model_for(
        source.as_given(),
        settings,
        recipe,
        is_typed,
        library.quantizable(_CAPABILITY),
        unparsed=library.unparsed_operators,
        qdq_form=library.qdq_form,
    )
    # With casts for every TensorRT, since no builder's flag comes with this file.
    return with_interface(source, graph)


def _repaired(
    graph_of: Callable[[Recipe], Path],
    source: BuildInput,
    resolved: Resolved,
    sets: ValidationSets,
    analysis: Analysis,
    settings: Settings,
    progress: Progress,
) -> tuple[Recipe, Accuracy | None]:
    try:
        gate = SimulatedGate(source, resolved, sets, progress)
        repair = Repair(lambda recipe: gate.judge(graph_of(recipe)), analysis, source, settings)
        recipe = repair.within_range() if sets.is_synthetic else repair.accurate()
        accuracy = repair.accuracy(recipe)
    except BackendError as error:
        if sets.is_synthetic:
            return NO_RECIPE, None
        raise InputError(
            f"The graph cannot be checked on these inputs. {error.cause}",
            "Search with them on a GPU, and then run `tacticopt export --format onnx`. "
            "For an unchecked graph, leave out --inputs.",
        ) from error
    for notice in gate.notices:
        progress.notice(notice)
    return recipe, accuracy


def _flags_notice(nodes: Collection[str]) -> str:
    rules = shlex.quote(",".join(f"{node}:fp32" for node in sorted(nodes)))
    return f"Some nodes need FP32, so add: --precisionConstraints=obey --layerPrecisions={rules}"


def _options(keywords: Mapping[str, Any]) -> Options:
    options = Options.from_keywords(keywords)
    options = replace(options, precision=_one_precision(options))
    if quantized_type(options.precision) and "tolerance" not in keywords and not options.gates:
        return replace(options, tolerance=_QUANTIZED_TOLERANCE)
    return options


def _given_files(options: Options) -> Iterator[Path]:
    """The files of the inputs, labels and plugins. Inputs may be trtexec's NAME:FILE,NAME:FILE."""
    for given in filter(None, (options.inputs, options.labels, *options.plugins)):
        for text in {str(given), *(each.partition(":")[2] for each in str(given).split(","))}:
            path = path_from(Path(), text)
            if text and os.path.isdir(path):  # noqa: PTH112, as Path raises on a long name
                # An ONNX file in a folder of inputs is none, unless one links to it.
                yield from (each for each in path.rglob("*") if each.suffix != ".onnx")
            elif os.path.isfile(path):  # noqa: PTH113
                yield path


def _library(backend: str, progress: Progress) -> Library:
    try:
        library = import_library(backend, GPU_MODULES[backend])
    except MachineError as error:
        library = Release(backend, _ASSUMED_VERSIONS[backend])
        progress.notice(f"{error.cause} So its parser does not check the model's operators.")
    return library


def _typing_notices(library: Library, is_typed: bool) -> Iterator[str]:
    if not is_typed:
        yield (
            f"The installed {library.title} is weakly typed: precision is a builder flag there, "
            "such as trtexec's --fp16. So the graph's float types are left as they are."
        )
    elif not library.strongly_typed:
        yield "This graph holds its own types, so build it with trtexec's --stronglyTyped."
    elif not library.is_rtx:
        yield (
            "This is the strongly typed graph that TensorRT 11 gets. "
            "Up to TensorRT 10, a search mostly sets a builder flag instead."
        )


def _one_precision(options: Options) -> str | None:
    """A search's `fp16,int8` means one graph too: 8 bits, with the other layers in FP16."""
    given = options.precision or ()
    words = {w.strip().lower() for w in (given.split(",") if isinstance(given, str) else given)}
    for kind in QUANTIZED_TYPES:
        if words == {kind, "fp16"}:
            return f"{kind}+fp16"
    if len(words := words - {""}) > 1:
        raise InputError(
            f"A graph has one precision, and {', '.join(sorted(words))} are given.",
            "Give one, like --precision fp16, or int8+fp16 for 8 bits with the rest in FP16.",
        )
    return next(iter(words), None)


def _first_settings(resolved: Resolved) -> Settings:
    for name, values in resolved.request.knobs.items():
        if len(values) > 1:
            raise InputError(f"A graph has one value of {name}.", f"Give --set {name} only one.")
    space = Space(resolved.offer, resolved.request)
    return space.start | space.exact_bundle


def _check_quantizable(
    offer: Capabilities, model: ModelInfo, analysis: Analysis, settings: Settings
) -> None:
    precision = settings[PRECISION]
    quantizes = quantized_type(precision) in offer.quantizable
    if quantizes and not analysis.quantization.calibration(settings).sites:
        raise InputError(
            nothing_to_quantize([precision], offer, model), "Give a wider --precision."
        )
