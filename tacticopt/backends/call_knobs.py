"""The knobs on what `load` does to a call, which every back end offers on the same terms."""

from tacticopt.core.records.knobs import BUCKETS, PACKING, Knob
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import ModelInfo, accepted_range

SHAPE_BUCKETS = Knob(
    BUCKETS,
    "Pad each call up to one of a few shapes, each of which keeps its CUDA graph",
    (True, False),
    default=False,
    stage="launch",
)
SEQUENCE_PACKING = Knob(
    PACKING,
    "Put several texts into each row of a second engine, so that no work goes to padding",
    (True, False),
    default=False,
    stage="launch",
)


def why_no_buckets(model: ModelInfo, request: Request) -> str | None:
    return (
        _why_not_padded(model, request) if request.has_ranges else "every input has a single shape"
    )


def why_no_packing(model: ModelInfo, request: Request) -> str | None:
    if not (model.mask and model.mask.can_pack):
        return "it needs a transformer of texts with one mask, and no input that picks a position"
    ranges = [
        accepted_range(s, request.shapes) for s in model.inputs if s.name in model.mask.inputs
    ]
    if len({(each.min[:2], each.max[:2]) for each in ranges}) > 1:
        return "the mask and the tokens have different ranges"
    if ranges[0].max[0] < 2 or 0 in ranges[0].min:
        return "a call has only one text, or may have none"
    features = request.features
    if features.refit or features.strip_weights or features.dla_core is not None:
        return "a packed engine is not refitted, and does not run on DLA"
    return _why_not_padded(model, request)


def _why_not_padded(model: ModelInfo, request: Request) -> str | None:
    features = request.features
    if any(spec.holds_shape for spec in model.inputs):
        return "an input's values decide the shapes"
    if features.input_formats or features.output_formats:
        return "only tensors in the linear format are padded"
    return (
        "an engine that streams its weights has no CUDA graph" if features.weight_budget else None
    )
