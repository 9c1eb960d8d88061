"""Reading a trtexec line as people paste it: from a shell, a script, a log or a web page."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from tacticopt.cli.trtexec.flags import find_flag
from tacticopt.core.errors import InputError

# With a folder, after a notebook's `!`, or as a shell's variable.
_PROGRAM = re.compile(r"(?i)([^-=][^=]*[/\\]|/|!?\$?\{?)(trtexec|tensorrt_rtx)(\.exe|\})?")
# A line among the flags that is commented out.
_COMMENTED = re.compile(r"(?i)\n[ \t]*#(?!.*trtexec\s+-).*")
# Where the shell's part of the line begins.
_END = re.compile(r"\|.*|[12&]?>.*|&&?|;|#.*")
# The line continuations of sh, cmd and PowerShell.
_CONTINUATION = re.compile(r"[\\^`](?:\s*\n|\s+|$)")
# Web pages turn two hyphens into a dash.
_LONG_DASH = re.compile("^[\u2013\u2014]-?")


@dataclass
class Line:
    # Each of trtexec's flags, by its name without dashes, with its value. In the order given.
    flags: list[tuple[str, str]] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    # tacticopt's own options and their values, which stay as they are.
    own: list[list[str]] = field(default_factory=list)

    def own_words(self, *names: str) -> list[str]:
        """The words of the own options with these names, or of all."""
        chosen = (each for each in self.own if not names or each[0].partition("=")[0] in names)
        return [word for each in chosen for word in each]

    def has(self, *names: str) -> bool:
        return any(name in names for name, _ in self.flags)

    def values(self, name: str) -> list[str]:
        return [value for each, value in self.flags if each == name]

    def value(self, name: str) -> str:
        return "".join(self.values(name)[-1:])


def names_the_program(word: str) -> bool:
    return bool(_PROGRAM.fullmatch(word))


def split_words(words: Sequence[str]) -> list[str]:
    """The words after the program's name, if it is there. The first may hold the whole line."""
    if words and re.search(r"\s(--|[\u2013\u2014])\w", words[0]):
        words = [*_split_text(words[0]), *words[1:]]
    # A whole line may be one word of another, as after `bash -c`.
    words = [part for word in words for part in (_split_text(word) if _is_line(word) else [word])]
    words = [_LONG_DASH.sub("--", word.strip()) for word in words]
    words = [word for word in words if word not in ("", "--", "\\", "^", "`")]
    programs = [place for place, word in enumerate(words) if names_the_program(word)]
    words = words[programs[0] + 1 :] if programs else words
    return words[: next((at for at, word in enumerate(words) if _END.fullmatch(word)), None)]


def read_line(words: Sequence[str], own_options: Mapping[str, bool]) -> Line:
    """`own_options` says for each of tacticopt's options whether it takes a value."""
    line, rest = Line(), split_words(words)
    while rest:
        word = rest.pop(0)
        name, equals, value = word.partition("=")
        if flag := find_flag(word):
            # trtexec wants `=`, but people and `search` itself also write a space.
            is_apart = flag.takes_value and not equals and rest and not rest[0].startswith("--")
            if is_apart and (flag.name != "sparsity" or rest[0].isalpha()):
                value = rest.pop(0)
            if flag.takes_value and not value and flag.name != "sparsity":
                raise InputError(f"{name} has no value.", f"Write it like --{flag.name}=VALUE.")
            line.flags.append((flag.name, value))
        elif name in own_options:
            is_apart = own_options[name] and not equals and rest
            line.own.append([word, rest.pop(0)] if is_apart else [word])
        elif word.startswith("-"):
            line.unknown.append(name)
            if not equals and rest and rest[0][0] != "-" and not rest[0].endswith(".onnx"):
                rest.pop(0)
        elif not line.has("onnx", "loadEngine") and not any(w.startswith("--onnx") for w in rest):
            line.flags.append(("onnx", word))
        else:
            raise InputError(
                f"{word!r} is neither a flag nor a flag's value.",
                "Put quotes around a value that holds a space.",
            )
    return line


def _is_line(word: str) -> bool:
    parts = word.split()
    return any(names_the_program(one) and other[:2] == "--" for one, other in pairwise(parts))


def _split_text(text: str) -> list[str]:
    text = re.sub(r"\s[12]>", " >", _CONTINUATION.sub(" ", _COMMENTED.sub("", text)))
    # A log prints a build route's [a|b] without quotes.
    punctuation = ";&>" if re.search(r"\[[^\]]*\|", text) else ";&>|"
    lexer = shlex.shlex(text, posix=True, punctuation_chars=punctuation)
    lexer.whitespace_split, lexer.commenters = True, ""
    if re.search(r"\.exe\b|\\\w", text):
        # A backslash belongs to a Windows path.
        lexer.escape = ""
    try:
        return list(lexer)
    except ValueError as error:
        raise InputError(f"The line cannot be read: {error}.", "Check its quotes.") from error
