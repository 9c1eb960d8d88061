"""The manifest: which models a nightly job keeps tuned, and with which options."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.files import StrPath, existing_file, path_from, user_path
from tacticopt.core.hub_names import HubName, is_hub_name, saved_folder
from tacticopt.core.records.options import OPTIONS, Group
from tacticopt.core.text import slug
from tacticopt.data.readers.files import NamedFiles, are_named_files
from tacticopt.nightly import values
from tacticopt.request.resolve import Options
from tacticopt.store.names import check_name
from tacticopt.tuning.budget import Limits
from tacticopt.workers.machines import Machines

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Readers = Mapping[str, Callable[[Any], Any]]

# Each option of a search under its key in a manifest, with the kind that it has there.
_OPTIONS = {
    key: (option, kind)
    for option in OPTIONS
    for key, kind in [option.in_manifest or (option.keyword, option.kind)]
}
_PROMOTION: Readers = {
    "min_gain": values.share,
    "max_slowdown": values.share,
    "max_drift": values.share,
    "allow_made_up_inputs": values.truth,
    "allow_lower_score": values.truth,
}
SHARED_KEYS: Readers = {
    **{key: values.BY_KIND[kind] for key, (_, kind) in _OPTIONS.items()},
    **_PROMOTION,
}
_MODEL_KEYS: Readers = {"path": values.path, "name": values.text, **SHARED_KEYS}
_TOP_KEYS: Readers = {
    "store": values.path,
    "budget": values.BY_KIND["duration"],
    "defaults": values.table,
    "models": values.tables,
}


def _bare(key: str) -> str:
    return "".join(filter(str.isalnum, key.lower()))


# A key may be spelled as its flag, in any case and with any punctuation.
_ALIASES = {_bare(flag): key for key, (option, _) in _OPTIONS.items() for flag in option.flags}
_NEGATIONS = {_bare(flag) for each in OPTIONS for flag in each.flags if flag.startswith("--no-")}


@dataclass(frozen=True)
class ModelConfig:
    """One model of a manifest."""

    name: str
    # A file, a saved model's folder, or `hf:ID`.
    path: Path | str
    options: Options
    limits: Limits
    machines: Machines
    seed: int = 0
    force: bool = False
    timing_cache: Path | None = None
    require_tensorrt: str | None = None
    min_gain: float = 0.03
    max_slowdown: float = 0.05
    allow_made_up_inputs: bool = False
    allow_lower_score: bool = False
    max_drift: float | None = None


@dataclass(frozen=True)
class Manifest:
    path: Path
    configs: tuple[ModelConfig, ...]
    budget_s: float | None


def read_manifest(given: StrPath, overrides: Mapping[str, Any]) -> Manifest:
    """Parse a manifest. `overrides` apply to every model. Paths are relative to the manifest."""
    path = existing_file(given, "manifest")
    top = _read_keys(_parse(path), _TOP_KEYS, {"model": "models"}, path.name)
    defaults = _read_keys(
        top.get("defaults", {}), SHARED_KEYS, _ALIASES, f"{path.name}, [defaults]"
    )
    forced = _read_keys(overrides, SHARED_KEYS, _ALIASES, "The command line")
    if not top.get("models"):
        raise InputError(f"{path.name} lists no models.", 'Add: [[models]]\npath = "model.onnx"')
    configs: dict[str, ModelConfig] = {}
    for number, table in enumerate(top["models"], 1):
        where = f"{path.name}, model {number}"
        own = _read_keys(table, _MODEL_KEYS, {**_ALIASES, "model": "path"}, where)
        try:
            config = _config(defaults | own | forced, path.parent)
        except InputError as error:
            raise InputError(f"{where}: {error.cause}", error.cure) from error
        if configs.setdefault(config.name.lower(), config) is not config:
            raise InputError(
                f"{where}: the name {config.name!r} is taken.", "Give it its own name."
            )
    return Manifest(path, tuple(configs.values()), top.get("budget"))


def store_of(given: StrPath) -> Path | None:
    """The store that a manifest names, whatever else is wrong with it."""
    path = existing_file(given, "manifest")
    try:
        top = _parse(path)
    except InputError:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        try:
            top = tomllib.loads(next(x for x in lines if _bare(x.partition("=")[0]) == "store"))
        except (RecursionError, StopIteration, tomllib.TOMLDecodeError):
            return None
    named = (value for key, value in top.items() if _bare(key) == "store")
    texts = (value.strip() for value in named if isinstance(value, str))
    if not (text := next(filter(None, texts), None)):
        return None
    return path_from(Path(), str(user_path(text, path.parent)))


def _parse(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    try:
        # Windows editors and shells write UTF-16, or UTF-8 with a BOM.
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        # Old Macs end a line with CR alone.
        return tomllib.loads(text := re.sub(r"\r\n?", "\n", text))
    except UnicodeError as error:
        raise InputError(f"{path.name} is not UTF-8 text.", "Save it as UTF-8.") from error
    except RecursionError as error:
        cause = f"{path.name} nests its lists or tables hundreds of levels deep."
        raise InputError(cause, "A manifest needs four at most.") from error
    except tomllib.TOMLDecodeError as error:
        cure = "Put text in quotes, and a path with backslashes in single ones."
        # Quote the line, since its repr reveals a no-break space pasted from a web page.
        place = re.search(r"at line (\d+)", str(error))
        lines = text.split("\n")
        line = f": {lines[int(place[1]) - 1][:200]!r}" if place else ""
        raise InputError(f"{path.name} is not valid TOML: {error}{line}.", cure) from error


def _read_keys(
    table: Mapping[str, Any], readers: Readers, aliases: Mapping[str, str], where: str
) -> dict[str, Any]:
    known = {**{_bare(key): key for key in readers}, **aliases}
    found: dict[str, Any] = {}
    for spelled, value in table.items():
        is_negated, key = _bare(spelled) in _NEGATIONS, known.get(_bare(spelled))
        if key is None:
            is_option = readers is _TOP_KEYS and _bare(spelled) in map(_bare, SHARED_KEYS)
            cure = "Put it under [defaults]." if is_option else suggest(spelled, readers)
            raise InputError(f"{where} has the unknown key {spelled!r}.", cure)
        if key in found:
            raise InputError(f"{where} gives {key!r} twice.", "Drop one.")
        try:
            found[key] = not readers[key](value) if is_negated else readers[key](value)
        except InputError as error:
            raise InputError(f"{where}, {spelled}: {error.cause}", error.cure) from error
    return found


def _config(keys: dict[str, Any], folder: Path) -> ModelConfig:
    def those(group: Group) -> dict[str, Any]:
        return {
            k: keys[k] for k, (each, _) in _OPTIONS.items() if each.group == group and k in keys
        }

    if "path" not in keys:
        raise InputError("it has no path.", 'Add: path = "model.onnx"')
    keys["path"] = (_located if is_hub_name(keys["path"]) else path_from)(folder, keys["path"])
    if is_hub_name(keys.get("preprocess")):
        keys["preprocess"] = _located(folder, keys["preprocess"])
    for key in keys.keys() & _OPTIONS.keys():
        if key == "inputs":
            keys[key] = _inputs(folder, keys[key])
        elif _OPTIONS[key][1] == "path":
            keys[key] = path_from(folder, keys[key])
        elif _OPTIONS[key][1] == "paths":
            keys[key] = [path_from(folder, each) for each in keys[key]]
    return ModelConfig(
        _name(keys),
        keys["path"],
        replace(Options.from_keywords(keys), folder=folder),
        Limits(keys.get("budget"), keys.get("trials"), keys.get("trial_timeout")),
        Machines(**those("machines")),
        **those("search"),
        **{key: keys[key] for key in _PROMOTION if key in keys},
    )


def _located(folder: Path, text: str) -> str:
    """`hf:./saved` starts from the manifest's folder."""
    name = HubName.of(text)
    place = str(path_from(folder, name.place).absolute()) if name.is_folder else name.place
    return str(name._replace(place=place))


def _name(keys: dict[str, Any]) -> str:
    path = keys["path"]
    if is_hub_name(path):
        own = Path(HubName.of(path).place).name
    else:
        own = path.name if saved_folder(path) else path.stem
    name: str = keys.get("name", own)
    try:
        check_name(name)
    except InputError as error:
        example = f'Give it one like: name = "{slug(name).lstrip("_")}"'
        raise InputError(error.cause, f"{error.cure} {example}") from error
    return name


def _inputs(folder: Path, text: str) -> Path | NamedFiles:
    path = path_from(folder, text)
    is_path = os.path.exists(path) or not are_named_files(text)  # noqa: PTH110
    return path if is_path else NamedFiles(text, folder)
