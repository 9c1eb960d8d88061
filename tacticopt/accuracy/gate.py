"""The accuracy gate: a metric for each output, fed with a candidate's outputs batch by batch."""

from collections.abc import Iterable, Mapping, Sequence

from tacticopt.accuracy.metrics.picked_rows import PickedRows
from tacticopt.accuracy.metrics.protocol import MetricFactory
from tacticopt.accuracy.metrics.registry import METRICS
from tacticopt.accuracy.metrics.user_function import import_metric
from tacticopt.core.errors import InputError, suggest
from tacticopt.core.record import Accuracy
from tacticopt.core.tensors import Arrays, TensorSpec

GatesOption = Iterable[str] | Mapping[str, str]


def parse_gates(option: GatesOption, outputs: Sequence[TensorSpec]) -> dict[str, str]:
    """Parse `OUTPUT=KIND` items against the model's outputs. A bare kind applies to them all."""
    names = [spec.name for spec in outputs]
    if isinstance(option, Mapping):
        items = list(option.items())
    else:
        texts = [option] if isinstance(option, str) else option
        items = [(name, kind) for name, _, kind in (text.rpartition("=") for text in texts)]
    gates: dict[str, str] = {}
    for name, kind in items:
        if name and name not in names:
            raise InputError(f"The model has no output {name!r}.", suggest(name, names))
        if ":" not in kind and kind.strip().lower() not in METRICS:
            raise InputError(
                f"There is no gate {kind!r}.", suggest(kind, (*METRICS, "module:function"))
            )
        spelled = kind.strip() if ":" in kind else kind.strip().lower()
        gates |= dict.fromkeys([name] if name else names, spelled)
    return gates


class Gate:
    def __init__(
        self, outputs: Sequence[TensorSpec], kinds: Mapping[str, str], tolerance: float
    ) -> None:
        self._outputs = outputs
        self._tolerance = tolerance
        factories = {k: import_metric(k) if ":" in k else METRICS[k] for k in kinds.values()}
        self._judged_by: dict[MetricFactory, list[TensorSpec]] = {}
        for spec in outputs:
            default = PickedRows if spec.selection else METRICS["l2"]
            factory = factories[kinds[spec.name]] if spec.name in kinds else default
            self._judged_by.setdefault(factory, []).append(spec)

    def judge(
        self,
        reference: Iterable[Arrays],
        candidate: Iterable[Arrays],
        labels: Iterable[Arrays | None] = (),
    ) -> Accuracy:
        metrics = [factory(specs, self._tolerance) for factory, specs in self._judged_by.items()]
        remaining_labels = iter(labels)
        for expected, found in zip(reference, candidate, strict=True):
            batch_labels = next(remaining_labels, None)
            for metric in metrics:
                metric.update(expected, found, batch_labels)
        errors = {error.output: error for metric in metrics for error in metric.result()}
        return Accuracy(self._tolerance, tuple(errors[spec.name] for spec in self._outputs))
