"""Search TensorRT's builder settings, prove the fastest accurate engine, and keep it."""

from importlib import import_module
from typing import TYPE_CHECKING

from tacticopt.core.errors import (
    BackendError,
    CorruptEntryError,
    InputError,
    MachineError,
    NoAccurateEngineError,
    NoMatchingEntryError,
    TacticoptError,
)
from tacticopt.core.version import __version__

if TYPE_CHECKING:
    from tacticopt.accuracy.comparing import Comparison, compare
    from tacticopt.core.progress import Progress
    from tacticopt.deploy.engine import Engine
    from tacticopt.deploy.loading import load
    from tacticopt.tuning.api import SearchResult, search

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
    "search",
]

# Imported on first use, so that a serving host needs none of the search's dependencies.
_HOMES = {
    "Comparison": "tacticopt.accuracy.comparing",
    "compare": "tacticopt.accuracy.comparing",
    "Engine": "tacticopt.deploy.engine",
    "load": "tacticopt.deploy.loading",
    "Progress": "tacticopt.core.progress",
    "SearchResult": "tacticopt.tuning.api",
    "search": "tacticopt.tuning.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tacticopt' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
