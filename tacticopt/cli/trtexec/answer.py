"""The answer that the rules fill in: a command, and what became of each flag."""

import shlex
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tacticopt.cli.trtexec.flags import CARRIED, FLAGS, UNSUPPORTED, Status, dashed
from tacticopt.cli.trtexec.line import Line
from tacticopt.core.errors import InputError, suggest
from tacticopt.core.records.tensors import ModelInfo

# The options of `search` that `bench` has too.
_OF_BENCH = ("--store", "--backend", "--cuda", "--inputs", "--plugin", "--objective")


class Account(NamedTuple):
    flag: str
    status: Status
    note: str


@dataclass
class Answer:
    line: Line
    # The command and what it works on, such as `search` and the model.
    subject: list[str]
    options: list[list[str]] = field(default_factory=list)
    # The commands that do the rest of the line's work.
    then: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _accounts: dict[str, Account] = field(default_factory=dict)

    def carry(self, flag: str, *options: list[str], note: str = "") -> None:
        """Add the options that stand for a flag, if the line has it."""
        if not self.line.has(flag):
            return
        self.options += [each for each in options if each not in self.options]
        spelled = shlex.join(word for each in options for word in each)
        self.account(flag, CARRIED, ". ".join(filter(None, [spelled, note])))

    def account(self, flag: str, status: Status, note: str) -> None:
        """A flag that is unsupported in part stays so, whatever else is said of it."""
        before = self._accounts.get(flag)
        if before and UNSUPPORTED in (before.status, status):
            status, note = UNSUPPORTED, ". ".join(dict.fromkeys([before.note, note]))
        self._accounts[flag] = Account(dashed(flag), status, note)

    def is_accounted(self, flag: str) -> bool:
        return flag in self._accounts

    @property
    def command(self) -> list[str]:
        options = (word for each in self.options for word in each)
        own = self.line.own_words(*(_OF_BENCH if self.subject[0] == "bench" else ()))
        return ["tacticopt", *self.subject, *options, *own]

    @property
    def accounts(self) -> list[Account]:
        known = []
        for name in dict.fromkeys(name for name, _ in self.line.flags):
            usual = FLAGS[name.lower()]
            known.append(self._accounts.get(name) or Account(dashed(name), *usual[2:]))
        unknown = (Account(name, UNSUPPORTED, _unknown(name)) for name in self.line.unknown)
        return [*known, *dict.fromkeys(unknown)]

    @property
    def unsupported(self) -> list[str]:
        return [each.flag for each in self.accounts if each.status == UNSUPPORTED]

    @cached_property
    def model(self) -> ModelInfo | None:
        """The model's description, if its file is here. Few flags need it."""
        from tacticopt.model.reading import read_model

        try:
            path = Path(self.line.value("onnx")).expanduser()
            return read_model(path) if path.is_file() else None
        except (InputError, OSError, RuntimeError):
            return None


def option(name: str, value: object) -> list[str]:
    """A value that begins with a dash is joined to its option, so that nothing takes it for one."""
    return [f"{name}={value}"] if str(value).startswith("-") else [name, str(value)]


def bad_value(flag: str, value: str, example: str) -> InputError:
    return InputError(f"--{flag} cannot be {value!r}.", f"Write it like --{flag}={example}.")


def _unknown(name: str) -> str:
    hint = suggest(name, [dashed(flag.name) for flag in FLAGS.values()])
    nearest = hint.partition("?")[0] + "?" if hint.startswith("Did you mean") else ""
    return f"No trtexec from 8.5 to 11.1 has this flag. {nearest}".strip()
