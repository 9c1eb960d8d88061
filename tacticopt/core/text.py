"""Names that come from files, made safe for terminals and paths."""

import re


def printable(text: str) -> str:
    """Spell out control characters, so that a tensor's name cannot drive the terminal."""
    return "".join(
        char if char.isprintable() or char == "\n" else char.encode("unicode_escape").decode()
        for char in text
    )


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9_.]+", "-", text.lower())[:40].strip("-.") or "model"
