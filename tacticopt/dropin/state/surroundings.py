"""What the user's code reads besides an object's dict.

That is globals, closures, the environment, slots, and the members of classes and Python modules.
"""

import dis
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from tacticopt.core.user_code import codes_within, is_library, names_in

# The special methods through which an object takes part in a computation.
_ENTRIES = ("__call__", "__getattr__", "__getitem__", "__iter__")
_HIDDEN = ("__", "_abc_")


class Surroundings(Mapping[str, Any]):
    """Variables by their names, each read anew whenever it is asked for."""

    def __init__(self, readers: Mapping[str, Callable[[], Any]]) -> None:
        self._readers = readers

    @classmethod
    def of_slots(cls, owner: Any) -> "Surroundings":
        """What `vars` gives for other objects."""
        kinds = (each for each in type(owner).__mro__ if "__slots__" in vars(each))
        members = (member for each in kinds for member in vars(each).items())
        names = (name for name, each in members if isinstance(each, MemberDescriptorType))
        return cls({name: partial(getattr, owner, name, None) for name in names})

    @classmethod
    def of_function(cls, function: Any) -> "Surroundings":
        if not (own := _own_function(function)):
            return cls({})
        code, known = own.__code__, own.__globals__
        readers: dict[str, Callable[[], Any]] = {
            name: partial(known.get, name) for name in _globals_read(code) if name in known
        }
        for name, cell in zip(code.co_freevars, own.__closure__ or (), strict=True):
            readers[name] = partial(getattr, cell, "cell_contents")
        variables = dict(cls(readers))
        # As in `settings.SCALE`, where `settings` is a Python module or a class.
        for name, owner in variables.items():
            members = cls.of_members(owner)._readers
            readers |= {f"{name}.{e}": members[e] for e in _attributes_read(code) if e in members}
        if not {"environ", "getenv"}.isdisjoint(names_in(code)):
            constants = (each for inner in codes_within(code) for each in inner.co_consts)
            texts = (each for each in (*constants, *variables.values()) if isinstance(each, str))
            readers |= {f"${text}": partial(os.environ.get, text) for text in texts}
        return cls(readers)._without_namespaces()

    @classmethod
    def of_members(cls, owner: Any) -> "Surroundings":
        """All that the user wrote in a Python module, or in a class and its bases."""
        if not isinstance(owner, ModuleType | type):
            return cls({})
        homes = filter(_is_own_owner, owner.__mro__ if isinstance(owner, type) else [owner])
        names = (name for home in homes for name in vars(home))
        written = (name for name in names if name in _ENTRIES or not name.startswith(_HIDDEN))
        return cls({name: partial(_member, owner, name) for name in written})._without_namespaces()

    @classmethod
    def of_class(cls, kind: type, entry: str) -> "Surroundings":
        """The members that the method `entry` may reach. A method for training does not count."""
        readers: dict[str, Callable[[], Any]] = {}
        pending, seen = [entry], {entry}
        while pending:
            name = pending.pop()
            # All of them, since `super()` reaches the ones that are overridden.
            for place, owner in enumerate(kind.__mro__):
                if name not in vars(owner) or not _is_own_owner(owner):
                    continue
                readers[f"{owner.__name__}.{name}" if place else name] = partial(
                    vars(owner).get, name
                )
                if function := _own_function(vars(owner)[name]):
                    named = [e for e in _attributes_read(function.__code__) if e not in seen]
                    pending += named
                    seen.update(named)
        return cls(readers)._without_namespaces()

    def _without_namespaces(self) -> "Surroundings":
        """`torch` and `nn.Linear` are not rebound, and most code reads nothing else."""
        names = (name for name, value in self.items() if not _is_fixed(name, value))
        return Surroundings({name: self._readers[name] for name in names})

    def __getitem__(self, name: str) -> Any:
        # A closure's variable may have no value yet.
        with suppress(ValueError):
            return self._readers[name]()
        return None

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def __copy__(self) -> dict[str, Any]:
        return dict(self)


def _member(owner: ModuleType | type, name: str) -> Any:
    """A class method is bound anew each time, and so would seem to change."""
    value = getattr(owner, name, None)
    return value.__func__ if isinstance(value, MethodType) else value


def _is_fixed(name: str, value: Any) -> bool:
    """A class under another name, as in `ACTIVATION = nn.ReLU`, is a setting."""
    if isinstance(value, type):
        return name.rpartition(".")[2] in (value.__name__, "__class__")
    return isinstance(value, ModuleType | MemberDescriptorType)


def _own_function(value: Any) -> FunctionType | None:
    """The user's function behind a method, a property or a decorator."""
    function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
    if not isinstance(function, FunctionType):
        return None
    function = inspect.unwrap(function)
    is_own = isinstance(function, FunctionType) and _is_own(
        function.__module__, function.__code__.co_filename
    )
    return function if is_own else None


def _is_own_owner(owner: ModuleType | type) -> bool:
    home = owner.__module__ if isinstance(owner, type) else owner.__name__
    # A notebook has no file, and neither has a module that is built into Python.
    file = getattr(sys.modules.get(home), "__file__", None) or ""
    return _is_own(home, file) and bool(file or home not in sys.stdlib_module_names)


@cache
def _is_own(module: str | None, file: str) -> bool:
    return str(module).partition(".")[0] not in ("tacticopt", "torch") and not is_library(file)


@cache
def _globals_read(code: CodeType) -> list[str]:
    steps = (step for inner in codes_within(code) for step in dis.get_instructions(inner))
    return sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})


@cache
def _attributes_read(code: CodeType) -> list[str]:
    return [name for name in names_in(code) if not name.startswith("__")]
