"""Finding the pictures under `--inputs`, and their class folders."""

import os
from collections.abc import Iterator, Set
from dataclasses import dataclass
from pathlib import Path

from tacticopt.core.errors import InputError
from tacticopt.core.units import counted

PREPROCESS_CHOICES = (
    "imagenet (resize, crop the centre, normalize), yolo (letterbox, 0 to 1), "
    "unit (resize, 0 to 1) or module:function"
)
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".avif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm"),
)
# Pictures that Pillow cannot open by itself.
UNREADABLE = (".heic", ".heif", ".cr2", ".cr3", ".nef", ".arw", ".dng", ".dcm", ".exr", ".svg")
# What systems leave in folders, in lower case.
_LITTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class PictureFiles:
    root: Path
    # Relative to the root, with slashes, sorted.
    names: list[str]
    # The root's subfolders, sorted as torchvision's ImageFolder numbers them.
    folders: list[str]
    strays: list[str]

    @classmethod
    def under(cls, path: Path) -> "PictureFiles":
        if not path.is_dir():
            return cls(path.parent, [path.name] if is_picture(path.name) else [], [], [])
        files = sorted(walk(path))
        folders = sorted(each.name for each in _visible(path) if each.is_dir())
        names = list(filter(is_picture, files))
        # An archive often unpacks into one folder, with the classes below that.
        if len(folders) == 1 and names and all(name.count("/") > 1 for name in names):
            return cls.under(path / folders[0])
        return cls(path, names, folders, [name for name in files if not is_picture(name)])

    @property
    def used_folders(self) -> set[str]:
        return {name.partition("/")[0] for name in self.names if "/" in name}

    def stray_notices(self, labels: Path | None) -> list[str]:
        strays = [name for name in self.strays if (self.root / name).absolute() != labels]
        if not strays:
            return []
        # A picture of a format that cannot be read matters more than a note.
        shown = sorted(strays, key=lambda name: not name.lower().endswith(UNREADABLE))[:3]
        return [
            f"Left out of {self.root}, as no pictures that can be read: "
            f"{counted(len(strays), 'file')}, such as {', '.join(shown)}."
        ]


def walk(folder: Path, prefix: str = "", above: Set[Path] = frozenset()) -> Iterator[str]:
    """Follows links, as datasets are often put together from them, but not in a circle."""
    if (real := folder.resolve()) not in above:
        for entry in _visible(folder):
            if entry.is_dir():
                yield from walk(Path(entry.path), f"{prefix}{entry.name}/", above | {real})
            else:
                yield prefix + entry.name


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [e for e in entries if e.name[0] != "." and e.name.lower() not in _LITTER]
    except OSError as error:
        raise InputError(
            f"The folder {folder} cannot be read: {error.strerror}.", "Mend its permissions."
        ) from error


def is_picture(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)
