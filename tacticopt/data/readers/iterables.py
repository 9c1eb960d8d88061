"""Datasets from any iterable, such as a generator or a DataLoader, or a function that gives one."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tacticopt.core.arrays.checks import conform
from tacticopt.core.errors import InputError
from tacticopt.core.files import path_from
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.core.text import counted
from tacticopt.core.user_code import import_function, is_function_name, running
from tacticopt.data.dataset import ArrayDataset, Batch, Inputs, as_labels, label_key, labelled
from tacticopt.data.reading import (
    LONGEST_LOADER,
    MOST_UNANNOUNCED_GIB,
    MOST_UNANNOUNCED_ITEMS,
    Reading,
)

# The function that Polygraphy calls in a loader script.
_POLYGRAPHY = "load_data"
_END = object()
_TAKE_A_PART = "Give a part of it, such as itertools.islice(loader, 1000)."


@dataclass(frozen=True)
class Loader:
    """A `module:function` that returns the inputs."""

    name: str


def as_loader(text: str, specs: Sequence[TensorSpec], folder: Path) -> Loader | None:
    """Tell `module:function` and `script.py` from a path and from trtexec's `input:file`."""
    if text.endswith(".py") and os.path.isfile(path_from(folder, text)):  # noqa: PTH113
        return Loader(f"{text}:{_POLYGRAPHY}")
    module, _, function = text.rpartition(":")
    if not is_function_name(text) or os.path.exists(path_from(folder, text)):  # noqa: PTH110
        return None
    is_input = any(spec.name == module for spec in specs)
    has_module = (folder / f"{module}.py").is_file()
    is_pair = (folder / function).is_file() or (is_input and not has_module)
    return None if is_pair else Loader(text)


def read_iterable(source: object, specs: Sequence[TensorSpec], reading: Reading) -> Inputs | None:
    if isinstance(source, ArrayDataset):
        return source
    if isinstance(source, Loader):
        source = import_function(source.name, "The loader", reading.folder)
    if callable(source) and not isinstance(source, Iterable):
        with running("The function for --inputs failed", "It takes no argument."):
            source = source()
    if isinstance(source, Mapping) or _is_labelled_stack(source, specs):
        source = [source]
    # A PyTorch Dataset has items, and no iterator of its own.
    has_items = isinstance(source, Sized) and hasattr(source, "__getitem__")
    is_array = hasattr(source, "shape")
    if (
        isinstance(source, str | bytes)
        or is_array
        or not (isinstance(source, Iterable) or has_items)
    ):
        return None
    reading.refuse_preprocess()
    # Imported late, since a cached search of saved arrays has no use for it.
    from tacticopt.data.sample_dataset import SpooledDataset

    return SpooledDataset(_batches(source, specs, reading), specs)


def _is_labelled_stack(source: object, specs: Sequence[TensorSpec]) -> bool:
    """Tell `(images, labels)` from a tuple of batches."""
    ranks = [getattr(part, "ndim", 0) for part in source] if isinstance(source, tuple) else []
    return ranks == [*(len(spec.dims) for spec in specs), 1] and ranks[0] > 1


def _batches(source: Any, specs: Sequence[TensorSpec], reading: Reading) -> Iterator[Batch]:
    total, number, unannounced_bytes = _length(source), 0, 0
    items = _items(source, total)
    while True:
        with running(
            f"The inputs failed at their item {number}", "Mend the code that yields them."
        ):
            item = next(items, _END)
        if item is _END:
            return
        try:
            batch = _as_batch(item, specs)
        except InputError as error:
            raise InputError(f"Item {number} of the inputs: {error.cause}", error.cure) from error
        number += 1
        if number > (total or 0):
            arrays = (*batch.inputs.values(), *(batch.labels or {}).values())
            unannounced_bytes += sum(array.nbytes for array in arrays)
            _check_for_an_end(number - (total or 0), unannounced_bytes, total)
        yield batch
        reading.progress.advance("Reading the inputs", number, total)


def _length(source: Any) -> int | None:
    try:
        total = len(source)
    # A DataLoader of an iterable dataset has `__len__`, and raises.
    except (NotImplementedError, OverflowError, TypeError):
        return None
    if total > LONGEST_LOADER:
        raise InputError(
            f"The inputs have {total:,} items, and the limit is {LONGEST_LOADER:,}.", _TAKE_A_PART
        )
    return total


def _check_for_an_end(items: int, size: int, total: int | None) -> None:
    if items > MOST_UNANNOUNCED_ITEMS or size > MOST_UNANNOUNCED_GIB << 30:
        beyond = "without a length" if total is None else f"beyond its length of {total:,}"
        raise InputError(
            f"The inputs seem endless: a loader may yield {MOST_UNANNOUNCED_ITEMS:,} items or "
            f"{MOST_UNANNOUNCED_GIB} GiB {beyond}, and this one goes on.",
            f"{_TAKE_A_PART} If it does end, give it a true __len__, as a DataLoader has.",
        )


def _items(source: Any, total: int | None) -> Iterator[object]:
    yield from source if isinstance(source, Iterable) else (source[at] for at in range(total or 0))


def _as_batch(item: object, specs: Sequence[TensorSpec]) -> Batch:
    names, labels = [spec.name for spec in specs], None
    if isinstance(item, str):
        raise InputError("it is text.", "Give texts as a list, to a model with a tokenizer.")
    if (
        isinstance(item, tuple | list)
        and len(item) == 2
        and isinstance(item[0], Mapping | tuple | list)
    ):
        item, labels = item
    if isinstance(item, Mapping):
        key = label_key(item, specs)
        labels = item[key] if key else labels
        given = {name: each for name, each in item.items() if name != key}
    else:
        parts = list(item) if isinstance(item, tuple | list) else [item]
        if len(parts) == len(names) + 1 and labels is None:
            labels = parts.pop()
        if len(parts) != len(names):
            raise InputError(
                f"it has {counted(len(parts), 'array')}, but the model takes {', '.join(names)}.",
                f"Give arrays under their names, like {{{names[0]!r}: array}}, "
                "or tuples of the inputs and then the labels.",
            )
        given = dict(zip(names, parts, strict=True))
    inputs = conform(given, specs)
    classes = None if labels is None else as_labels(labels)
    if all(inputs[spec.name].ndim == len(spec.dims) - 1 for spec in specs):
        inputs = {name: array[None] for name, array in inputs.items()}
        classes = None if classes is None else classes[None]
    return Batch(inputs) if classes is None else labelled(inputs, classes)
