"""Exports an entry's engine and cache as plain files with their description, for any runtime."""

import shutil
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from pathlib import Path

from tacticopt.core.errors import InputError
from tacticopt.core.files import replacing, write_atomically
from tacticopt.export.description import describe, description_of, is_description
from tacticopt.store.entry import Entry
from tacticopt.store.originals import originals_of
from tacticopt.store.store import Store

ENGINE_SUFFIXES = (".engine", ".plan", ".trt", ".onnx")
_BLOCK_BYTES = 1 << 20


def export_plain(
    entry: Entry,
    store: Store,
    output: Path,
    force: bool = False,
    given_models: Iterable[Path] = (),
    header: bytes = b"",
    beside: Mapping[Path, bytes] | None = None,
) -> list[Path]:
    """Copy the engine, after `header`, and its cache to a folder or to the engine's own path.

    `beside` are further files that refer to the engine.
    """
    beside = beside or {}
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
        places[cache] = cache_beside(output, cache) if is_file else folder / cache
    originals, engine = originals_of([entry], given_models), places[entry.record.engine_file]
    headers = {engine: header}
    for name, place in places.items():
        originals.check(place, entry.folder / name)
        _check_free(place, force or _holds(place, headers.get(place, b""), entry.folder / name))
    originals.check(description := description_of(engine))
    _check_free(description, force or is_description(description))
    for place, content in beside.items():
        originals.check(place)
        _check_free(place, force or (place.is_file() and place.read_bytes() == content))
    folder.mkdir(parents=True, exist_ok=True)
    for name, place in places.items():
        with replacing(place) as draft, draft.open("wb") as file:
            file.write(headers.get(place, b""))
            with (entry.folder / name).open("rb") as source:
                shutil.copyfileobj(source, file)
    write_atomically(description, describe(entry, store, places, len(header)))
    for place, content in beside.items():
        write_atomically(place, content)
    return sorted([*places.values(), description, *beside])


def cache_beside(engine: Path, cache_file: str) -> Path:
    return engine.with_name(f"{engine.stem}.{cache_file}")


def _check_free(place: Path, may_replace: bool) -> None:
    if place.is_dir():
        raise InputError(f"{place} is a folder.", "Change --output.")
    if place.exists() and not may_replace:
        raise InputError(f"{place} exists.", "Add --force to replace it, or change --output.")


def _holds(place: Path, header: bytes, source: Path) -> bool:
    if not place.is_file():
        return False
    with place.open("rb") as found, source.open("rb") as wanted:
        blocks = chain([header], iter(partial(wanted.read, _BLOCK_BYTES), b""))
        return all(found.read(len(block)) == block for block in blocks) and not found.read(1)
