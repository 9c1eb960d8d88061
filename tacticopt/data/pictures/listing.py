"""Finding the pictures under `--inputs`, and their class folders."""

import os
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path

from tacticopt.core.errors import InputError
from tacticopt.core.text import counted

PREPROCESS_CHOICES = (
    "imagenet (resize, crop the centre, normalize), yolo (letterbox, 0 to 1), "
    "unit (resize, 0 to 1), hf:ID (that model's own) or module:function"
)
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".avif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm"),
)
# Pictures that Pillow cannot open by itself.
UNREADABLE = (
    *(".heic", ".heif", ".hif", ".jxl", ".dcm", ".dicom", ".exr", ".hdr", ".svg", ".raw", ".dng"),
    *(".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw"),
)
LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
YAML_SUFFIXES = (".yaml", ".yml")
# What systems leave in folders, in lower case.
_LITTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class PictureFiles:
    root: Path
    # Relative to the root, with slashes. A folder's are sorted, and a list's keep their order.
    names: list[str]
    # The root's subfolders, sorted as torchvision's ImageFolder numbers them.
    folders: list[str]
    strays: list[str]
    is_listed: bool = False
    notices: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, paths: Sequence[Path], strays: list[str]) -> "PictureFiles":
        """From absolute paths. Their folders are no classes, as a list may hold only some."""
        root = Path(os.path.commonpath(list({path.parent for path in paths})))
        files = cls(root, [], [], strays, is_listed=True)
        files.names.extend(dict.fromkeys(map(files.name_of, paths)))
        return files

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

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def check_mostly_readable(self) -> None:
        """A raw or HEIC file with a converted copy is not missed."""
        others = [name for name in self.strays if name.lower().endswith(UNREADABLE)]
        stems = {Path(name).name.partition(".")[0] for name in self.names} if others else ()
        lost = [name for name in others if Path(name).name.partition(".")[0] not in stems]
        if len(lost) > len(self.names):
            raise InputError(
                f"{self.root} holds pictures that Pillow cannot read, such as {lost[0]}: "
                f"{len(lost)} of {len(lost) + len(self.names)}.",
                "Convert them to JPEG or PNG, or move them away.",
            )

    def stray_notices(self, labels: Path | None) -> list[str]:
        strays = [name for name in self.strays if (self.root / name).absolute() != labels]
        if not strays:
            return []
        # A picture of a format that cannot be read matters more than a note.
        shown = sorted(strays, key=lambda name: not name.lower().endswith(UNREADABLE))[:3]
        return [
            f"Left out of {self.root}, as no pictures that can be read: "
            f"{counted(len(strays), 'file')}, such as {', '.join(shown)}."
            + " To judge by its labels, give data.yaml as --inputs."
            * ("data.yaml" in strays)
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


def absolute(path: Path) -> Path:
    """Links stay unresolved, since labels lie beside a picture's link and not its target."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def is_picture(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)
