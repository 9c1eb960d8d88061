"""Find installed packages, and the data that they ship, without importing them."""

from collections.abc import Iterable
from importlib import metadata
from pathlib import Path


def missing(packages: Iterable[str]) -> list[str]:
    return sorted({package for package in packages if not _is_installed(package)})


def shipped_file(package: str, path: str) -> Path:
    distribution = metadata.distribution(package)
    file = Path(str(distribution.locate_file(path)))
    if not file.is_file():
        raise FileNotFoundError(f"{package} {distribution.version} does not ship {path}.")
    return file


def _is_installed(package: str) -> bool:
    try:
        metadata.distribution(package)
    except metadata.PackageNotFoundError:
        return False
    return True
