"""How a pretrained model is named, as `hf:ID@REVISION` or by its folder, and a folder's files."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tacticopt.core.files import StrPath, path_from, sha256_file
from tacticopt.core.serial import digest

PREFIX = "hf:"
CONFIG_FILE = "config.json"
# Configurations, vocabularies and a model's own code.
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.codes", "*.py")
SAFE_WEIGHTS, PICKLED_WEIGHTS = "model*.safetensors", "pytorch_model*.bin"


class HubName(NamedTuple):
    # A repository's id, or a folder's path.
    place: str
    revision: str = ""

    @classmethod
    def of(cls, text: str) -> "HubName":
        place, _, revision = text.strip().removeprefix(PREFIX).partition("@")
        return cls(place.rstrip("/\\") or place, revision)

    @property
    def is_folder(self) -> bool:
        return re.match(r"[./\\~]|[A-Za-z]:", self.place) is not None

    def __str__(self) -> str:
        return f"{PREFIX}{self.place}{'@' if self.revision else ''}{self.revision}"


def is_hub_name(given: object) -> bool:
    return isinstance(given, str) and given.strip().startswith(PREFIX)


def saved_folder(given: StrPath) -> Path | None:
    """The folder that `given` names, with or without `hf:`, if a model is saved there."""
    text = os.fspath(given)
    if is_hub_name(given) and not HubName.of(text).is_folder:
        return None
    folder = path_from(Path(), text.removeprefix(PREFIX) if is_hub_name(given) else text)
    # os.path, since Path raises on a name that is too long.
    return folder.resolve() if text and os.path.isfile(folder / CONFIG_FILE) else None  # noqa: PTH113


def module_folders(folder: Path) -> list[Path]:
    """Where sentence-transformers keeps its modules, such as 1_Pooling."""
    modules = _json(folder / "modules.json", list)
    return _inside(folder, (each.get("path") for each in modules if isinstance(each, dict)))


def files_in(folder: Path, *patterns: str) -> list[Path]:
    """Those of the model itself, and none of a trainer's checkpoints below it."""
    searches = [folder.glob, *(each.rglob for each in module_folders(folder))]
    found = {path for search in searches for pattern in patterns for path in search(pattern)}
    return sorted(filter(Path.is_file, found))


def named_weights(folder: Path) -> list[Path]:
    """The files that the configuration or an index of shards leads to. They may be missing."""
    stated = _inside(folder, [_json(folder / CONFIG_FILE, dict).get("transformers_weights")])
    if not stated and (folder / "model.safetensors").is_file():
        return []
    named = []
    for path in stated or [folder / "model.safetensors.index.json"]:
        if path.suffix != ".json":
            named.append(path)
        elif isinstance(shards := _json(path, dict).get("weight_map"), dict):
            named += _inside(folder, shards.values())
    return named


def folder_revision(folder: Path, with_weights: bool) -> str:
    """A hash of the content, which stands in for a commit."""
    files = files_in(folder, *SMALL_FILES)
    if with_weights:
        # A model's class may read further safetensors, under names of its own.
        files += files_in(folder, "*.safetensors", PICKLED_WEIGHTS)
        files += filter(os.path.isfile, named_weights(folder))
    names = sorted({path.relative_to(folder).as_posix() for path in files})
    return digest({name: sha256_file(folder / name) for name in names})[:16]


def _inside(folder: Path, names: Iterable[object]) -> list[Path]:
    paths = {Path(name) for name in names if isinstance(name, str)}
    return sorted(folder / p for p in paths if p.parts and not p.anchor and ".." not in p.parts)


def _json(path: Path, kind: type) -> Any:
    """Empty for a damaged file, which is reported when the model is loaded."""
    with suppress(OSError, RecursionError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), kind):
            return content
    return kind()
