"""Text that comes from files and libraries, made fit for terminals and paths."""

import re


def printable(text: str) -> str:
    """Escape control characters, so that a tensor's name cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char == "\n" else char.encode("unicode_escape").decode()
        for char in text
    )


def without_source_lines(message: str) -> str:
    """Strip the C++ file and function signature that ONNX Runtime puts before its reason."""
    return re.sub(r"/onnxruntime_src/\S+:\d+ [^()]*\([^()]*\)(?: const)? ?", "", message).strip()


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9_.]+", "-", text.lower())[:40].strip("-.") or "model"
