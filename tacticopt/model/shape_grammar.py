"""Reading `--shapes` (trtexec's grammar) and `--dim`."""

import re
from collections.abc import Iterable, Mapping, Sequence

from tacticopt.core.errors import InputError
from tacticopt.core.tensors import Shape

ShapesOption = str | Mapping[str, Sequence[int]] | None
DimsOption = Iterable[str] | Mapping[str, int | Sequence[int]]

_SHAPE = re.compile(r"\s*-?\d+(?:\s*[xX]\s*-?\d+)*\s*")


def parse_shapes(option: ShapesOption) -> dict[str, Shape]:
    """`input:1x3x224x224,mask:1x128`. The last colon splits, since names may hold colons."""
    if not isinstance(option, str):
        return {name: tuple(map(int, shape)) for name, shape in (option or {}).items()}
    shapes: dict[str, Shape] = {}
    for item in filter(str.strip, option.split(",")):
        name, colon, sizes = _unquote(item).rpartition(":")
        is_scalar = sizes.strip().lower() == "scalar"
        if not colon or not _unquote(name) or not (is_scalar or _SHAPE.fullmatch(sizes)):
            raise InputError(
                f"{item.strip()!r} is not an input's name with a shape.",
                "Write it like input:1x3x224x224, with commas between inputs.",
            )
        if _unquote(name) in shapes:
            raise InputError(f"The shape of {_unquote(name)!r} is given twice.", "Drop one.")
        shapes[_unquote(name)] = () if is_scalar else tuple(map(int, re.split("[xX]", sizes)))
    return shapes


def parse_dims(option: DimsOption) -> dict[str, tuple[int, int, int]]:
    """`batch=8` or `batch=1:8:32`, each as minimum, optimum and maximum."""
    if isinstance(option, Mapping):
        items = [
            f"{name}={sizes if isinstance(sizes, int) else ':'.join(map(str, sizes))}"
            for name, sizes in option.items()
        ]
    else:
        items = [option] if isinstance(option, str) else list(option)
    dims = {}
    for item in items:
        name, _, text = item.rpartition("=")
        sizes = [int(size) if size.strip().isdecimal() else 0 for size in text.split(":")]
        if not _unquote(name) or len(sizes) not in (1, 3) or min(sizes) < 1:
            raise InputError(
                f"--dim {item!r} is not a dimension's name with sizes of 1 or more.",
                "Write it like batch=8, or batch=1:8:32 for minimum, optimum and maximum.",
            )
        low, best, high = sizes * 3 if len(sizes) == 1 else sizes
        if not low <= best <= high:
            raise InputError(f"--dim {item} is out of order.", "Write it as NAME=MIN:OPT:MAX.")
        dims[_unquote(name)] = low, best, high
    return dims


def _unquote(text: str) -> str:
    text = text.strip()
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if is_quoted else text
