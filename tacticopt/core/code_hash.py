"""A hash of a user's function and of what it refers to, for the store's key."""

import dis
import hashlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from itertools import pairwise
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
        owner = getattr(value, "__self__", None)
        return [value.__func__, owner, *_attributes([owner], value.__func__)]
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_variables(value)]
    if isinstance(value, ModuleType):
        return [_own_source(getattr(value, "__file__", None))]
    if isinstance(value, type):
        module = sys.modules.get(value.__module__)
        if value.__module__ == "builtins" or is_library(getattr(module, "__file__", "")):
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
    if is_library(function.__code__.co_filename):
        return []
    steps = list(_instructions(function.__code__))
    names, logs = _names(steps), _logs(steps)
    named = [*inspect.getclosurevars(function).nonlocals.items()]
    named += [(name, function.__globals__.get(name)) for name in names]
    values = [value for name, value in named if not (name in logs and isinstance(value, list))]
    if not {"environ", "getenv"}.isdisjoint(names):
        texts = [*(step.argval for step in steps if step.opname == "LOAD_CONST"), *values]
        values += [os.environ.get(text) for text in texts if isinstance(text, str)]
    imported = list(_own_imports(function, steps))
    sources = [_own_source(getattr(module, "__file__", None)) for module in imported]
    return [*values, *sources, *_attributes([*values, *imported], function)]


def _attributes(owners: list[Any], function: Any) -> list[Any]:
    """What a function may reach through the user's modules and objects, as `config.limits`."""
    if not isinstance(function, FunctionType) or is_library(function.__code__.co_filename):
        return []
    steps = list(_instructions(function.__code__))
    logs = _logs(steps)
    names = [name for name in _names(steps) if name not in logs]
    reached = {id(owner): owner for owner in owners}
    pending, known = list(owners), len(reached)
    while pending:
        owner = pending.pop()
        is_foreign = isinstance(owner, ModuleType) and not _is_own_module(owner)
        state = {} if is_foreign or callable(owner) else getattr(owner, "__dict__", {})
        for value in (state[name] for name in names if name in state):
            # An object's plain values and a module's file are in the hash already.
            if id(value) not in reached and not isinstance(value, str | int | float):
                reached[id(value)] = value
                pending.append(value)
    return list(reached.values())[known:]


def _own_imports(function: FunctionType, steps: list[dis.Instruction]) -> Iterator[ModuleType]:
    """Run the function's import statements, except those of libraries."""
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname != "IMPORT_NAME":
            continue
        spec = None if level.argval else PathFinder.find_spec(step.argval.partition(".")[0])
        if level.argval or (spec and _is_own(spec.origin, *spec.submodule_search_locations or ())):
            with suppress(ImportError):
                yield __import__(
                    step.argval, function.__globals__, {}, members.argval, level.argval
                )


def _names(steps: list[dis.Instruction]) -> list[str]:
    return sorted({step.argval for step in steps if step.opcode in dis.hasname})


def _logs(steps: list[dis.Instruction]) -> list[object]:
    """The names that a function appends to. Such a list differs from call to call."""
    appends = (before for before, step in pairwise(steps) if step.argval == "append")
    return [before.argval for before in appends]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _is_own_module(module: ModuleType) -> bool:
    # A package without an __init__.py has a path and no file.
    return _is_own(vars(module).get("__file__"), *vars(module).get("__path__", ()))


def _is_own(*places: str | None) -> bool:
    return any(place and not is_library(place) for place in places)


def _own_source(file: str | None) -> bytes | None:
    with suppress(OSError):
        return Path(file).read_bytes() if file and not is_library(file) else None
    return None


def is_library(file: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return is_installed or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
