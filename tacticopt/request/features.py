"""From the options for builder features, as typed, to `Features`."""

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.files import StrPath, existing_file, path_from
from tacticopt.core.records.formats import FORMATS, LINEAR
from tacticopt.core.records.interface import WORDS, Interface
from tacticopt.core.records.options import OPTIONS
from tacticopt.core.records.request import (
    AMPERE_PLUS,
    SAME_CAPABILITY,
    Features,
    LayerPrecision,
    is_python_plugin,
    preview_key,
)
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.core.text import format_size, parse_percentage, parse_size

Assignments = str | Iterable[str] | Mapping[str, str]

_LAYER_TYPES = ("fp32", "fp16", "bf16")
_LEVELS = {preview_key(level): level for level in (AMPERE_PLUS, SAME_CAPABILITY)}
_LEVELS |= {"ampereplus": AMPERE_PLUS}


def parse_features(
    given: Mapping[str, Any], interface: Interface, plugins: Sequence[Path]
) -> Features:
    switches = {
        option.keyword: bool(given.get(option.keyword))
        for option in OPTIONS
        if (option.group, option.kind) == ("features", "switch")
    }
    budget = _weight_budget(given.get("weight_budget"))
    switches["weight_streaming"] |= budget is not None
    features = Features(
        **switches,
        hardware_compatibility=_level(given.get("hardware_compatibility")),
        weight_budget=budget,
        input_formats=_formats(given.get("input_formats") or (), interface.inputs, "input"),
        output_formats=_formats(given.get("output_formats") or (), interface.outputs, "output"),
        layer_precisions=_layer_precisions(given.get("layer_precisions") or ()),
        dla_core=_dla_core(given.get("dla_core")),
        preview=_preview(given.get("preview") or ""),
    )
    _check_together(features, plugins)
    return features


def find_python_plugins(given: str | Sequence[StrPath], folder: Path) -> list[Path]:
    """The files of these modules or paths. Nothing is imported."""
    names = [given] if isinstance(given, str | os.PathLike) else given
    return [_module_file(os.fspath(name).strip(), folder) for name in names]


def _module_file(name: str, folder: Path) -> Path:
    if is_python_plugin(name):
        return existing_file(path_from(folder, name), "Python plugin")
    places, origin = [str(folder.absolute()), str(Path.cwd()), *sys.path], None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, places) if part.isidentifier() else None
        places = list((spec and spec.submodule_search_locations) or ())
        origin = spec.origin if spec else None
    if not (origin and is_python_plugin(origin)):
        raise InputError(
            f"There is no Python module {name!r} for --python-plugin.",
            "Give a .py file, or a module in the current folder, beside the manifest or on "
            "PYTHONPATH.",
        )
    return Path(origin)


def _check_together(features: Features, plugins: Sequence[Path]) -> None:
    has_dla = features.dla_core is not None
    formats = {*features.input_formats.values(), *features.output_formats.values()}
    has_libraries = not all(is_python_plugin(plugin.name) for plugin in plugins)
    needs = (
        (
            features.exclude_lean_runtime,
            "--exclude-lean-runtime",
            features.version_compatible,
            "--version-compatible",
        ),
        (features.gpu_fallback, "--gpu-fallback", has_dla, "--dla-core"),
        (any(word.startswith("dla") for word in formats), "A DLA format", has_dla, "--dla-core"),
        (features.embed_plugins, "--embed-plugins", has_libraries, "a library as --plugin"),
    )
    for is_asked, option, is_met, other in needs:
        if is_asked and not is_met:
            raise InputError(f"{option} needs {other}.", "Add it, or leave both out.")
    has_bf16 = any(each.precision == "bf16" for each in features.layer_precisions)
    if has_dla and (features.weight_streaming or features.hardware_compatibility or has_bf16):
        raise InputError(
            "A DLA engine can neither stream weights, be hardware-compatible, nor use BF16.",
            "Drop --dla-core, or the other option.",
        )


def _pairs(given: Assignments) -> list[tuple[str, str]]:
    if isinstance(given, Mapping):
        return [(str(name), str(value).strip().lower()) for name, value in given.items()]
    splits = (str(item).rpartition("=") for item in ([given] if isinstance(given, str) else given))
    return [(name.strip(), value.strip().lower()) for name, _, value in splits]


def _formats(given: Assignments, specs: Sequence[TensorSpec], side: str) -> dict[str, str]:
    by_name = {spec.name: spec for spec in specs}
    chosen: dict[str, str] = {}
    # A named tensor's format wins over one for all.
    for name, word in sorted(_pairs(given), key=lambda pair: bool(pair[0])):
        if word not in (LINEAR, *FORMATS):
            raise InputError(f"There is no format {word!r}.", suggest(word, [LINEAR, *FORMATS]))
        if name and name not in by_name:
            raise InputError(f"The model has no {side} {name!r}.", suggest(name, by_name))
        suited = [spec.name for spec in specs if word == LINEAR or _has_channels(spec, word)]
        chosen |= dict.fromkeys([name] if name else suited or by_name, word)
    chosen = {name: word for name, word in sorted(chosen.items()) if word != LINEAR}
    for name, word in chosen.items():
        spec, layout = by_name[name], FORMATS[word]
        if not _has_channels(spec, word):
            raise InputError(
                f"The {side} {name!r} cannot be {word}, which is for float tensors of "
                f"{-layout.axis} or more axes.",
                f"Name another tensor, like --{side}-format NAME={word}, or leave the option out.",
            )
        if spec.dtype not in layout.dtypes:
            others = [other for other, each in FORMATS.items() if spec.dtype in each.dtypes]
            raise InputError(
                f"The {side} {name!r} is {spec.dtype}, which has no format {word}.",
                f"Give --{side}-type {name}={WORDS[layout.dtypes[0]]}, "
                f"or choose from: {', '.join([LINEAR, *others])}.",
            )
    return chosen


def _has_channels(spec: TensorSpec, word: str) -> bool:
    return spec.dtype.startswith("float") and len(spec.dims) >= -FORMATS[word].axis


def _layer_precisions(given: Assignments) -> tuple[LayerPrecision, ...]:
    found = tuple(LayerPrecision(*pair) for pair in _pairs(given))
    for each in found:
        if not each.pattern or each.precision not in _LAYER_TYPES:
            raise InputError(
                f"--layer-precision cannot be {str(each).lstrip('=')!r}.",
                "Write a node's name or a glob, and fp32, fp16 or bf16, like '/head/*=fp32'.",
            )
    return found


def _level(given: str | None) -> str | None:
    if given is None or (key := preview_key(str(given))) == "none":
        return None
    if key not in _LEVELS:
        levels = (AMPERE_PLUS, SAME_CAPABILITY)
        raise InputError(f"There is no hardware compatibility {given!r}.", suggest(key, levels))
    return _LEVELS[key]


def _weight_budget(given: str | int | None) -> str | None:
    if given is None:
        return None
    if not (text := str(given).strip()).endswith("%"):
        size = given if isinstance(given, int) else parse_size(text)
        return format_size(size) if size > 0 else "0%"
    if not 0 <= (share := parse_percentage(text)) <= 1:
        raise InputError(f"--weight-budget cannot be {text}.", "Give 0% to 100%, or a size.")
    return f"{100 * share:g}%"


def _dla_core(given: object) -> int | None:
    if given is not None and (type(given) is not int or given < 0):
        raise InputError(f"There is no DLA core {given!r}.", "They are numbered from 0.")
    return given


def _preview(text: str) -> dict[str, bool]:
    """trtexec's `+one,-other`. A name with no sign is turned on."""
    changes = {}
    for item in filter(None, map(str.strip, text.split(","))):
        if not re.fullmatch(r"[+-]?[A-Za-z]\w*", item):
            raise InputError(
                f"{item!r} does not turn a preview feature on or off.",
                "Write it like --preview=+profileSharing0806.",
            )
        changes[preview_key(item)] = not item.startswith("-")
    return dict(sorted(changes.items()))
