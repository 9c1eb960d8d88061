"""`tacticopt.load`. It needs NumPy, TensorRT and one CUDA driver, and nothing else."""

import os
from collections.abc import Sequence

from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.matching import match_machine
from tacticopt.backends.stored import stored_plan
from tacticopt.core.errors import disk_errors
from tacticopt.core.files import StrPath
from tacticopt.deploy.engine import Engine
from tacticopt.store.lookup import find_entries
from tacticopt.store.store import Store


def load(
    model_or_name: StrPath,
    store: StrPath | None = None,
    *,
    backend: str = "auto",
    device: int = 0,
    cuda: str | None = None,
    plugins: Sequence[StrPath] | None = None,
) -> Engine:
    """Load the engine that was tuned for this machine. It never builds one.

    Args:
        model_or_name: The model's path, an entry's name, or an entry's folder.
        store: The store's folder; by default `TACTICOPT_STORE`, or else `./engines`.
        backend: `auto`, `tensorrt`, `tensorrt-rtx` or `cpu`.
        device: The GPU's number, as CUDA counts them.
        cuda: `bindings` or `pycuda`; by default the former if it is installed.
        plugins: Plugin libraries, if they are no longer where the search found them.
    """
    with disk_errors():
        entries = find_entries(Store(store), model_or_name)
        entry, runtime = match_machine(entries, BackendChoice(backend, device, cuda))
        entry.verify_engine()
        paths = None if plugins is None else [os.fspath(plugin) for plugin in plugins]
        return Engine(entry, runtime.open(stored_plan(entry.folder, entry.record, paths)))
