"""Protobuf's text format, without the schema that only Triton's own packages have."""

import codecs
import re
from collections import deque
from collections.abc import Iterator

_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[\w.+-]+|\S""")
_CLOSERS = {"{": "}", "<": ">"}
_QUOTES = ("'", '"')


class Message:
    """Every field is repeated, and every scalar is text. A malformed one raises ValueError."""

    def __init__(self) -> None:
        self.fields: dict[str, list[Message | str]] = {}

    def messages(self, field: str) -> list["Message"]:
        return [each for each in self.fields.get(field, ()) if isinstance(each, Message)]

    def message(self, field: str) -> "Message":
        return next(iter(self.messages(field)), Message())

    def texts(self, field: str) -> list[str]:
        return [each for each in self.fields.get(field, ()) if isinstance(each, str)]

    def text(self, field: str) -> str:
        return next(iter(self.texts(field)), "")

    def numbers(self, field: str) -> list[int]:
        return list(map(int, self.texts(field)))

    def number(self, field: str) -> int:
        return next(iter(self.numbers(field)), 0)

    def is_true(self, field: str) -> bool:
        return self.text(field) in ("true", "True", "t", "1")


def parse(text: str) -> Message:
    tokens = deque(token for token in _TOKEN.findall(text) if not token.startswith("#"))
    tokens.append("")
    try:
        return _message(tokens, "")
    except (IndexError, RecursionError):
        raise ValueError("a bracket is not closed") from None


def _message(tokens: deque[str], closer: str) -> Message:
    message = Message()
    while (field := tokens.popleft()) != closer:
        if not field.isidentifier():
            raise ValueError(f"{field or 'the end'!r} stands where a field's name should")
        _skip(tokens, ":")
        message.fields.setdefault(field, []).extend(_values(tokens))
        _skip(tokens, ",", ";")
    return message


def _values(tokens: deque[str]) -> Iterator[Message | str]:
    if not _skip(tokens, "["):
        yield _value(tokens)
        return
    while not _skip(tokens, "]"):
        yield _value(tokens)
        _skip(tokens, ",")


def _value(tokens: deque[str]) -> Message | str:
    if tokens[0] in _CLOSERS:
        return _message(tokens, _CLOSERS[tokens.popleft()])
    if not tokens[0].startswith(_QUOTES):
        return tokens.popleft()
    escaped = ""
    while tokens[0].startswith(_QUOTES):
        escaped += tokens.popleft()[1:-1]
    # An escape stands for a byte.
    data = codecs.decode(escaped.encode(), "unicode_escape").encode("latin-1", "replace")
    return data.decode(errors="replace")


def _skip(tokens: deque[str], *marks: str) -> bool:
    return tokens[0] in marks and bool(tokens.popleft())


def quoted(text: str) -> str:
    """Protobuf's text format takes any byte as an octal escape."""
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(plain)}"'
