"""Finding out whether a module reads some of what it holds, or only writes it.

Each such value is swapped for one that takes every write, and fails whatever depends on it.
"""

from collections import deque
from collections.abc import Collection
from typing import Any, NoReturn

import torch

from tacticopt.frontends.state import parts_of

_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or")
_OPERATORS = ("call", "getitem", "setitem", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
_READS = ("bool", "index", "int", "float", "len", "iter", "contains", "hash", "array")


class Unreadable:
    """Whatever is computed from it is unreadable too."""

    # NumPy leaves arithmetic to the methods below.
    __array_ufunc__ = None

    def __getattr__(self, name: str) -> "Unreadable":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if (kwargs or {}).get("out") is not None or (is_in_place and torch.is_tensor(args[0])):
            _read()
        return cls()


def _absorb(self: Unreadable, *_: Any, **__: Any) -> Unreadable:
    return self


def _read(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("the value is read")


for _name in (*_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC), *_OPERATORS):
    setattr(Unreadable, f"__{_name}__", _absorb)
for _name in _READS:
    setattr(Unreadable, f"__{_name}__", _read)


def make_unreadable(module: Any, paths: Collection[str]) -> bool:
    """Swap the values at these paths, or the lists that hold them. False if one is out of reach."""
    left = set(paths)
    for place, holder in list(parts_of(module)):
        for key, value in holder.items() if isinstance(holder, dict) else ():
            own = {path := f"{place.rpartition('[')[0]}.{key}".lstrip(".")}
            if isinstance(value, list | tuple | deque | set):
                own = {each for each in left if each.startswith(f"{path}.")}
            if own & left:
                holder[key] = Unreadable()
                left -= own
    return not left
