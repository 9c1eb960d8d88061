"""The store's JSON files. Each states its format and carries a checksum of its own content."""

import json
from pathlib import Path
from typing import TypeVar

from tacticopt.core.errors import CorruptEntryError, MachineError
from tacticopt.core.files import write_atomically
from tacticopt.core.serial import digest_json, from_json, to_json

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
        if content.pop("checksum") != digest_json(content):
            raise ValueError("its checksum does not match")
        if content["format"] > FORMAT:
            raise MachineError(
                f"{path} has format {content['format']}; this tacticopt reads up to {FORMAT}.",
                "Upgrade tacticopt.",
            )
        return from_json(kind, content)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise CorruptEntryError(f"{path} is damaged: {error}.", REPLACE_CURE) from error
