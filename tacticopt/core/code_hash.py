"""A hash of a user's function and of what it refers to, for the store's key."""

import dis
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tacticopt.core.user_code import Function, is_importable, module_name, running


def code_sha256(function: Function, name: str) -> str:
    """The file that `name` imports counts whole. A library's code is left to its version."""
    module = sys.modules.get(module_name(name.rpartition(":")[0])) if is_importable(name) else None
    checksum = hashlib.sha256()
    with running(f"The code of {name} cannot be read", "Give a plain function that calls it."):
        for part in _parts([function, module], {}):
            checksum.update(part)
    return checksum.hexdigest()


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[bytes]:
    """Yield the bytes that identify a value, with no address among them."""
    if isinstance(value, str | bytes | int | float | complex | None | np.generic):
        yield repr(value).encode()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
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
    if isinstance(value, MethodType | staticmethod | classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_variables(value)]
    if isinstance(value, ModuleType):
        return [_own_source(getattr(value, "__file__", None))]
    if isinstance(value, type):
        module = sys.modules.get(value.__module__)
        if value.__module__ == "builtins" or _is_library(getattr(module, "__file__", "")):
            return [value.__name__]
        members = {k: v for k, v in vars(value).items() if callable(v) or not k.startswith("__")}
        return [value.__bases__, members]
    if hasattr(type(value), "detach") and hasattr(type(value), "numpy"):
        return [value.detach().cpu().float().numpy()]
    state = getattr(value, "__dict__", {})
    if not callable(value):
        # Of an object such as a configuration, only the plain values.
        state = {name: item for name, item in state.items() if isinstance(item, str | int | float)}
    return [getattr(value, "__name__", None), type(value), state]


def _variables(function: FunctionType) -> list[Any]:
    """The values that a function reads from outside, and the modules that it imports."""
    if _is_library(function.__code__.co_filename):
        return []
    steps = list(_instructions(function.__code__))
    names = sorted({step.argval for step in steps if step.opcode in dis.hasname})
    values = [*inspect.getclosurevars(function).nonlocals.values()]
    values += map(function.__globals__.get, names)
    imported = (PathFinder.find_spec(step.argval) for step in steps if step.opname == "IMPORT_NAME")
    values += [_own_source(spec.origin) for spec in imported if spec]
    # A list that the function appends to is its log, which differs from call to call.
    return [value for value in values if not ("append" in names and isinstance(value, list))]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _own_source(file: str | None) -> bytes | None:
    with suppress(OSError):
        return Path(file).read_bytes() if file and not _is_library(file) else None
    return None


def _is_library(file: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return is_installed or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
