"""The shapes of a service's requests, and the batches that Triton can form of them.

Triton takes requests in their order, and ends a batch at the first one of another shape.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tacticopt.core.records.request import Served
from tacticopt.core.records.tensors import Array

# A higher batch limit is worth measuring if it would save this share of all batches.
_WORTH_SAVING = 0.02


@dataclass(frozen=True)
class Mix:
    """Each shape's share of the requests. A request's kind is the index of its shape."""

    shares: tuple[float, ...] = (1.0,)

    @classmethod
    def of(cls, requests: Sequence[Served]) -> "Mix":
        return cls(tuple(each.weight for each in requests)) if requests else cls()

    def __len__(self) -> int:
        return len(self.shares)

    def draw(self, count: int, random: np.random.Generator) -> list[int]:
        """Kinds in random order and in exactly their shares, so that no run draws a light load."""
        if len(self) == 1:
            return [0] * count
        places = (random.permutation(count) + 0.5) / count
        kinds: list[int] = np.searchsorted(np.cumsum(self.shares[:-1]), places).tolist()
        return kinds

    def batches(self, limit: int) -> Array:
        """The batches that a backlog gives for each request, by their size from 1 and by kind."""
        shares, sizes = np.array(self.shares), np.arange(1, limit + 1)
        # A batch grows by each next request of its own kind, until it is full.
        chances = shares ** (sizes[:, None] - 1)
        chances[:-1] *= 1 - shares
        batches: Array = chances * shares / (sizes @ chances)
        return batches

    def useful_batch(self, largest: int) -> int:
        """The batch limit beyond which hardly a batch would grow."""
        fewest, limit = sum(share * (1 - share) for share in self.shares), 1
        while limit < largest and self.batches(limit).sum() > (1 + _WORTH_SAVING) * fewest:
            limit *= 2
        return min(limit, largest)

    def at_p99(self, times: Array) -> int:
        """The kind that sets the p99, given each kind's time."""
        order = np.argsort(times)
        return int(order[np.searchsorted(np.cumsum(np.take(self.shares, order)), 0.99)])
