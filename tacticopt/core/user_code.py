"""A user's own functions: importing `module:function`, running them, and hashing them for a key."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import linecache
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from enum import Enum, EnumMeta
from functools import lru_cache, partial
from importlib.machinery import PathFinder
from operator import attrgetter
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tacticopt.core.errors import InputError, TacticoptError
from tacticopt.core.files import path_from

Function = Callable[..., Any]
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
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
        if file.suffix == ".py" and _sources.get(file, source) != source:
            _execute(module, file)
        _sources[file] = source
    return module


def _run_script(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(module_name(path.name), path)
    assert spec
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    _execute(module, path.absolute())
    return module


def _execute(module: ModuleType, path: Path) -> None:
    """Not from cached bytecode, which misses an edit that keeps a file's size and its second."""
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))


# A hash of a user's function and of what it refers to, for the store's key. Code counts by its
# source text, so every version of Python gives the same hash.


def code_sha256(function: Function, name: str) -> str:
    """The file that `name` imports counts whole. A library's code that it calls counts by name."""
    module = sys.modules.get(module_name(name.rpartition(":")[0])) if is_importable(name) else None
    checksum = hashlib.sha256()
    with running(f"The code of {name} cannot be read", "Give a plain function that calls it."):
        # The function itself may be in a package that the user has installed.
        code = getattr(inspect.unwrap(function), "__code__", None)
        for part in _parts([function, code, module], {}):
            checksum.update(part)
    return checksum.hexdigest()


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[bytes]:
    """Yield the bytes that identify a value, with no address among them."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield repr((value.dtype.str, value.shape)).encode() + value.tobytes()
    elif isinstance(value, str | bytes | int | float | complex | None):
        yield repr(value).encode()
    elif isinstance(value, set | frozenset):
        yield from sorted(b"".join(_parts(item, {})) for item in value)
    elif isinstance(value, tuple):
        # Never as seen before: which equal tuples are one object is the compiler's choice.
        yield f"tuple of {len(value)}".encode()
        for item in value:
            yield from _parts(item, seen)
    elif id(value) not in seen:
        # The value is kept, so that no other takes its id.
        seen[id(value)] = value
        yield b"type" if isinstance(value, type) else type(value).__name__.encode()
        for item in _references(value):
            yield from _parts(item, seen)


def _references(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, CodeType):
        # Only code that has no source, as at Python's prompt, is left to its bytecode.
        return [_definition(value)[0] or (value.co_code, value.co_consts, value.co_names)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType | staticmethod | classmethod):
        owner = getattr(value, "__self__", None)
        return [value.__func__, owner, *_attributes([owner], value.__func__)]
    if isinstance(value, FunctionType):
        if is_library(value.__code__.co_filename):
            return [value.__qualname__, getattr(value, "__wrapped__", None)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_variables(value)]
    if isinstance(value, ModuleType):
        return [_own_source(getattr(value, "__file__", None))]
    if isinstance(value, Enum):
        return [value.name, value.value]
    if isinstance(value, type):
        return _class_parts(value)
    if hasattr(type(value), "detach") and hasattr(type(value), "numpy"):
        return [value.detach().cpu().float().numpy()]
    state = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("__")}
    if callable(value):
        wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
        return [getattr(value, "__name__", None), type(value), state, wrapped]
    # Of an object such as a configuration, only the plain values.
    return [type(value), {k: v for k, v in state.items() if isinstance(v, str | int | float)}]


def _class_parts(kind: type) -> list[Any]:
    """What the user wrote in a class. What Python adds to one differs between its versions."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", "")
    if is_library(file) or (not file and kind.__module__ in sys.stdlib_module_names):
        return [kind.__name__]
    if isinstance(kind, EnumMeta):
        return [kind.__members__]

    def is_written(name: str, member: Any) -> bool:
        function = inspect.unwrap(getattr(member, "__func__", member))
        if not isinstance(function, FunctionType):
            return not name.startswith("__")
        place = function.__code__.co_filename
        return not (name.startswith("_") and (is_library(place) or (file and place == "<string>")))

    factories = [
        each.default_factory for each in vars(kind).get("__dataclass_fields__", {}).values()
    ]
    return [kind.__bases__, factories, {k: v for k, v in vars(kind).items() if is_written(k, v)}]


def _definition(code: CodeType) -> tuple[str, list[ast.AST]]:
    """The text of a function and its syntax nodes. Both are empty if no file has that code."""
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename))
    on_line, segments, nodes = _functions_at(text, code.co_firstlineno)
    # Several lambdas may share a line, and the file may have been edited since it was imported.
    if code not in (namesakes := [each for each in on_line if each.co_name == code.co_name]):
        return "", []
    return f"{namesakes.index(code)} {segments}" if segments else "", nodes


@lru_cache(maxsize=1024)
def _functions_at(text: str, line: int) -> tuple[list[CodeType], list[str | None], list[ast.AST]]:
    """The code, the text and the syntax nodes of those that begin on this line."""
    functions, codes = _compiled(text)
    own = [n for n in functions if [*getattr(n, "decorator_list", ()), n][0].lineno == line]
    return (
        [each for each in codes if each.co_firstlineno == line],
        [ast.get_source_segment(text, node) for node in own],
        [inner for node in own for inner in ast.walk(node)],
    )


@lru_cache(maxsize=64)
def _compiled(text: str) -> tuple[list[_Definition], list[CodeType]]:
    """The syntax of a file's functions, and their code."""
    with suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(text)
        functions = [node for node in ast.walk(tree) if isinstance(node, _Definition)]
        return functions, list(codes_within(compile(tree, "", "exec", dont_inherit=True)))
    return [], []


def codes_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from codes_within(inner)


def _variables(function: FunctionType) -> list[Any]:
    """The values that a function reads from outside, and the modules that it imports."""
    code = function.__code__
    names, (_, nodes) = names_in(code), _definition(code)
    named = sorted(inspect.getclosurevars(function).nonlocals.items())
    named += [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    logs = _logs(nodes)
    values = [value for name, value in named if not (name in logs and isinstance(value, list))]
    if not {"environ", "getenv"}.isdisjoint(names):
        texts = [*(each for inner in codes_within(code) for each in inner.co_consts), *values]
        values.append({(t, os.environ[t]) for t in texts if isinstance(t, str) and t in os.environ})
    imported = list(_own_imports(function, nodes))
    files = [getattr(module, "__file__", None) for module in imported]
    if not nodes:
        # Without the text, any name may be that of an import.
        files = [spec.origin for spec in map(PathFinder.find_spec, names) if spec]
    return [*values, *map(_own_source, files), *_attributes([*values, *imported], function)]


def _attributes(owners: list[Any], function: Any) -> list[Any]:
    """What a function may reach through the user's modules and objects, as `config.limits`."""
    if not isinstance(function, FunctionType) or is_library(function.__code__.co_filename):
        return []
    logs = _logs(_definition(function.__code__)[1])
    names = [name for name in names_in(function.__code__) if name not in logs]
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


def _own_imports(function: FunctionType, nodes: list[ast.AST]) -> Iterator[ModuleType]:
    """Run the function's import statements, except those of libraries."""
    imports: list[tuple[str, list[str], int]] = []
    for node in nodes:
        if isinstance(node, ast.Import):
            imports += [(alias.name, [], 0) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports.append((node.module or "", [alias.name for alias in node.names], node.level))
    for name, members, level in imports:
        spec = None if level else PathFinder.find_spec(name.partition(".")[0])
        if level or (spec and _is_own(spec.origin, *spec.submodule_search_locations or ())):
            with suppress(ImportError):
                yield __import__(name, function.__globals__, {}, members, level)


def names_in(code: CodeType) -> list[str]:
    return sorted({name for inner in codes_within(code) for name in inner.co_names})


def _logs(nodes: list[ast.AST]) -> set[str]:
    """The names that a function appends to. Such a list differs from call to call."""
    lists = (n.value for n in nodes if isinstance(n, ast.Attribute) and n.attr == "append")
    return {ast.unparse(each).rpartition(".")[2] for each in lists}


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
    import sysconfig

    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    is_standard = file.startswith("<frozen ") or Path(file).is_relative_to(
        sysconfig.get_path("stdlib")
    )
    return is_installed or is_standard
