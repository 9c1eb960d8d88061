"""From `--input-type` and `--output-type` to the types of an engine's inputs and outputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.records.interface import DTYPES, picture_channels
from tacticopt.core.records.request import InputType
from tacticopt.core.records.tensors import (
    ModelInfo,
    ShapeRange,
    TensorSpec,
    accepted_range,
    format_shape,
)
from tacticopt.data.pictures.listing import PREPROCESS_CHOICES
from tacticopt.data.processor import Preprocess

# `TYPE` and `NAME=TYPE` items, or a dict of types by name.
TypesOption = str | Iterable[str] | Mapping[str, str] | None

_EVERY = ("", "*")
_SPELLINGS = {"half": "fp16", "float": "fp32", **{dtype: word for word, dtype in DTYPES.items()}}


@dataclass(frozen=True)
class IoTypes:
    inputs: dict[str, InputType] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    notices: tuple[str, ...] = ()

    @property
    def has_pixels(self) -> bool:
        return any(kind.is_pixels for kind in self.inputs.values())

    def check_channels(self, model: ModelInfo, ranges: dict[str, ShapeRange]) -> None:
        """Channels that a model leaves dynamic were assumed, before all shapes were known."""
        for spec in model.inputs:
            if (kind := self.inputs.get(spec.name)) and kind.is_pixels:
                axis, channels = picture_channels(spec, ranges) or (None, 0)
                if (axis == -3, channels) != (kind.is_transposed, len(kind.factors)):
                    raise InputError(
                        f"To take uint8, input {spec.name!r} ({accepted_range(spec, ranges)}) "
                        "needs a known number of channels, 1 or 3.",
                        "Give its shape with --shapes, or use --input-type fp16.",
                    )


def parse_io_types(
    inputs: TypesOption,
    outputs: TypesOption,
    model: ModelInfo,
    ranges: dict[str, ShapeRange],
    preprocess: Preprocess | None,
    folder: Path,
) -> IoTypes:
    """`ranges` are the shapes that were given so far."""
    notices: list[str] = []
    # Such a tensor is one buffer, so its two ends cannot differ.
    echoed = {spec.name for spec in model.inputs} & {spec.name for spec in model.outputs}
    types = {}
    for spec, word in _chosen("input", inputs, model.inputs, echoed, ranges, notices):
        if word == "uint8":
            types[spec.name] = _as_pixels(spec, model, ranges, preprocess, folder, notices)
        else:
            types[spec.name] = InputType(DTYPES[word])
    narrowed = _chosen("output", outputs, model.outputs, echoed, ranges, notices)
    return IoTypes(types, {spec.name: DTYPES[word] for spec, word in narrowed}, tuple(notices))


def _chosen(
    role: str,
    option: TypesOption,
    specs: Sequence[TensorSpec],
    echoed: set[str],
    ranges: dict[str, ShapeRange],
    notices: list[str],
) -> list[tuple[TensorSpec, str]]:
    """The tensors whose type changes, in the model's order, each with its new type."""
    flag, by_name = f"--{role}-type", {spec.name: spec for spec in specs}

    def obstacle(spec: TensorSpec, word: str) -> str | None:
        if spec.dtype not in ("float16", "float32", "float64"):
            return f"it is {spec.dtype}"
        if spec.name in echoed or spec.holds_shape:
            return "it holds a shape" if spec.holds_shape else "it is both an input and an output"
        if word == "uint8" and not picture_channels(spec, ranges):
            return f"{format_shape(spec.dims)} does not look like pictures of 1 or 3 channels"
        return None

    words: dict[str, str] = {}
    # A name overrides a bare type, and a bare uint8 overrides a bare fp16.
    items = sorted(_items(role, option), key=lambda i: (i[0] not in _EVERY, i[1] == "uint8"))
    for name, word in items:
        if name in _EVERY:
            fitting = [spec.name for spec in specs if not obstacle(spec, word)]
            if word == "uint8":
                fitting = _likeliest_pictures([by_name[each] for each in fitting], ranges)
            words |= dict.fromkeys(fitting, word)
            if fitting or word == "fp32":
                continue
            if word == "uint8" and all(spec.dtype != "uint8" for spec in specs):
                raise InputError(
                    "--input-type uint8 is for pictures, and no input looks like float pictures "
                    "of 1 or 3 channels.",
                    "Use --input-type fp16 instead.",
                )
            notices.append(f"{flag} {word} has no effect: the model has no {role} that it changes.")
        elif name not in by_name:
            raise InputError(f"The model has no {role} {name!r}.", suggest(name, by_name))
        elif by_name[name].dtype == DTYPES[word] or word == "fp32":
            words.pop(name, None)
        elif why := obstacle(by_name[name], word):
            raise InputError(
                f"The {role} {name!r} cannot become {word}: {why}.", f"Leave it out of {flag}."
            )
        else:
            words[name] = word
    pairs = ((spec, words.get(spec.name, "fp32")) for spec in specs)
    return [(spec, word) for spec, word in pairs if word != "fp32" and DTYPES[word] != spec.dtype]


def _likeliest_pictures(specs: list[TensorSpec], ranges: dict[str, ShapeRange]) -> list[str]:
    """No masks. Three axes may be points or any sequence, so they come last."""
    specs = [spec for spec in specs if "mask" not in spec.name.lower()]
    with_axis = [spec for spec in specs if picture_channels(spec, ranges) != (None, 1)]
    batched = [spec for spec in with_axis if len(spec.dims) == 4]
    return [spec.name for spec in batched or with_axis or specs]


def _items(role: str, option: TypesOption) -> list[tuple[str, str]]:
    if isinstance(option, Mapping):
        pairs = [(str(name), str(word)) for name, word in option.items()]
    else:
        texts = option if isinstance(option, Iterable) and not isinstance(option, str) else [option]
        pairs = [str(text).rpartition("=")[::2] for text in texts if text is not None]
    allowed = ("fp16", "uint8", "fp32") if role == "input" else ("fp16", "fp32")
    items: list[tuple[str, str]] = []
    for name, given in pairs:
        word = _SPELLINGS.get(word := given.strip().lower(), word)
        if word not in allowed:
            raise InputError(
                f"There is no {role} type {given!r}.", f"Choose one of {', '.join(allowed)}."
            )
        if name not in _EVERY and dict(items).get(name, word) != word:
            raise InputError(f"The {role} {name!r} is given two types.", "Drop one.")
        items.append((name, word))
    return items


def _as_pixels(
    spec: TensorSpec,
    model: ModelInfo,
    ranges: dict[str, ShapeRange],
    preprocess: Preprocess | None,
    folder: Path,
    notices: list[str],
) -> InputType:
    if preprocess is None:
        raise InputError(
            "With --input-type uint8 the engine scales the pixels, and nothing says how.",
            f"Add --preprocess with one of: {PREPROCESS_CHOICES}.",
        )
    # Imported late, since only pictures need Pillow.
    from tacticopt.data.pictures.preprocessing import scaling_of

    axis, channels = picture_channels(spec, ranges) or (None, 1)
    scaling = scaling_of(preprocess, model.inputs, folder, spec.name, axis, channels)
    if scaling.is_bgr:
        notices.append(f"--preprocess turns RGB into BGR, so give the engine {spec.name!r} in BGR.")
    factors, terms = tuple(scaling.factors.tolist()), tuple(scaling.terms.tolist())
    return InputType("uint8", factors, terms, is_transposed=axis == -3)
