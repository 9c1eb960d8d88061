"""Importing the optional libraries for pretrained models, with the command that installs them."""

import importlib
from typing import Any

from tacticopt.core.errors import MachineError

# What pip calls each, with the oldest version that works.
_REQUIREMENTS = {
    "huggingface_hub": "huggingface-hub>=1.3",
    "sentence_transformers": "sentence-transformers>=6",
    "timm": "timm>=1.0.26",
    "tokenizers": "tokenizers>=0.22",
    "torch": "torch>=2.8",
    "transformers": "transformers>=5",
}


def import_extra(module: str) -> Any:
    requirement = _REQUIREMENTS[module]
    try:
        return importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == module
        raise MachineError(
            f"This needs {module}, which "
            + ("is not installed." if is_missing else f"cannot be imported: {error}"),
            f"Run: pip install '{requirement}'. The extra tacticopt[hf] has every such library.",
        ) from error
