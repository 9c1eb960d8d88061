"""What TensorRT lacks: operators, and I/O formats that RTX lists and then cannot build.

RTX also parses some operators for which it has no kernel.
"""

from functools import partial
from pathlib import Path
from typing import Any

from tacticopt.backends.operator_origins import QUANTIZER_CURE, cure_by_origin, quantized_operators
from tacticopt.backends.tensorrt.features import set_formats
from tacticopt.backends.tensorrt.library import SIZED_BY_DATA, Library
from tacticopt.core.errors import InputError, RefusedOperatorError
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.formats import FORMATS, LINEAR
from tacticopt.core.records.request import Features
from tacticopt.core.records.tensors import ModelInfo


def cure_for_unparsed(model: ModelInfo, refusal: str = "") -> str:
    """`refusal` is the parser's message, which narrows the cure to the operator that it names."""
    return cure_by_origin(model, refusal, on_cpu=False) or (
        "If that is a custom operator, give its library with --plugin. Otherwise "
        "export the model without it, or use a TensorRT that has it."
    )


def check_quantization(source: BuildInput) -> None:
    """Refuse a model that was quantized in a form that TensorRT does not read."""
    from tacticopt.model.compatibility import unreadable_forms

    model = source.model
    forms = [
        *quantized_operators(model),
        *(unreadable_forms(source.path) if model.quantized else ()),
    ]
    if forms:
        raise InputError(
            f"TensorRT reads only Q/DQ pairs that are signed and symmetric, "
            f"and {model.file_name} has others.",
            QUANTIZER_CURE.format(names=", ".join(forms[:4]))
            + " Or quantize it again with ONNX Runtime's quantize_static, in the QDQ format and "
            "QInt8, with the extra option ActivationSymmetric=True.",
        )


def check_kernels(library: Library, builder: Any, graph: Path, source: BuildInput) -> None:
    """Refuse an operator that has no kernel, which would fail every candidate in turn."""
    doubtful = SIZED_BY_DATA.intersection(source.model.operators) if library.is_rtx else ()
    if not (missing := {name for name in doubtful if _lacks(library, builder, name)}):
        return
    from tacticopt.model.graph import all_nodes
    from tacticopt.model.normalize import describe, parse_model

    # Decomposition has dropped those that are constant or unread.
    for node in all_nodes(parse_model(graph.read_bytes(), graph).graph):
        if node.op_type in missing:
            raise RefusedOperatorError(
                f"{library.title} has no kernel for {describe(node)}.",
                "Use --backend tensorrt, or export the model without that step.",
            )


def _lacks(library: Library, builder: Any, operator: str) -> bool:
    """Whether the operator has no kernel, found by building a network of that one layer."""
    trt, network = library.trt, library.create_network(builder)
    values = network.add_input("values", trt.float32, (1, 4, 4))
    if operator == "NonZero":
        layer = network.add_non_zero(values)
    else:
        layer = network.add_nms(values, values, network.add_input("most", trt.int32, ()))
    network.mark_output(layer.get_output(0))
    plan = builder.build_serialized_network(network, builder.create_builder_config())
    return plan is None and "no runners" in library.failure("").cause


def check_formats(library: Library, builder: Any, features: Features) -> None:
    """Refuse a format that would fail every candidate in turn, with an internal error."""
    if not library.is_rtx:
        return
    for side, formats in (("input", features.input_formats), ("output", features.output_formats)):
        for name, word in formats.items():
            layout = FORMATS[word]
            builds = partial(_builds, library, builder, side, layout.dtypes[0], 1 - layout.axis)
            # If the linear format fails too, the cause lies elsewhere, and a real build names it.
            if builds(word) or not builds(LINEAR):
                continue
            alike = (
                other
                for other, each in FORMATS.items()
                if each.axis == layout.axis
                and layout.dtypes[0] in each.dtypes
                and hasattr(library.trt.TensorFormat, other.upper())
            )
            raise InputError(
                f"{library.title} cannot build the {side} {name!r} in the format {word}.",
                f"Choose from: {', '.join(filter(builds, [LINEAR, *alike]))}. "
                "Or use --backend tensorrt.",
            )


def _builds(library: Library, builder: Any, side: str, dtype: str, rank: int, word: str) -> bool:
    trt, network = library.trt, library.create_network(builder)
    x = network.add_input("input", getattr(trt, dtype), (4,) * rank)
    y = network.add_activation(x, trt.ActivationType.RELU).get_output(0)
    y.name = "output"
    network.mark_output(y)
    formats = {} if word == LINEAR else {side: word}
    set_formats(trt, network, Features(input_formats=formats, output_formats=formats))
    plan = builder.build_serialized_network(network, builder.create_builder_config())
    library.forget_complaints()
    return plan is not None
