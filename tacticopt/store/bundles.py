"""Bundles: the engines that stand in for one PyTorch module, stored and named as one.

Each engine is an ordinary entry. A bundle is one file that points to them and is never changed, so
a name moves from one whole set of engines to another in a single step.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tacticopt.core.errors import (
    CorruptEntryError,
    InputError,
    NoMatchingEntryError,
    TacticoptError,
)
from tacticopt.core.records.request import Target
from tacticopt.core.records.tensors import Shape
from tacticopt.core.serial import digest
from tacticopt.core.text import slug
from tacticopt.store.documents import read_document, write_document
from tacticopt.store.entry import RECORD_FILE, Entry, target_tag
from tacticopt.store.names import NAMES_FOLDER, Names
from tacticopt.store.store import Store

BUNDLES_FOLDER = "bundles"
_DIGITS = 12
_PLAIN = re.compile(r"\w[\w.-]*")


@dataclass(frozen=True)
class Place:
    """An axis of a call's tensor, which is longer than its dimension by `offset`."""

    tensor: int
    axis: int
    offset: int = 0


@dataclass(frozen=True)
class Span:
    """A dimension of a module's calls, and the sizes that its engine takes."""

    name: str
    low: int
    best: int
    high: int
    places: tuple[Place, ...]
    # The largest size that the module treats like those, so that a batch may be cut into pieces.
    most: int = 0


@dataclass(frozen=True)
class Output:
    name: str
    # As PyTorch names them.
    dtype: str
    device: str
    # Its axes from the outermost in memory, unless that is their own order.
    order: tuple[int, ...] = ()


@dataclass(frozen=True)
class Part:
    """One engine, and the calls of one submodule that it answers."""

    role: str
    # The submodule's path, which is empty for the whole.
    module: str
    key: str
    generation: str
    # A hash of how the arguments nest, of their constants, and of their tensors' types.
    signature: str
    inputs: tuple[str, ...]
    # Of each input, where no span says otherwise.
    shapes: tuple[Shape, ...]
    spans: tuple[Span, ...]
    outputs: tuple[Output, ...]
    # As JSON: how the result nests, and what the call leaves in its arguments.
    effects: str
    # Whether it was judged on a decoder's calls that came without positions.
    adds_positions: bool = False
    eager_ms: float = 0.0
    engine_ms: float = 0.0

    @property
    def folder(self) -> str:
        return f"{self.key}/{self.generation}"


@dataclass(frozen=True)
class Left:
    """Calls that stay in PyTorch."""

    role: str
    reason: str
    line: str = ""


@dataclass(frozen=True)
class Bundle:
    model: str
    # A hash of the module, of the kinds and sizes of its calls, and of the options.
    key: str
    # Hashes of the module's `weights`, `attributes` and `code`.
    state: dict[str, str]
    target: Target
    created: str
    parts: tuple[Part, ...]
    left: tuple[Left, ...] = ()
    # The gate's verdict on the whole, and on the tokens that `generate` gave.
    accuracy: str = ""
    tokens: str = ""

    @property
    def id(self) -> str:
        return f"{slug(self.model)}-{slug(self.key[:_DIGITS])}-{digest(self)[:_DIGITS]}"

    def moved(self, folders: Mapping[str, Path]) -> "Bundle":
        """For entries that lie in other folders now."""
        places = (folders[part.folder] for part in self.parts)
        parts = zip(self.parts, places, strict=True)
        return replace(
            self, parts=tuple(replace(p, key=f.parent.name, generation=f.name) for p, f in parts)
        )


@dataclass(frozen=True)
class _History:
    # The ids of a name's bundles on one target, the oldest first. The name points to the last.
    bundles: tuple[str, ...]


class Bundles:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.root = store.root / BUNDLES_FOLDER

    def all(self) -> dict[str, Bundle]:
        """By their ids. A damaged one fails only the lookups that ask for it."""
        found = {}
        for path in sorted(self.root.glob("*.json")):
            with suppress(CorruptEntryError):
                found[path.stem] = self._read(path.stem)
        return found

    def find(self, key: str, target: Target, name: str | None = None) -> Bundle | None:
        """The newest with all its engines, unless the name was rolled back to an older one."""
        found = sorted(self.all().values(), key=lambda each: each.created)
        with suppress(CorruptEntryError):
            found += self.named(name or "")
        fitting = (each for each in reversed(found) if (each.key, each.target) == (key, target))
        return next(filter(self.is_whole, fitting), None)

    def add(self, bundle: Bundle) -> Path:
        self.root.mkdir(parents=True, exist_ok=True)
        write_document(path := self.root / f"{bundle.id}.json", bundle)
        return path

    def is_whole(self, bundle: Bundle) -> bool:
        return all((folder / RECORD_FILE).exists() for folder in self.folders(bundle))

    def folders(self, bundle: Bundle) -> list[Path]:
        return [self._store.root / part.folder for part in bundle.parts]

    def entries(self, bundle: Bundle) -> list[Entry]:
        return list(map(Entry.read, self.folders(bundle)))

    def names(self) -> list[str]:
        return sorted({path.parent.name for path in self._histories("*")})

    def names_by_id(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for path in self._histories("*"):
            with suppress(CorruptEntryError):
                names.setdefault(_ids(path)[-1], []).append(path.parent.name)
        return names

    def named(self, name: str) -> list[Bundle]:
        """What a name stands for on each target."""
        paths = self._histories(name) if _PLAIN.fullmatch(name) else []
        return [self._read(_ids(path)[-1]) for path in paths]

    def referred_to(self, reference: str) -> list[Bundle]:
        """By a name or an id."""
        is_id = _PLAIN.fullmatch(reference) and (self.root / f"{reference}.json").is_file()
        return self.named(reference) or ([self._read(reference)] if is_id else [])

    def check_free(self, name: str, for_bundle: bool) -> None:
        if name in (Names(self._store).all() if for_bundle else self.names()):
            holder = "one engine, from search" if for_bundle else "a bundle, from optimize"
            raise InputError(f"The name {name!r} stands for {holder}.", "Choose another name.")

    def set_name(self, name: str, bundle: Bundle) -> None:
        path = self._path(name, bundle.target)

        def history() -> tuple[str, ...]:
            with suppress(CorruptEntryError):
                return _ids(path)
            return ()

        # Compare before locking, so that a read-only store works when nothing changes.
        if history()[-1:] != (bundle.id,):
            with self._store.lock(f"name-{name}"):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_document(path, _History((*history(), bundle.id)))

    def roll_back(self, name: str, targets: list[Target]) -> list[Bundle]:
        """No target moves unless each has an earlier bundle."""
        with self._store.lock(f"name-{name}"):
            steps = {}
            for target in targets:
                if not (earlier := self._earlier(path := self._path(name, target))):
                    raise NoMatchingEntryError(
                        f"{name!r} has no earlier bundle on {target}.",
                        "The name has had no other, or its engines are damaged or were pruned.",
                    )
                for entry in self.entries(self._read(earlier[-1])):
                    entry.verify_engine()
                steps[path] = earlier
            for path, earlier in steps.items():
                write_document(path, _History(earlier))
        return [self._read(earlier[-1]) for earlier in steps.values()]

    def in_use(self) -> list[Path]:
        """The entries of each name's bundle, and of the one that `roll_back` would return to."""
        return [
            folder
            for path in self._histories("*")
            for each in (_ids(path)[-1], *self._earlier(path)[-1:])
            for folder in self.folders(self._read(each))
        ]

    def forget_dangling(self) -> None:
        """Remove the bundles that have lost an engine, and the names that stood for them."""
        names = self.names_by_id()
        for own, bundle in self.all().items():
            if not self.is_whole(bundle):
                for name in names.get(own, ()):
                    self._path(name, bundle.target).unlink(missing_ok=True)
                (self.root / f"{own}.json").unlink(missing_ok=True)

    def _earlier(self, path: Path) -> tuple[str, ...]:
        """A name's history, up to the last other bundle that is whole."""
        ids = _ids(path)
        for place in reversed(range(len(ids))):
            with suppress(TacticoptError):
                if ids[place] != ids[-1] and self.is_whole(self._read(ids[place])):
                    return ids[: place + 1]
        return ()

    def _read(self, own: str) -> Bundle:
        try:
            return read_document(self.root / f"{own}.json", Bundle)
        except CorruptEntryError as error:
            cure = "Restore it from a backup, or call tacticopt.optimize again with its examples."
            raise CorruptEntryError(error.cause, cure) from error

    def _histories(self, pattern: str) -> list[Path]:
        return sorted(self.root.glob(f"{NAMES_FOLDER}/{pattern}/*.json"))

    def _path(self, name: str, target: Target) -> Path:
        return self.root / NAMES_FOLDER / name / f"{target_tag(target)}.json"


def _ids(path: Path) -> tuple[str, ...]:
    return read_document(path, _History).bundles
