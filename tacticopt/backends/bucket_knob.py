"""The knob `buckets`, which every back end offers on the same terms."""

from tacticopt.core.records.knobs import BUCKETS, Knob
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import ModelInfo

SHAPE_BUCKETS = Knob(
    BUCKETS,
    "Pad each call up to one of a few shapes, each of which keeps its CUDA graph",
    (True, False),
    default=False,
    stage="launch",
)


def why_no_buckets(model: ModelInfo, request: Request) -> str | None:
    features = request.features
    if not request.has_ranges:
        return "every input has a single shape"
    if any(spec.holds_shape for spec in model.inputs):
        return "an input's values decide the shapes"
    if features.input_formats or features.output_formats:
        return "only tensors in the linear format are padded"
    return (
        "an engine that streams its weights has no CUDA graph" if features.weight_budget else None
    )
