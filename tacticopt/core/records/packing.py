"""Sequence packing: an entry's second engine, in which several texts of a call share a row."""

import math
from dataclasses import dataclass
from pathlib import Path

from tacticopt.core.records.buckets import Buckets
from tacticopt.core.records.tensors import ShapeRange, TokenMask

# The inputs that it has besides the model's, both int32. For each place in the packed rows, the
# number of its text, from 1, or 0 if it is empty. For each text, its row, start and length.
TEXTS, SPANS = "tacticopt.texts", "tacticopt.spans"
# The input of a packed graph that is made to be checked: what it puts into the padding.
POISON = "tacticopt.poison"
PACKED_ROWS = "packed rows"
# In front of the names of its files.
PACKED_PREFIX = "packed-"


@dataclass(frozen=True)
class Packing:
    mask: TokenMask
    # Those of the packed engine. None on the CPU, where any number of rows is as good.
    buckets: Buckets | None
    # Over the traffic's calls: the packed rows, as a share of the texts.
    rows_share: float

    def ranges(self, given: ShapeRange) -> dict[str, ShapeRange]:
        """Those of the two inputs, if `given` is the mask's."""
        usual = math.ceil(self.rows_share * given.opt[0]), given.opt[1]
        spans = ShapeRange(*((shape[0], 3) for shape in (given.min, given.opt, given.max)))
        return {TEXTS: ShapeRange((1, given.min[1]), usual, given.max), SPANS: spans}


def packed_file(path: Path) -> Path:
    """The packed engine's file that is like this one of the plain engine's."""
    return path.with_name(f"{PACKED_PREFIX}{path.name}")
