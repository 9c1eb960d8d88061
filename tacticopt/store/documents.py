"""The store's JSON files. Each states its format and carries a checksum of its own content."""

import json
from pathlib import Path
from typing import TypeVar

from tacticopt.core.errors import CorruptEntryError, MachineError
from tacticopt.core.files import write_atomically
from tacticopt.core.serial import digest, from_json, to_json

T = TypeVar("T")

FORMAT = 1
REPLACE_CURE = "Restore it from a backup, or run the same search again with --force."


def write_document(path: Path, value: object) -> None:
    content = {"format": FORMAT, **to_json(value)}
    text = json.dumps({**content, "checksum": digest(content)}, indent=1, allow_nan=False)
    write_atomically(path, f"{text}\n".encode())


def read_document(path: Path, kind: type[T]) -> T:
    try:
        content = json.loads(path.read_bytes())
        if content.pop("checksum") != digest(content):
            raise ValueError("its checksum does not match")
        if content["format"] > FORMAT:
            raise MachineError(
                f"{path} has format {content['format']}; this tacticopt reads up to {FORMAT}.",
                "Upgrade tacticopt.",
            )
        return from_json(kind, content)
    except (FileNotFoundError, AttributeError, KeyError, TypeError, ValueError) as error:
        reason = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise CorruptEntryError(f"{path} is damaged: {reason}.", REPLACE_CURE) from error
