"""I/O formats that TensorRT-RTX lists and then cannot build, found with a network of one layer."""

from functools import partial
from typing import Any

from tacticopt.backends.tensorrt.features import set_formats
from tacticopt.backends.tensorrt.library import Library
from tacticopt.core.errors import InputError
from tacticopt.core.records.features import Features
from tacticopt.core.records.formats import FORMATS, LINEAR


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
