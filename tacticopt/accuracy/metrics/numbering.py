"""Noticing labels that are numbered otherwise than the model's classes."""

from collections import Counter

from tacticopt.core.records.tensors import Array

_FEWEST_SAMPLES = 8
# A class that is merely hard is still right more often than this.
_HARDLY_EVER = 0.05


class LabelNumbering:
    """A missing or a stray class folder shifts the labels after it, and leaves the others right."""

    def __init__(self) -> None:
        self._confusion: Counter[tuple[int, int]] = Counter()
        self._totals: Counter[int] = Counter()

    def add(self, labels: Array, answers: Array) -> None:
        known = labels[labels >= 0].tolist()
        self._confusion.update(zip(known, answers[labels >= 0].tolist(), strict=True))
        self._totals.update(known)

    def mismatch(self) -> tuple[int, int] | None:
        """A label that is hardly ever answered, and the unused class that is answered instead."""
        for (label, answer), count in self._confusion.items():
            total = self._totals[label]
            is_shifted = (
                answer not in self._totals and total >= _FEWEST_SAMPLES and 2 * count > total
            )
            if is_shifted and self._confusion[label, label] <= _HARDLY_EVER * total:
                return label, answer
        return None
