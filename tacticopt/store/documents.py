"""The store's JSON files. Each states its format and carries a checksum of its own content."""

import json
from pathlib import Path
from typing import TypeVar

from tacticopt.core.errors import CorruptEntryError, MachineError
from tacticopt.core.files import write_atomically
from tacticopt.core.serial import digest_json, from_json, to_json
from tacticopt.store.upgrade import upgraded

T = TypeVar("T")

FORMAT = 1
REPLACE_CURE = "Restore it from a backup, or run the same search again with --force."


def write_document(path: Path, value: object) -> None:
    write_atomically(path, document_bytes(value))


def document_bytes(value: object) -> bytes:
    content = {"format": FORMAT, **to_json(value)}
    text = json.dumps({**content, "checksum": digest_json(content)}, indent=1, allow_nan=False)
    return f"{text}\n".encode()


def read_document(path: Path, kind: type[T]) -> T:
    try:
        data = path.read_bytes()
    except FileNotFoundError as error:
        raise CorruptEntryError(f"{path} is damaged: it is missing.", REPLACE_CURE) from error
    return parse_document(data, kind, str(path))


def parse_document(data: bytes, kind: type[T], path: str) -> T:
    try:
        content = json.loads(data)
        is_whole = content.pop("checksum", None) == digest_json(content)
        # Check the format first, since a newer format may compute its checksum differently.
        if content["format"] > FORMAT:
            raise (MachineError if is_whole else CorruptEntryError)(
                f"{path} {'' if is_whole else 'is damaged or '}has format {content['format']}; "
                f"this tacticopt reads up to {FORMAT}.",
                "Upgrade tacticopt." + ("" if is_whole else f" Failing that: {REPLACE_CURE}"),
            )
        if not is_whole:
            raise ValueError("its checksum does not match")
        return from_json(kind, upgraded(kind, content))
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise CorruptEntryError(f"{path} is damaged: {error}.", REPLACE_CURE) from error
