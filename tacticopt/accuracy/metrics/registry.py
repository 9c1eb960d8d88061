"""The metric for each kind of `--gate`."""

from tacticopt.accuracy.metrics.base import MetricFactory
from tacticopt.accuracy.metrics.by_vector import CosineDistance, TopKAgreement
from tacticopt.accuracy.metrics.classification import TopFive, TopOne
from tacticopt.accuracy.metrics.ctc import CharacterErrors
from tacticopt.accuracy.metrics.detection.boxes import BoxAgreement
from tacticopt.accuracy.metrics.detection.rows import MatchedDetections
from tacticopt.accuracy.metrics.iou import ClassIoU
from tacticopt.accuracy.metrics.l2 import AbsoluteError, RelativeL2

METRICS: dict[str, MetricFactory] = {
    "l2": RelativeL2,
    "abs": AbsoluteError,
    "cosine": CosineDistance,
    "topk": TopKAgreement,
    "detections": MatchedDetections,
    "top1": TopOne,
    "top5": TopFive,
    "boxes": BoxAgreement,
    "iou": ClassIoU,
    "ctc": CharacterErrors,
}
