"""A user's own functions: importing `module:function`, and running them."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from tacticopt.core.errors import InputError, TacticoptError
from tacticopt.core.files import path_from

Function = Callable[..., Any]
# In the place of a module, for a function that was given as a Python object.
_CALLABLE = "<callable>"
# The folders of the functions imported so far, the latest first. Their code may import from there.
_folders: list[str] = []
# What each module's file held when it was last imported here.
_sources: dict[Path, bytes] = {}


def name_of(function: Function) -> str:
    return f"{_CALLABLE}:{getattr(function, '__name__', type(function).__name__)}"


def is_importable(name: str) -> bool:
    return not name.startswith(_CALLABLE)


def is_function_name(text: str) -> bool:
    return re.fullmatch(r"(.+\.py|\w+(\.\w+)*):[^\W\d]\w*", text) is not None


def import_function(name: str, role: str, folder: Path = Path()) -> Function:
    """Import `module:function` or `script.py:function`, looking in `folder` too."""
    place, _, attribute = name.rpartition(":")
    script = path_from(folder, place) if place.endswith(".py") else None
    # The installed command, unlike `python -m`, does not look in the current folder.
    folders = [script.parent] if script else [folder, Path()]
    _folders[:] = dict.fromkeys([*(str(each.absolute()) for each in folders), *_folders])
    cure = "Write module:function or script.py:function, with the module in the current folder, "
    cure += "beside the manifest or on PYTHONPATH."
    with running(f"{role} {name} cannot be imported", cure):
        importlib.invalidate_caches()
        module = _run_script(script) if script else _import_current(place)
        function: Function = attrgetter(attribute)(module)
    if not callable(function):
        raise InputError(f"{role} {name} is not a function.", "Name a function.")
    return function


@contextmanager
def running(failure: str, cure: str) -> Iterator[None]:
    """Run a user's code. Its prints go to stderr, so that `--json` stays valid."""
    # In front, as a script's own folder is, so that no other module of the same name wins.
    sys.path[:0] = added = list(_folders)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except TacticoptError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{failure}: {error!r}", cure) from error
    finally:
        for folder in added:
            with suppress(ValueError):
                sys.path.remove(folder)


def module_name(place: str) -> str:
    return f"tacticopt_script_{Path(place).stem}" if place.endswith(".py") else place


def _import_current(name: str) -> ModuleType:
    """Reload a module that was edited since its last use, as happens beside a notebook."""
    module = importlib.import_module(name)
    if name != "__main__" and (file := Path(getattr(module, "__file__", None) or "")).is_file():
        source = file.read_bytes()
        if _sources.get(file, source) != source:
            module = importlib.reload(module)
        _sources[file] = source
    return module


def _run_script(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(module_name(path.name), path)
    assert spec
    assert spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
