"""Reading a user's text and JSON files."""

import json
import re
from itertools import accumulate
from pathlib import Path
from typing import Any

from tacticopt.core.errors import InputError
from tacticopt.data.reading import DEEPEST_NESTING, too_deeply_nested

_NO_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def read_text(path: Path) -> str:
    """Windows shells write UTF-16, and its editors a byte-order mark."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.", "Check the path.") from error
    except UnicodeError as error:
        raise InputError(f"{path.name} is not UTF-8 text.", "Save it as UTF-8.") from error


def read_json(path: Path) -> Any:
    """The depth is checked first, since the parser recurses and can overflow the stack."""
    text = read_text(path)
    marks = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NO_STRUCTURE)
    brackets = re.sub(rb'"[^"]*"', b"", marks.replace(b'""', b""))
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if any(depth > DEEPEST_NESTING for depth in depths):
        raise too_deeply_nested(path)
    return json.loads(text)
