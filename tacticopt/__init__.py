"""Search TensorRT's builder settings, prove the fastest accurate engine, and keep it."""

import os

from tacticopt.core.torn_imports import check_imports as _check_imports
from tacticopt.core.version import __version__

# Not from `typing`: the command cannot handle Ctrl-C until this module has been imported.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from tacticopt.accuracy.comparing import Comparison, compare
    from tacticopt.api import SearchResult, optimize, restore, search, status
    from tacticopt.core.errors import (
        BackendError,
        CorruptEntryError,
        InputError,
        MachineError,
        NoAccurateEngineError,
        NoMatchingEntryError,
        TacticoptError,
    )
    from tacticopt.core.records.progress import Progress
    from tacticopt.deploy.engine import Engine
    from tacticopt.deploy.loading import load

__all__ = [
    "BackendError",
    "Comparison",
    "CorruptEntryError",
    "Engine",
    "InputError",
    "MachineError",
    "NoAccurateEngineError",
    "NoMatchingEntryError",
    "Progress",
    "SearchResult",
    "TacticoptError",
    "__version__",
    "compare",
    "load",
    "optimize",
    "restore",
    "search",
    "status",
]

# ONNX Runtime's telemetry starts a thread at its import, for which a forked child waits for ever
# when it exits.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that a serving host needs none of the search's dependencies.
_HOMES = {
    **{name: "tacticopt.core.errors" for name in __all__ if name.endswith("Error")},
    "Comparison": "tacticopt.accuracy.comparing",
    "compare": "tacticopt.accuracy.comparing",
    "Engine": "tacticopt.deploy.engine",
    "load": "tacticopt.deploy.loading",
    "Progress": "tacticopt.core.records.progress",
    **dict.fromkeys(("SearchResult", "optimize", "restore", "search", "status"), "tacticopt.api"),
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tacticopt' has no attribute {name!r}")
    if not name.endswith("Error"):
        _check_imports()
    from importlib import import_module

    return getattr(import_module(_HOMES[name]), name)
