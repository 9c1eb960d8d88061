"""`tacticopt.load`. It needs NumPy, TensorRT and one CUDA driver, and nothing else."""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import tacticopt
from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.matching import match_machine, stored_plan
from tacticopt.backends.protocol import Session
from tacticopt.core.errors import InputError, NoMatchingEntryError, disk_errors
from tacticopt.core.files import StrPath, user_path
from tacticopt.core.records.options import naming_keywords
from tacticopt.core.torn_imports import check_imports
from tacticopt.deploy.engine import Engine
from tacticopt.frontends.objects import Model, check_kind, entries_of, is_path, is_pretrained
from tacticopt.store.lookup import find_entries, search_options
from tacticopt.store.store import Store, store_path

_ARCHIVE = ".zip"


@naming_keywords
def load(
    model_or_name: Model,
    store: StrPath | None = None,
    *,
    backend: str = "auto",
    device: int | None = None,
    cuda: str | None = None,
    plugins: Sequence[StrPath] | None = None,
    build: bool | Mapping[str, Any] = False,
    contexts: int = 1,
) -> Engine:
    """Load the engine that was tuned for this machine, into the current CUDA context.

    Args:
        model_or_name: The model as `search` takes it, an entry's name or folder, or an archive.
        store: The store's folder; by default `TACTICOPT_STORE`, or else `./engines`. Or an
            archive, in which `model_or_name` is a name.
        backend: `auto`, `tensorrt`, `tensorrt-rtx` or `cpu`.
        device: The GPU's number; by default that of the current CUDA context, or else 0.
        cuda: `bindings` or `pycuda`; by default the former if it is installed.
        plugins: Plugin libraries, if they are no longer where the search found them.
        build: Whether to search when the model has no entry that fits. A dict
            also enables the search, and gives the arguments of `tacticopt.search`.
        contexts: How many calls may run at once. The contexts share the weights, and each has
            its own stream, buffers and CUDA graphs.
    """
    check_imports()
    check_kind(model_or_name)
    if isinstance(contexts, bool) or not isinstance(contexts, Integral) or contexts < 1:
        raise InputError(
            f"An engine cannot have {contexts!r} contexts.", "Give a whole number, 1 or more."
        )
    if isinstance(plugins, str | os.PathLike):
        plugins = [plugins]
    paths = None if plugins is None else [os.fspath(plugin) for plugin in plugins]
    choice = BackendChoice(backend, device, cuda)
    if archive := _archive_in(model_or_name, store):
        from tacticopt.deploy.archives import load_archive

        if build is not False:
            raise InputError("No search can add to an archive.", "Leave out `build`.")
        return load_archive(*archive, choice, paths, int(contexts))
    opened = Store(store)
    is_model = not is_path(model_or_name) or is_pretrained(model_or_name)
    may_build = build is not False and (is_model or user_path(model_or_name).is_file())
    # The model alone does not say which part of it is meant.
    is_cut = isinstance(build, Mapping) and (build.get("outputs") or build.get("from_"))
    try:
        if not (may_build and is_cut):
            return _load(model_or_name, opened, choice, paths, int(contexts))
    except NoMatchingEntryError:
        if not may_build:
            raise
    machine = {"backend": backend, "device": device or 0, "cuda": cuda, "plugins": paths or ()}
    options: dict[str, Any] = {**machine, **(build if isinstance(build, Mapping) else {})}
    # Through the package, which imports the search's dependencies only now.
    found = tacticopt.search(model_or_name, **{**options, "store": opened.root})
    return _load(found.entry, opened, choice, paths, int(contexts))


def _archive_in(reference: Model, store: StrPath | None) -> tuple[Path, str | None] | None:
    """The archive that is meant, if one is, and the name in it."""
    text = os.fspath(reference) if is_path(reference) else None
    if text and text.lower().endswith(_ARCHIVE) and user_path(text).is_file():
        return user_path(text).absolute(), None
    place = store_path(store)
    if place.suffix.lower() != _ARCHIVE or place.is_dir():
        return None
    if text is None:
        raise InputError("An archive's engines are found by their names.", "Give a name.")
    return place, text


def _load(
    reference: Model,
    store: Store,
    choice: BackendChoice,
    plugins: list[str] | None,
    contexts: int,
) -> Engine:
    with disk_errors():
        if is_path(reference):
            entries = find_entries(store, reference)
        else:
            entries = entries_of(reference, store)
            reference = entries[0].folder
        entry, runtime = match_machine(entries, choice, lambda: search_options(store, reference))

    def open_session() -> Session:
        with disk_errors():
            entry.verify_engine()
            return runtime.open(stored_plan(entry.folder, entry.record, plugins))

    is_on_cpu = runtime.target.backend == "cpu"
    return Engine(entry, open_session(), contexts, reopen=open_session if is_on_cpu else None)
