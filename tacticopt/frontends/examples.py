"""Reading `inputs` as calls of a module: the first gives the trace, and all of them the gate."""

import inspect
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import chain
from typing import Any

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.user_code import running
from tacticopt.data.own_labels import LABEL_KEYS
from tacticopt.frontends.calls import is_tensor, layout_of

EXAMPLE_CURE = (
    "Give inputs=tensor, a tuple of its arguments, a dict of its keyword arguments, "
    "or a list or a DataLoader of those."
)
# Optional arguments that look like class numbers, and are not.
_COUNTS = re.compile(r"(?i)(len|length|size|count|offset|step)s?$")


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
