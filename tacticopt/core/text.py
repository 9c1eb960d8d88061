"""Text that comes from files and libraries, made fit for terminals and paths."""

import re


def printable(text: str) -> str:
    """Spell out control characters, so that a tensor's name cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char == "\n" else char.encode("unicode_escape").decode()
        for char in text
    )


def without_source_lines(message: str) -> str:
    """ONNX Runtime puts a C++ file and a function's whole signature before its reason."""
    return re.sub(r"/onnxruntime_src/\S+:\d+ [^()]*\([^()]*\)(?: const)? ?", "", message).strip()


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9_.]+", "-", text.lower())[:40].strip("-.") or "model"
