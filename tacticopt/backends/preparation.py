"""What a worker does before it calls a builder: it writes the ONNX file that the builder gets."""

from dataclasses import replace
from pathlib import Path

from tacticopt.backends.protocol import Builder, Built, EngineFiles, Refitter
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.knobs import Settings
from tacticopt.core.records.packing import Packing
from tacticopt.core.records.profiles import PROFILES
from tacticopt.core.records.recipe import NO_RECIPE, Recipe
from tacticopt.rewrites.pipeline import decomposed_graph, model_for, packed_graph, with_interface


def prepare_graph(
    builder: Builder, source: BuildInput, settings: Settings, recipe: Recipe = NO_RECIPE
) -> Path:
    if form := builder.graph_form(source, settings, recipe):
        return model_for(source, settings, recipe, **vars(form))
    return with_interface(source, source.path)


def pack_and_build(
    builder: Builder,
    source: BuildInput,
    settings: Settings,
    folder: Path,
    timing_cache: bytes,
    recipe: Recipe,
    packing: Packing,
) -> Built:
    """Put the packed engine into a folder that has the plain one."""
    graph = packed_graph(source, prepare_graph(builder, source, settings, recipe))
    wide = {name: value for name, value in settings.items() if name != PROFILES}
    packed = source.for_packed_engine(packing)
    return builder.build_engine(graph, packed, wide, folder, timing_cache, recipe)


def prepare_and_inspect(builder: Builder, source: BuildInput) -> list[str]:
    unparsed = builder.unparsed_operators()
    graph = source.path if unparsed is None else decomposed_graph(source, source.path, unparsed)
    return builder.inspect_graph(graph, source)


def prepare_and_build(
    builder: Builder,
    source: BuildInput,
    settings: Settings,
    folder: Path,
    timing_cache: bytes = b"",
    recipe: Recipe = NO_RECIPE,
    refits: EngineFiles | None = None,
) -> Built:
    """`refits` is an engine of the same graph, which then only gets the model's weights."""
    graph = prepare_graph(builder, source, settings, recipe)
    if refits:
        assert isinstance(builder, Refitter)
        built = builder.refit(graph, source, settings, folder, refits)
    else:
        built = builder.build_engine(graph, source, settings, folder, timing_cache, recipe)
    form, model = builder.graph_form(source, settings, recipe), source.model
    if not (form and form.plain_flag and model.precision == "fp32") or model.quantized:
        return built
    from tacticopt.rewrites.precision.guards import guarded_nodes

    return replace(built, unguarded=tuple(guarded_nodes(graph, "fp16")))
