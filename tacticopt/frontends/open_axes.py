"""Which axes of a module's inputs are open, from the shape options and from the examples."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.records.shape_text import Sizes
from tacticopt.core.records.tensors import Shape, format_shape
from tacticopt.data.shapes.grammar import parse_dims, parse_shapes
from tacticopt.frontends.calls import OpenAxis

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


def stated_shapes(keywords: Mapping[str, Any]) -> list[dict[str, Shape]]:
    """The shapes of every option that gives some, the optimum first."""
    served = [parse_shapes(spec) for spec in _served(keywords) if "=" not in spec]
    return [*(parse_shapes(keywords[option]) for option in _SHAPE_OPTIONS), *served]


def traced_shapes(
    examples: Sequence[Mapping[str, Shape]], keywords: Mapping[str, Any]
) -> dict[str, tuple[Shape, tuple[OpenAxis, ...]]]:
    """For each input, the shape to trace at and its open axes."""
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
        at, open_axes = [], []
        for axis in range(len(shape)):
            seen = [each[name][axis] for each in examples if len(each[name]) == len(shape)]
            own = sizes.get((name, axis), seen)
            is_open = (name, axis) in names or len(set(own)) > 1
            # PyTorch takes a size of 0 or 1 for a constant.
            at.append(max(2, own[0]) if is_open else own[0])
            if is_open:
                label = names.get((name, axis)) or _label(name, axis, own, sizes)
                open_axes.append(OpenAxis(axis, label, min(own), max(own)))
        traced[name] = tuple(at), tuple(open_axes)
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
