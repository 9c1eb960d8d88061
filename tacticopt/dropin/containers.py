"""The objects that may hold a call's tensors: how each is read, made, and changed in place.

PyTorch's pytree reads and makes some of them, but cannot change one in place, as a module does to
a cache or to a dict of features. It also takes longer than a call's whole budget.
"""

import sys
from collections import OrderedDict, UserDict
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

Items = Mapping[Any, Any]
SELF_CACHE, CROSS_CACHE = "self", "cross"
# Leads the name of an output that a call leaves in one of its arguments.
CHANGED = "new_"


class UnsupportedError(Exception):
    """Its text says why a call cannot go to an engine."""


class Container(NamedTuple):
    items: Callable[[Any], Items]
    make: Callable[[Any, Items], Any]
    # None for one that cannot be changed.
    refill: Callable[[Any, Items], object] | None = None


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def class_named(name: str) -> type:
    """Only a class that the program has already. A stored name never causes an import."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in path.split("."):
        found = getattr(found, step, None)
    if not isinstance(found := _MET.get(name, found), type):
        raise UnsupportedError(f"it returns a {path}, which this program has not defined")
    return found


def note_class(kind: type) -> str:
    """Its name, which `class_named` then knows even if a function defined it."""
    _MET[name := class_name(kind)] = kind
    return name


def is_from(kind: type, package: str, name: str) -> bool:
    """Whether it is or derives from a library's class, without importing that library."""
    return any(
        each.__name__ == name and each.__module__.startswith(f"{package}.") for each in kind.__mro__
    )


@cache
def container_of(kind: type) -> Container:
    if kind in (dict, OrderedDict):
        return Container(lambda own: own, lambda kind, items: kind(items), _refill)
    if kind in (list, tuple):
        return Container(_numbered, lambda kind, items: kind(items.values()), _refill_list)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return Container(lambda own: own._asdict(), lambda kind, items: kind._make(items.values()))
    if issubclass(kind, UserDict):
        return Container(lambda own: own.data, lambda kind, items: kind(dict(items)), _refill)
    if is_from(kind, "transformers", "ModelOutput"):
        return Container(dict, lambda kind, items: kind(**items))
    if kind.__module__ == "transformers.cache_utils" and kind.__name__ in _CACHES:
        return _CACHES[kind.__name__]
    is_record = is_dataclass(kind) and "__slots__" not in vars(kind) and not issubclass(kind, dict)
    if is_record or kind is SimpleNamespace:
        return Container(vars, _make_record, lambda own, items: _refill(vars(own), items))
    raise UnsupportedError(f"a {kind.__name__} cannot cross to an engine")


def _numbered(sequence: Any) -> Items:
    return dict(enumerate(sequence))


def _refill(own: Any, items: Items) -> None:
    for key in own.keys() - items.keys():
        del own[key]
    own.update(items)


def _refill_list(own: list[Any], items: Items) -> None:
    own[:] = items.values()


def _make_record(kind: Any, items: Items) -> Any:
    made = kind.__new__(kind)
    vars(made).update(items)
    return made


# The caches of transformers that only grow. Their tensors cross as they are, with no copy.


def _layer_items(layer: Any) -> Items:
    return {"keys": layer.keys, "values": layer.values} if layer.is_initialized else {}


def _fill_layer(layer: Any, items: Items) -> Any:
    if items:
        if not layer.is_initialized:
            layer.lazy_initialization(items["keys"], items["values"])
        layer.keys, layer.values = items["keys"], items["values"]
    return layer


def _cache_items(own: Any) -> Items:
    if own.offloading:
        raise UnsupportedError("an offloaded cache cannot cross to an engine")
    return _numbered(own.layers)


def _fill_cache(own: Any, items: Items) -> Any:
    _refill_list(own.layers, items)
    return own


def _pair_items(pair: Any) -> Items:
    caches = {SELF_CACHE: pair.self_attention_cache, CROSS_CACHE: pair.cross_attention_cache}
    return {**caches, "is_updated": pair.is_updated}


def _make_pair(kind: Any, items: Items) -> Any:
    pair = kind(items[SELF_CACHE], items[CROSS_CACHE])
    pair.is_updated = items["is_updated"]
    return pair


_CACHES = {
    "DynamicLayer": Container(_layer_items, lambda k, items: _fill_layer(k(), items), _fill_layer),
    "DynamicCache": Container(_cache_items, lambda k, items: _fill_cache(k(), items), _fill_cache),
    "EncoderDecoderCache": Container(_pair_items, _make_pair),
}
_MET: dict[str, type] = {}
