"""Reading `--shapes` (trtexec's grammar) and `--dim`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from operator import index

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Shape

ShapesOption = str | Mapping[str, Sequence[int]] | None
DimsOption = Iterable[str] | Mapping[str, int | Sequence[int]]

_SIZE = r"\s*-?\d{1,18}\s*"
_SHAPE = re.compile(rf"{_SIZE}(?:[xX\u00d7]{_SIZE})*")
# A shape as Polygraphy and NumPy print it.
_LISTED_SHAPE = re.compile(rf"\s*[\[(](?:{_SIZE},)*(?:{_SIZE})?[\])]\s*")
# Each opening quote with its closing one. Word processors curl them.
_QUOTES = {"'": "'", '"': '"', "\u2018": "\u2019", "\u201c": "\u201d"}
_QUOTED = "|".join(f"{opening}[^{closing}]*{closing}" for opening, closing in _QUOTES.items())
# One item: the text up to a comma that is outside quotes and outside a list of sizes.
_ITEM = re.compile(rf"(?:\s*(?:{_QUOTED}))?(?::\s*(?:{_QUOTED}|[\[(][-\d\s,]*[\])])|[^,])*")


class ShapeSyntaxError(InputError):
    """An option is not written in the grammar. Its cure is an example for that option."""


def split_items(text: str) -> list[str]:
    """Split `name:value` items at commas. Windows' shell leaves single quotes around the list."""
    bare = unquote(text)
    text = bare if _QUOTES.keys().isdisjoint(bare) else text
    return [item.strip() for item in _ITEM.findall(text) if item.strip()]


def parse_shapes(option: ShapesOption) -> dict[str, Shape]:
    """`input:1x3x224x224,mask:1x128`. The last colon splits, since names may hold colons."""
    if not isinstance(option, str):
        return {name: _given_shape(name, shape) for name, shape in (option or {}).items()}
    shapes: dict[str, Shape] = {}
    for item in split_items(option):
        quoted, _, sizes = unquote(item).rpartition(":")
        name, shape = unquote(quoted), _shape(unquote(sizes))
        if not name or shape is None:
            raise ShapeSyntaxError(
                f"{item!r} is not an input's name with a shape.",
                "Write it like input:1x3x224x224, with commas between inputs.",
            )
        if name in shapes:
            raise InputError(f"The shape of {name!r} is given twice.", "Drop one.")
        shapes[name] = shape
    return shapes


def _shape(text: str) -> Shape | None:
    if text.lower() == "scalar" or _SHAPE.fullmatch(text) or _LISTED_SHAPE.fullmatch(text):
        return tuple(map(int, re.findall(r"-?\d+", text)))
    return None


def _given_shape(name: str, given: Sequence[int] | str) -> Shape:
    with suppress(TypeError):
        shape = _shape(given.strip()) if isinstance(given, str) else tuple(map(index, given))
        if shape is not None:
            return shape
    raise ShapeSyntaxError(
        f"{given!r} is not a shape for {name!r}.", "Write it like (1, 3, 224, 224)."
    )


def parse_dims(option: DimsOption) -> dict[str, tuple[int, int, int]]:
    """`batch=8` or `batch=1:8:32`, each as minimum, optimum and maximum."""
    if isinstance(option, Mapping):
        items = [
            f"{name}={sizes if not isinstance(sizes, list | tuple) else ':'.join(map(str, sizes))}"
            for name, sizes in option.items()
        ]
    else:
        items = [option] if isinstance(option, str) else list(option)
    dims = {}
    # `batch=8,tokens=128`, though a name such as `Max(1, s0)` may hold a comma too.
    for item in (each for text in items for each in re.findall(r"(?s)([^=]*=[^,]*|.+|^$),?", text)):
        name, _, text = item.rpartition("=")
        sizes = [int(size) if re.fullmatch(_SIZE, size) else -1 for size in text.split(":")]
        if not unquote(name) or len(sizes) not in (1, 3) or min(sizes) < 0:
            raise ShapeSyntaxError(
                f"--dim {item!r} is not a dimension's name with sizes of 0 or more.",
                "Write it like batch=8, or batch=1:8:32 for minimum, optimum and maximum.",
            )
        low, best, high = sizes * 3 if len(sizes) == 1 else sizes
        if not low <= best <= high:
            raise ShapeSyntaxError(
                f"--dim {item} is out of order.", "Write it as NAME=MIN:OPT:MAX."
            )
        dims[unquote(name)] = low, best, high
    return dims


def unquote(text: str) -> str:
    text = text.strip()
    is_quoted = len(text) > 1 and _QUOTES.get(text[0]) == text[-1]
    return text[1:-1] if is_quoted else text
