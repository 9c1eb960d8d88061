"""How a pretrained model is named, as `hf:ID@REVISION` or by its folder, and a folder's files."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from tacticopt.core.files import StrPath, path_from, sha256_file
from tacticopt.core.serial import digest

PREFIX = "hf:"
CONFIG_FILE = "config.json"
# Configurations, vocabularies and a model's own code.
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.codes", "*.py")
SAFE_WEIGHTS, PICKLED_WEIGHTS = "model*.safetensors", "pytorch_model*.bin"
# Where sentence-transformers keeps its modules, such as 1_Pooling.
MODULE_FOLDERS = "[0-9]*_*/"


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


def files_in(folder: Path, *patterns: str) -> list[Path]:
    """Those of the model itself, and none of a trainer's checkpoints below it."""
    globs = (f"{below}{pattern}" for pattern in patterns for below in ("", MODULE_FOLDERS))
    return sorted(path for glob in globs for path in folder.glob(glob) if path.is_file())


def folder_revision(folder: Path, with_weights: bool) -> str:
    """A hash of the content, which stands in for a commit."""
    weights = (SAFE_WEIGHTS, PICKLED_WEIGHTS) if with_weights else ()
    files = files_in(folder, *SMALL_FILES, *weights)
    return digest({path.relative_to(folder).as_posix(): sha256_file(path) for path in files})[:16]
