"""Strong or weak typing. TensorRT 8 has only the weak kind, 11 and RTX only the strong, 10 both.

A strongly typed network takes each layer's type from the graph. A weakly typed one lets the builder
choose among the types that its flags allow.
"""

from tacticopt.backends.tensorrt.library import Library
from tacticopt.core.records.knobs import PRECISION, STRONGLY_TYPED, Settings
from tacticopt.core.records.recipe import quantized_type
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import ModelInfo

_FIRST_WITH_BOTH = (10, 0)
# Their builder flags are documented only for plugins, and NVIDIA builds them strongly typed.
_ONLY_STRONG = ("fp8", "int4", "fp4")


def has_both_typings(library: Library, request: Request) -> bool:
    """Before 11, DLA takes only weakly typed networks."""
    has_choice = not library.strongly_typed and library.release >= _FIRST_WITH_BOTH
    return has_choice and request.features.dla_core is None


def must_be_strong(library: Library, model: ModelInfo, request: Request) -> bool:
    features = request.features
    needs_it = (
        # The FP16 flag would let the builder lower the layers that the author left in FP32.
        model.has_halves
        or model.precision in ("fp16", "bf16")
        or model.quantized in _ONLY_STRONG
        # TensorRT refuses its attention layer in a weakly typed network.
        or "Attention" in model.operators
        or features.weight_streaming
        # Under weak typing, one lowered layer needs a flag that frees all the others too.
        or any(each.precision != "fp32" for each in features.layer_precisions)
    )
    return library.strongly_typed or (needs_it and has_both_typings(library, request))


def is_strong(library: Library, settings: Settings) -> bool:
    has_no_flag = quantized_type(settings.get(PRECISION)) in _ONLY_STRONG
    asks_for_it = bool(settings.get(STRONGLY_TYPED)) or has_no_flag
    return library.strongly_typed or (asks_for_it and library.release >= _FIRST_WITH_BOTH)
