"""From an ONNX file to a TensorRT network, and from shape ranges to its optimization profiles."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tacticopt.backends.tensorrt.library import SIZED_BY_DATA, Library
from tacticopt.core.errors import BackendError, InputError
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.formats import ECHO_SUFFIX, ECHOED_PREFIX, echoed
from tacticopt.core.records.profiles import Profile
from tacticopt.core.records.tensors import ModelInfo, accepted_range
from tacticopt.rewrites.pipeline import canonical_graph


def parse(
    library: Library, builder: Any, path: Path, source: BuildInput, is_strong: bool = False
) -> Any:
    return parse_with_parser(library, builder, path, source, is_strong)[0]


def parse_with_parser(
    library: Library, builder: Any, path: Path, source: BuildInput, is_strong: bool
) -> tuple[Any, Any, Path]:
    """With the graph that the parser took, which is a folded one if it refused `path`."""
    features = source.request.features

    def start() -> tuple[Any, Any]:
        network = library.create_network(builder, is_strong)
        parser = library.trt.OnnxParser(network, library.logger)
        if features.version_compatible or features.hardware_compatibility:
            # The plugin that 8.6 would use instead is not portable.
            parser.set_flag(library.trt.OnnxParserFlag.NATIVE_INSTANCENORM)
        return network, parser

    network, parser = start()
    would_misread = source.model.has_shorthands and library.misreads_shorthands
    if not would_misread and parser.parse_from_file(str(path)):
        # The parser takes a declared 0 for a fixed size, and the copy below leaves it dynamic.
        inputs = map(network.get_input, range(network.num_inputs))
        if not any(0 in tuple(tensor.shape) for tensor in inputs):
            _restore_input_names(network, source.model)
            return network, parser, path
    # TensorRT 8 cannot read local functions, and no version reads an opset below 7.
    from tacticopt.model.compatibility import make_compatible

    for graph in _spellings(path, source):
        data, folder = make_compatible(graph)
        network, parser = start()
        if parser.parse(data, str(folder / graph.name)):
            library.forget_complaints()
            _restore_input_names(network, source.model)
            return network, parser, graph
    if not parser.num_errors:
        raise library.failure("cannot parse the model")
    error = parser.get_error(0)
    raise BackendError(
        f"{library.title} cannot parse {_describe_node(data, error.node())}: {error.desc()}"
    )


def _spellings(path: Path, source: BuildInput) -> Iterator[Path]:
    """An operator that the parser lacks may be constant, and one that it has may need constants."""
    yield path
    if not source.request.features.strip_weights:
        with suppress(BackendError):
            yield canonical_graph(source, path)


def _restore_input_names(network: Any, model: ModelInfo) -> None:
    """The parser renames an input that is also an output. Here the output gives way instead."""
    for name in echoed(model):
        inputs = map(network.get_input, range(network.num_inputs))
        outputs = map(network.get_output, range(network.num_outputs))
        if renamed := next((t for t in inputs if t.name == ECHOED_PREFIX + name), None):
            next(tensor for tensor in outputs if tensor.name == name).name = name + ECHO_SUFFIX
            renamed.name = name


def optimization_profile(builder: Any, network: Any, source: BuildInput, ranges: Profile) -> Any:
    # TensorRT 8 cannot size a data-dependent tensor without a profile, even of fixed shapes.
    needs_profile = ranges or not SIZED_BY_DATA.isdisjoint(source.model.operators)
    profile = builder.create_optimization_profile() if needs_profile else None
    specs = {spec.name: spec for spec in source.model.inputs}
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


def _describe_node(data: bytes, index: int) -> str:
    """Describe the failing node, of which parsers before 10.0 give only the index."""
    import onnx

    nodes = onnx.load_model_from_string(data).graph.node
    if not 0 <= index < len(nodes):
        return "the model"
    node = nodes[index]
    domain = f" of the domain {node.domain}" if node.domain else ""
    return f"node {node.name or index!r}, operator {node.op_type}{domain}"
