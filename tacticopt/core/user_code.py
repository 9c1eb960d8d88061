"""A user's own functions: importing `module:function`, and hashing the code for the store's key."""

import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tacticopt.core.errors import InputError, TacticoptError
from tacticopt.core.files import path_from

Function = Callable[..., Any]
# In the place of a module, for a function that was given as a Python object.
_CALLABLE = "<callable>"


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
    search_path = sys.path.copy()
    sys.path += [str(each.absolute()) for each in folders]
    cure = "Write module:function or script.py:function, with the module in the current folder, "
    cure += "beside the manifest or on PYTHONPATH."
    try:
        with running(f"{role} {name} cannot be imported", cure):
            importlib.invalidate_caches()
            module = _run_script(script) if script else importlib.import_module(place)
            function: Function = attrgetter(attribute)(module)
    finally:
        sys.path[:] = search_path
    if not callable(function):
        raise InputError(f"{role} {name} is not a function.", "Name a function.")
    return function


@contextmanager
def running(failure: str, cure: str) -> Iterator[None]:
    """Run a user's code. Its prints go to stderr, so that `--json` stays valid."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except TacticoptError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{failure}: {error!r}", cure) from error


def code_sha256(function: Function, name: str) -> str:
    """A hash of the function, of what it refers to, and of the file that `name` imports."""
    checksum = hashlib.sha256()
    for part in _parts(function, {}):
        checksum.update(part)
    module = sys.modules.get(_module_name(name.rpartition(":")[0]))
    if is_importable(name) and (file := getattr(module, "__file__", None)) and Path(file).is_file():
        checksum.update(Path(file).read_bytes())
    return checksum.hexdigest()


def _module_name(place: str) -> str:
    return f"tacticopt_script_{Path(place).stem}" if place.endswith(".py") else place


def _run_script(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_module_name(path.name), path)
    assert spec
    assert spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[bytes]:
    """Yield the bytes that identify a value, with no address or path among them."""
    if isinstance(value, str | bytes | int | float | complex | None | np.generic):
        yield repr(value).encode()
    elif isinstance(value, np.ndarray):
        yield repr((value.dtype, value.shape)).encode() + value.tobytes()
    elif isinstance(value, set | frozenset):
        yield from sorted(b"".join(_parts(item, {})) for item in value)
    elif id(value) not in seen:
        # The value is kept, so that no other takes its id.
        seen[id(value)] = value
        yield type(value).__name__.encode()
        for item in _references(value):
            yield from _parts(item, seen)


def _references(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_variables(value)]
    if isinstance(value, type | ModuleType) or not callable(value):
        return [getattr(value, "__name__", None), _plain_attributes(value)]
    state = getattr(value, "__dict__", None)
    return [getattr(value, "__name__", None), type(value).__call__, state]


def _plain_attributes(value: Any) -> dict[str, Any]:
    """The numbers and texts of an object such as a configuration."""
    own = {} if isinstance(value, type | ModuleType) else getattr(value, "__dict__", {})
    return {name: item for name, item in own.items() if isinstance(item, str | int | float)}


def _variables(function: FunctionType) -> list[Any]:
    """The values that a function reads from outside. A library's are left to its version."""
    if "site-packages" in Path(function.__code__.co_filename).parts:
        return []
    names = sorted(_names_in(function.__code__))
    values = [
        *inspect.getclosurevars(function).nonlocals.values(),
        *map(function.__globals__.get, names),
    ]
    # A list that the function appends to is its log, which differs from call to call.
    return [value for value in values if not ("append" in names and isinstance(value, list))]


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
