"""Durations and sizes as people type and read them, and foreign text made fit to be shown."""

import math
import re
from contextlib import suppress
from datetime import timedelta

from tacticopt.core.errors import InputError

_NUMBER = r"(\d{1,20}(?:\.\d*)?|\.\d+)"
_SECONDS = {
    **dict.fromkeys(("us", "µs"), 1e-6),
    "ms": 1e-3,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400.0),
}
_BYTES = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "B": 1}


def parse_duration(duration: str | float | timedelta) -> float:
    """Seconds in `90s`, `1h30m` or `33ms`. A bare number counts seconds."""
    text = str(duration).strip().lower()
    seconds = math.nan
    if not isinstance(duration, str) or re.fullmatch(_NUMBER, text):
        with suppress(TypeError):
            seconds = (
                duration.total_seconds() if isinstance(duration, timedelta) else float(duration)
            )
    elif re.fullmatch(rf"(?:{_NUMBER}\s*[a-zµ]+\s*)+", text):
        parts = re.findall(rf"{_NUMBER}\s*([a-zµ]+)", text)
        seconds = sum(float(number) * _SECONDS.get(unit, math.nan) for number, unit in parts)
    if not 0 < seconds < math.inf:
        raise InputError(
            f"{duration!r} is not a duration above zero.", "Write it like 90s, 10m or 1h30m."
        )
    return seconds


def parse_size(text: str) -> int:
    """Bytes in `512M`, `512MiB` or `2 GB`. As in trtexec, units are binary and MiB is implied."""
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])(?:i?b)?|(b))?", text.strip().lower())
    if not match:
        raise InputError(f"{text!r} is not a size.", "Write it like 512MiB or 2GiB.")
    number, prefix, plain_bytes = match.groups()
    power = 0 if plain_bytes else "kmgt".index(prefix or "m") + 1
    return round(float(number) * (1 << 10 * power))


def format_size(size: int) -> str:
    """The exact size in the largest unit that divides it."""
    unit = next(unit for unit, scale in _BYTES.items() if size % scale == 0)
    return f"{size // _BYTES[unit]}{unit}"


def format_bytes(size: int) -> str:
    """Format a size for display, rounded."""
    unit = next((unit for unit, scale in _BYTES.items() if size >= scale), "B")
    return f"{size / _BYTES[unit]:.{0 if unit == 'B' else 1}f} {unit}"


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = zip((hours, minutes, rest), "hms", strict=True)
    return "".join(f"{count}{unit}" for count, unit in parts if count)


def format_ms(milliseconds: float) -> str:
    """Four significant digits and never an exponent, so that a 0.1% gap shows."""
    if not 0 < milliseconds < math.inf:
        return str(milliseconds)
    return f"{milliseconds:.{max(0, 3 - math.floor(math.log10(milliseconds)))}f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def parse_percentage(text: str) -> float:
    """`5%` as 0.05. The sign is required, since a bare 0.5 could mean either."""
    if not (match := re.fullmatch(rf"{_NUMBER}\s*%", text.strip())):
        raise InputError(f"{text!r} is not a percentage.", "Write it like 5%.")
    return float(match[1]) / 100


def parse_tolerance(given: str | float) -> float:
    """A number, or a percentage: `1%` is 0.01."""
    tolerance = math.nan
    with suppress(InputError, TypeError, ValueError):
        text = str(given).strip()
        # Rounded, so that 0.7% and 0.007 are one number and one key.
        tolerance = round(parse_percentage(text), 15) if text.endswith("%") else float(given)
    if not 0 <= tolerance < math.inf:
        raise InputError(f"The tolerance cannot be {given}.", "Give one like 1e-2 or 1%.")
    return tolerance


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
