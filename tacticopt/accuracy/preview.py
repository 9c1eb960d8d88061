"""The first reference outputs, on which each output's gate is chosen."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice, repeat

from tacticopt.core.arrays.saved_sets import Samples
from tacticopt.core.records.tensors import Array, Arrays

_MOST_SETS = 256
_MOST_BYTES = 32 << 20


@dataclass(frozen=True)
class Preview:
    sets: list[Arrays]
    samples: list[Samples]

    @classmethod
    def of(cls, reference: Iterable[Arrays], samples: Iterable[Samples]) -> "Preview":
        preview, size = cls([], []), 0
        pairs = zip(reference, chain(samples, repeat(Samples())), strict=False)
        for outputs, rows in islice(pairs, _MOST_SETS):
            preview.sets.append(outputs)
            preview.samples.append(rows)
            if (size := size + sum(array.nbytes for array in outputs.values())) > _MOST_BYTES:
                break
        return preview

    def batches(self, name: str) -> list[Array]:
        return [outputs[name] for outputs in self.sets]


def is_named(name: str, pattern: str) -> bool:
    return re.search(pattern, name, re.IGNORECASE) is not None
