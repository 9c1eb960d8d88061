"""What a call does, as JSON: how its result nests, and what it leaves in its arguments.

A value is `["input", N]` or `["given", N]` for one of the call's own tensors or containers,
`["output", N]`, `["constant", VALUE]`, or `["new", CLASS, ITEMS]`. Items are pairs of a key and a
value, which in a changed argument may be `["kept"]`.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tacticopt.dropin.calls import PLAIN, joined
from tacticopt.dropin.containers import (
    CHANGED,
    Items,
    UnsupportedError,
    class_named,
    container_of,
    note_class,
)
from tacticopt.frontends.calls import unique

# From a call's tensors, its containers and the engine's outputs.
Maker = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Any]


class Observer:
    """Made before a call, and asked after it."""

    def __init__(self, tensors: list[Any], containers: list[Any], names: Sequence[str]) -> None:
        self._tensors, self._containers, self._names = tensors, containers, names
        self._before = [dict(_items_of(each)) for each in containers]
        self.outputs: dict[str, Any] = {}

    def effects(self, result: Any) -> str:
        described, changes = self._value(result, ""), []
        paths = {id(self._containers[0]): ""}
        for place, (own, before) in enumerate(zip(self._containers, self._before, strict=True)):
            path = paths.get(id(own), "")
            # A dict of features names its new tensors by their keys alone.
            is_features = own is not self._containers[0] and hasattr(own, "keys") and own is result
            paths |= {id(each): joined(path, key) for key, each in before.items()}
            now = _items_of(own)
            if list(now) == list(before) and all(_is_same(now[k], before[k]) for k in now):
                continue
            kind: type = type(own)
            if not container_of(kind).refill:
                raise UnsupportedError(f"it changes a {kind.__name__} in place")
            items = self._items(now, "" if is_features else CHANGED + path, before)
            changes.append([place, items])
        if not self.outputs:
            raise UnsupportedError("it computes no tensor")
        return json.dumps([described, changes])

    def _value(self, value: Any, path: str) -> list[Any]:
        if type(value) in PLAIN:
            return ["constant", value]
        outputs = list(self.outputs.values())
        for word, known in (
            ("input", self._tensors),
            ("given", self._containers),
            ("output", outputs),
        ):
            for place, each in enumerate(known):
                if each is value:
                    return [word, place]
        if isinstance(value, torch.Tensor):
            taken = {*self._names, *self.outputs}
            self.outputs[unique(path or "output", taken.__contains__)] = value
            return ["output", len(outputs)]
        _check_no_attributes(value)
        is_listed = type(value) in (list, tuple)
        items = self._items(_items_of(value), path or ("output" if is_listed else ""), {})
        return ["new", note_class(type(value)), items]

    def _items(self, items: Items, path: str, before: Items) -> list[Any]:
        if odd := [key for key in items if type(key) not in PLAIN]:
            raise UnsupportedError(f"its result has the key {odd[0]!r}")
        kept = [key for key in items if key in before and _is_same(items[key], before[key])]
        return [
            [key, ["kept"] if key in kept else self._value(each, joined(path, key))]
            for key, each in items.items()
        ]


def _items_of(value: Any) -> Items:
    kind: type = type(value)
    return container_of(kind).items(value)


def _check_no_attributes(value: Any) -> None:
    """A mapping is made again from its items, which would lose what else was set on it."""
    if isinstance(value, Mapping) and hasattr(value, "__dict__"):
        kind: type = type(value)
        made = container_of(kind).make(kind, _items_of(value))
        if lost := sorted(vars(value).keys() - vars(made).keys()):
            raise UnsupportedError(f"its result has the attribute {lost[0]!r} beside its items")


def _is_same(first: Any, second: Any) -> bool:
    is_plain = type(first) is type(second) and type(first) in PLAIN
    return first is second or (is_plain and first == second)


def returns_an_input(effects: str) -> bool:
    return '["input", ' in effects


def maker_of(effects: str) -> Maker:
    """Returns the call's result, and changes its arguments as the module would have."""
    described, changes = json.loads(effects)
    result = _maker(described)
    refills = [
        (place, [(key, None if each == ["kept"] else _maker(each)) for key, each in items])
        for place, items in changes
    ]

    def make(tensors: Sequence[Any], containers: Sequence[Any], outputs: Sequence[Any]) -> Any:
        for place, makers in refills:
            own = containers[place]
            kind: type = type(own)
            read, _, refill = container_of(kind)
            before = read(own)
            assert refill
            refill(own, {k: m(tensors, containers, outputs) if m else before[k] for k, m in makers})
        return result(tensors, containers, outputs)

    return make if refills else result


def _maker(described: list[Any]) -> Maker:
    word, what, *rest = described
    if word == "constant":
        return lambda *_: what
    if word != "new":
        among = ("input", "given", "output").index(word)
        return lambda *sources: sources[among][what]
    kind = class_named(what)
    make, makers = container_of(kind).make, [(key, _maker(each)) for key, each in rest[0]]
    return lambda *sources: make(kind, {key: maker(*sources) for key, maker in makers})
