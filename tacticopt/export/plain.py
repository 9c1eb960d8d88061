"""Exports an entry's engine and cache as plain files, for any runtime."""

import filecmp
import shutil
from collections.abc import Iterable
from pathlib import Path

from tacticopt.core.errors import InputError
from tacticopt.core.files import replacing
from tacticopt.store.entry import Entry
from tacticopt.store.originals import originals_of

ENGINE_SUFFIXES = (".engine", ".plan", ".trt", ".onnx")


def export_plain(
    entry: Entry, output: Path, force: bool = False, given_models: Iterable[Path] = ()
) -> list[Path]:
    """Copy the engine and its cache to `output`: a folder, or the engine's own path."""
    entry.verify_engine()
    is_file = output.suffix.lower() in ENGINE_SUFFIXES and not output.is_dir()
    folder = output.parent if is_file else output
    if is_file and len(entry.engine_files) > 1:
        raise InputError(
            "This engine finds its weights by a fixed name, so it needs a folder of its own.",
            f"Give --output {output.with_suffix('')}",
        )
    places = {name: folder / name for name in entry.engine_files}
    if is_file:
        places[entry.record.engine_file] = output
    if cache := entry.record.cache_file:
        places[cache] = folder / (f"{output.stem}.{cache}" if is_file else cache)
    originals = originals_of([entry], given_models)
    for name, place in places.items():
        originals.check(place, entry.folder / name)
        if place.is_dir():
            raise InputError(f"{place} is a folder.", "Change --output.")
        if place.exists() and not (force or filecmp.cmp(entry.folder / name, place, False)):
            raise InputError(f"{place} exists.", "Add --force to replace it, or change --output.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, place in places.items():
        with replacing(place) as draft:
            shutil.copyfile(entry.folder / name, draft)
    return sorted(places.values())
