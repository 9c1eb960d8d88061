"""Write a model's input sets."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from .model import Shapes

# With a second batch, an engine can be checked on inputs that it was not chosen on.
BATCHES = 2

Batch = dict[str, np.ndarray]


def sample_count(shapes: Shapes, count: int = BATCHES) -> int:
    """How many samples fill all the batches."""
    return count * next(iter(shapes.values()))[0]


def save_inputs(
    folder: Path, shapes: Shapes, samples: Mapping[str, ArrayLike], count: int = BATCHES
) -> Batch:
    """Cut the samples into batches and write them. Returns the first, to export with."""
    parts = {name: np.split(np.ascontiguousarray(samples[name]), count) for name in shapes}
    batches = [{name: parts[name][index] for name in shapes} for index in range(count)]
    found = {name: array.shape for name, array in batches[0].items()}
    if found != shapes:
        raise ValueError(f"The inputs have the shapes {found}, but the registry says {shapes}.")
    (folder / "inputs").mkdir(exist_ok=True)
    for index, batch in enumerate(batches):
        np.savez_compressed(folder / "inputs" / f"{index}.npz", **batch)
    return batches[0]
