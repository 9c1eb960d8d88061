"""Importing a file that registers plugins written in Python."""

import importlib
import sys
from pathlib import Path

from tacticopt.core.errors import InputError
from tacticopt.core.user_code import running


def import_plugin(path: Path) -> None:
    """Import it by its module's name, so that it is not registered again if the caller has it."""
    parts, root = [] if path.stem == "__init__" else [path.stem], path.parent
    while (root / "__init__.py").is_file():
        parts, root = [root.name, *parts], root.parent
    name = ".".join(parts)
    cure = "Check that `python` can import it on this machine, with this TensorRT."
    sys.path.insert(0, str(root))
    try:
        with running(f"The Python plugin {path} cannot be imported", cure):
            importlib.invalidate_caches()
            module = importlib.import_module(name)
    finally:
        sys.path.remove(str(root))
    found = Path(getattr(module, "__file__", None) or root)
    if not (found.is_file() and found.read_bytes() == path.read_bytes()):
        raise InputError(f"Another module is named {name!r} already.", f"Rename {path}.")
