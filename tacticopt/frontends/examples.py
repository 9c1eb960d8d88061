"""Reading `inputs` as calls of a module, and finding which of their axes are dynamic.

The first call gives the trace, and all of them the gate.
"""

import inspect
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.records.commands import Sizes
from tacticopt.core.records.tensors import Shape, format_shape
from tacticopt.core.user_code import running
from tacticopt.data.dataset import LABEL_KEYS
from tacticopt.data.shapes.grammar import parse_dims, parse_shapes
from tacticopt.frontends.calls import DynamicAxis, is_tensor, layout_of

EXAMPLE_CURE = (
    "Give inputs=tensor, a tuple of its arguments, a dict of its keyword arguments, "
    "or a list or a DataLoader of those."
)
# Optional arguments that look like class numbers, and are not.
_COUNTS = re.compile(r"(?i)(len|length|size|count|offset|step)s?$")

# A module names no axis, so the usual names stand for their usual places.
_PLACES = {
    r".*batch.*|b|n": 0,
    r"(.*_)?(seq\w*|tokens?|len|length|time|steps?|frames?)": 1,
    r"height|h": -2,
    r"width|w": -1,
}
_SHAPE_OPTIONS = ("opt_shapes", "shapes", "max_shapes", "min_shapes")
# An input's name and one of its axes.
Place = tuple[str, int]


@dataclass(frozen=True)
class Parameters:
    """Those of a module's `forward`."""

    positional: tuple[str, ...]
    required: tuple[str, ...]
    named: tuple[str, ...]
    takes_more: bool = False
    takes_any_keyword: bool = False

    @classmethod
    def of(cls, forward: Any) -> "Parameters":
        if schema := getattr(forward, "schema", None):
            # A TorchScript method, whose first argument is the module.
            own = schema.arguments[1:]
            names = tuple(each.name for each in own)
            return cls(names, tuple(e.name for e in own if not e.has_default_value()), names)
        every = inspect.signature(forward).parameters.values()
        named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return cls(
            tuple(p.name for p in named if p.kind != p.KEYWORD_ONLY),
            tuple(p.name for p in named if p.default is p.empty),
            tuple(p.name for p in named),
            any(p.kind == p.VAR_POSITIONAL for p in every),
            any(p.kind == p.VAR_KEYWORD for p in every),
        )

    def name_at(self, place: int) -> str:
        return self.positional[place] if place < len(self.positional) else f"input_{place}"


@dataclass(frozen=True)
class Example:
    tensors: dict[str, Any]
    # As `Call.layout`.
    layout: str
    labels: Any = None


def example_of(item: Any, parameters: Parameters, may_have_labels: bool = False) -> Example:
    positional, keywords, labels = _split(item, parameters, may_have_labels)
    _check(len(positional), keywords, parameters)
    tensors: dict[str, Any] = {}
    by_place = [layout_of(v, parameters.name_at(at), tensors) for at, v in enumerate(positional)]
    # In the order of the signature, so that the order of a dict changes nothing.
    order = [*(name for name in parameters.named if name in keywords), *sorted(keywords)]
    by_name = {name: layout_of(keywords[name], name, tensors) for name in dict.fromkeys(order)}
    if not tensors:
        raise InputError("The module's example holds no tensor.", EXAMPLE_CURE)
    return Example(tensors, json.dumps([by_place, by_name]), labels)


def read_examples(source: Any, parameters: Parameters) -> tuple[list[Example], Any]:
    """The examples that are at hand, and all of them as `inputs` for the exported model."""
    if source is None or isinstance(source, str | os.PathLike):
        return [], source
    if callable(source) and not isinstance(source, Iterable):
        with running("The function for inputs failed", "It takes no argument."):
            source = source()
    if _is_one_call(source, parameters):
        only = example_of(source, parameters)
        return [only], [_for_model(only, only)]
    if isinstance(source, list | tuple):
        at_hand = [example_of(item, parameters, True) for item in source]
        rest: Iterator[Example] = iter(())
    else:
        rest = (example_of(item, parameters, True) for item in _items(source))
        with running("The inputs failed at their first item", "Mend the code that yields them."):
            first = next(rest, None)
        at_hand = [first] if first else []
    if not at_hand:
        raise InputError("The inputs yield nothing.", EXAMPLE_CURE)
    batches = (_for_model(each, at_hand[0]) for each in chain(at_hand, rest))
    return at_hand, list(batches) if isinstance(source, list | tuple) else batches


def calls_in(source: Any, parameters: Parameters) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """The positional and the keyword arguments of each call, as they are and without labels."""
    if isinstance(source, str | os.PathLike):
        raise InputError("A module's inputs are its arguments, and not a path.", EXAMPLE_CURE)
    if callable(source) and not isinstance(source, Iterable):
        source = source()
    is_one = _is_one_call(source, parameters)
    for item in [source] if is_one else _items(source):
        positional, keywords, _ = _split(item, parameters, not is_one)
        _check(len(positional), keywords, parameters)
        yield list(positional), keywords


def _is_one_call(source: Any, parameters: Parameters) -> bool:
    if isinstance(source, list):
        # A list is of batches, unless the module could not do with one of its items alone.
        return len(source) >= len(parameters.required) > 1 and is_tensor(source[0])
    if isinstance(source, tuple):
        return len(source) < 2 or not all(isinstance(item, Mapping) for item in source)
    return is_tensor(source) or isinstance(source, Mapping)


def _items(source: Any) -> Iterable[Any]:
    if isinstance(source, Iterable):
        return source
    if isinstance(source, Sized) and hasattr(source, "__getitem__"):
        from torch.utils.data import DataLoader

        # A PyTorch Dataset, whose samples lack the batch axis.
        return DataLoader(source)  # type: ignore[no-any-return]
    raise InputError(f"Inputs of type {type(source).__name__} are not examples.", EXAMPLE_CURE)


def _split(
    item: Any, parameters: Parameters, may_have_labels: bool
) -> tuple[Sequence[Any], dict[str, Any], Any]:
    """The positional arguments, the keyword arguments and the labels."""
    if isinstance(item, Mapping):
        key = next((k for k in LABEL_KEYS if k in item and k not in parameters.required), None)
        keywords = {str(name): value for name, value in item.items() if name != key}
        return (), keywords, item[key] if key else None
    parts = list(item) if isinstance(item, list | tuple) else [item]
    if not (may_have_labels and len(parts) > 1 and _ends_with_labels(parts, parameters)):
        return parts, {}, None
    *parts, labels = parts
    is_nested = len(parts) == 1 and not is_tensor(parts[0])
    return *_split(parts[0] if is_nested else parts, parameters, False)[:2], labels


def _ends_with_labels(parts: Sequence[Any], parameters: Parameters) -> bool:
    if len(parts) == 2 and isinstance(parts[0], Mapping):
        return True
    if len(parts) == len(parameters.positional) + 1 and not parameters.takes_more:
        return True
    # A list of class numbers, in a place that the module can do without.
    last = parts[-1]
    are_classes = is_tensor(last) and last.ndim == 1 and "int" in str(last.dtype)
    is_spare = len(parts) > len(parameters.required) or not is_tensor(parts[0])
    return are_classes and is_spare and not _COUNTS.search(parameters.name_at(len(parts) - 1))


def _check(count: int, keywords: Mapping[str, Any], parameters: Parameters) -> None:
    takes = ", ".join(parameters.named) or "no argument"
    if count > len(parameters.positional) and not parameters.takes_more:
        raise InputError(
            f"The example has {count} arguments, but the module's forward takes {takes}.",
            "A tuple is the arguments of one call. For several batches, give a list.",
        )
    for name in keywords:
        if name not in parameters.named and not parameters.takes_any_keyword:
            raise InputError(
                f"The module's forward has no argument {name!r}.", suggest(name, parameters.named)
            )
    given = {*parameters.positional[:count], *keywords}
    if missing := [name for name in parameters.required if name not in given]:
        raise InputError(f"The example lacks the argument {missing[0]!r}.", EXAMPLE_CURE)


def _for_model(example: Example, first: Example) -> Any:
    if example.layout != first.layout:
        raise InputError(
            "The inputs call the module in more than one way, and an engine has only one.",
            "Give each the same arguments, and the same values for those that are not tensors.",
        )
    return example.tensors if example.labels is None else (example.tensors, example.labels)


def stated_shapes(keywords: Mapping[str, Any]) -> list[dict[str, Shape]]:
    """The shapes of every option that gives some, the optimum first."""
    served = [parse_shapes(spec) for spec in _served(keywords) if "=" not in spec]
    return [*(parse_shapes(keywords[option]) for option in _SHAPE_OPTIONS), *served]


def traced_shapes(
    examples: Sequence[Mapping[str, Shape]], keywords: Mapping[str, Any]
) -> dict[str, tuple[Shape, tuple[DynamicAxis, ...]]]:
    """For each input, the shape to trace at and its dynamic axes."""
    first = examples[0]
    sizes = _stated_sizes(first, stated_shapes(keywords))
    names: dict[Place, str] = {}
    for name, (low, best, high) in _dims(keywords).items():
        for place in _places_of(name, (low, best, high), first):
            if names.setdefault(place, name) != name:
                raise InputError(
                    f"The dimensions {names[place]!r} and {name!r} both mean axis {place[1]} of "
                    f"{place[0]!r}.",
                    "Drop one, or give min_shapes, opt_shapes and max_shapes instead.",
                )
            sizes[place] = [best, low, high]
    traced = {}
    for name, shape in first.items():
        at, dynamic_axes = [], []
        for axis in range(len(shape)):
            seen = [each[name][axis] for each in examples if len(each[name]) == len(shape)]
            own = sizes.get((name, axis), seen)
            is_dynamic = (name, axis) in names or len(set(own)) > 1
            # PyTorch takes a size of 0 or 1 for a constant.
            at.append(max(2, own[0]) if is_dynamic else own[0])
            if is_dynamic:
                label = names.get((name, axis)) or _label(name, axis, own, sizes)
                dynamic_axes.append(DynamicAxis(axis, label, min(own), max(own)))
        traced[name] = tuple(at), tuple(dynamic_axes)
    return traced


def _label(name: str, axis: int, own: list[int], sizes: Mapping[Place, list[int]]) -> str:
    leading = [each for (_, at), each in sizes.items() if at == 0 and len(set(each)) > 1]
    return "batch" if axis == 0 and leading[:1] == [own] else f"{name}_{axis}"


def _stated_sizes(
    example: Mapping[str, Shape], stated: Sequence[Mapping[str, Shape]]
) -> dict[Place, list[int]]:
    sizes: dict[Place, list[int]] = {}
    for shapes in stated:
        for pattern, shape in shapes.items():
            matches = [name for name in example if fnmatchcase(name, pattern)]
            if not matches:
                raise InputError(f"The module has no input {pattern!r}.", suggest(pattern, example))
            for name in (each for each in matches if each == pattern or each not in shapes):
                if len(shape) != len(example[name]) or min(shape, default=0) < 0:
                    raise InputError(
                        f"The shape {format_shape(shape)} does not fit the example of {name!r}, "
                        f"which is {format_shape(example[name])}.",
                        "Give as many sizes as the example has, each of 0 or more.",
                    )
                for axis, size in enumerate(shape):
                    sizes.setdefault((name, axis), []).append(size)
    return sizes


def _served(keywords: Mapping[str, Any]) -> list[str]:
    serve = keywords["serve"] or ()
    return [
        re.sub(r"@[^:=]*$", "", each) for each in ([serve] if isinstance(serve, str) else serve)
    ]


def _dims(keywords: Mapping[str, Any]) -> dict[str, Sizes]:
    served: dict[str, Sizes] = {}
    for spec in (each for each in _served(keywords) if "=" in each):
        for name, (low, best, high) in parse_dims(spec).items():
            before = served.get(name, (low, best, high))
            served[name] = min(low, before[0]), before[1], max(high, before[2])
    return served | parse_dims(keywords["dims"] or ())


def _places_of(name: str, sizes: Sizes, example: Mapping[str, Shape]) -> list[Place]:
    """The axis that a name means, in the first input that has it and all that are as long there."""
    place = next((at for usual, at in _PLACES.items() if re.fullmatch(usual, name.lower())), None)
    if place is not None:
        least_rank = place + 1 if place >= 0 else 3
        found = [
            (n, place % len(shape)) for n, shape in example.items() if len(shape) >= least_rank
        ]
        found = [(n, axis) for n, axis in found if example[n][axis] == _size(example, found[0])]
    else:
        every = [(n, axis) for n, shape in example.items() for axis in range(len(shape))]
        found = [each for each in every if _size(example, each) == sizes[1]]
        found = found if len(dict(found)) == len(found) else []
    if not found:
        shapes = ", ".join(f"{n} {format_shape(shape)}" for n, shape in example.items())
        raise InputError(
            f"It is not clear which axis {name!r} is, in the example {shapes}.",
            f"Call it batch, sequence, height or width; or give an example in which that axis "
            f"alone is {sizes[1]}; or give min_shapes, opt_shapes and max_shapes instead.",
        )
    return found


def _size(example: Mapping[str, Shape], place: Place) -> int:
    return example[place[0]][place[1]]
