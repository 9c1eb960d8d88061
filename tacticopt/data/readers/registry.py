"""The readers that turn `--inputs` into a dataset, and the one for a Python caller's own arrays."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from tacticopt.core.arrays.checks import conform
from tacticopt.core.errors import InputError
from tacticopt.core.files import StrPath
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.dataset import ArrayDataset, Batch, Inputs, label_key
from tacticopt.data.pictures.reader import read_pictures
from tacticopt.data.readers.files import NamedFiles, read_named_files, read_path
from tacticopt.data.readers.iterables import as_loader, read_iterable
from tacticopt.data.reading import Reading
from tacticopt.data.texts.reader import read_texts

InputsOption = (
    Inputs | StrPath | NamedFiles | Mapping[str, ArrayLike] | Iterable[Any] | Callable[[], Any]
)
# Takes the option and the model's inputs. Returns None to pass the option on to the next reader.
Reader = Callable[[object, Sequence[TensorSpec], Reading], Inputs | None]


def read_arrays(source: object, specs: Sequence[TensorSpec], reading: Reading) -> Inputs | None:
    sets = [source] if isinstance(source, Mapping) else source
    if isinstance(sets, str) or not isinstance(sets, Sequence):
        return None
    if not sets:
        raise InputError("The list of input sets is empty.", "Give at least one, or None.")
    if not all(isinstance(arrays, Mapping) and not label_key(arrays, specs) for arrays in sets):
        return None
    batches = [Batch(conform(arrays, specs)) for arrays in sets]
    return ArrayDataset(lambda: batches, specs)


READERS: tuple[Reader, ...] = (
    read_texts,
    read_arrays,
    read_pictures,
    read_path,
    read_named_files,
    read_iterable,
)


def open_dataset(
    source: InputsOption, specs: Sequence[TensorSpec], reading: Reading | None = None
) -> Inputs:
    reading = reading or Reading()
    found = _read(source, specs, reading)
    if not isinstance(found, ArrayDataset):
        return found
    reading.refuse_preprocess()
    if reading.labels is None:
        return found
    from tacticopt.data.labels import read_label_file, with_labels
    from tacticopt.data.sample_dataset import SpooledDataset

    file = read_label_file(reading.labels)
    # Ids need no processor, which this machine may be unable to read.
    if file.has_names:
        file = replace(file, classes=reading.classes)
    batches, notices = with_labels(found, file)
    return SpooledDataset(batches, specs, [*found.notices, *notices])


def _read(source: object, specs: Sequence[TensorSpec], reading: Reading) -> Inputs:
    if isinstance(source, NamedFiles):
        source = as_loader(source.text, specs, source.folder) or source
    elif isinstance(source, str | os.PathLike):
        source = as_loader(os.fspath(source), specs, reading.folder) or source
    for reader in READERS:
        if (found := reader(source, specs, reading)) is not None:
            return found
    if isinstance(source, str | os.PathLike):
        raise InputError(f"--inputs {os.fspath(source)} does not exist.", "Check the path.")
    raise InputError(
        "The inputs are neither a path nor arrays under their names.",
        f"Give them like {{{specs[0].name!r}: array}}, or a list or a generator of such dicts.",
    )
