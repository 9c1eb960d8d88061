"""The files that a user's gate reads, which decide its verdict as its code does.

They are known only once it has run. So they are noted in a ledger with their content at that time,
and a later request differs from the first by those that have changed since.
"""

import json
import os
import sys
from contextvars import ContextVar
from functools import cache, wraps
from pathlib import Path
from typing import Any

from tacticopt.core.files import sha256_file, write_atomically
from tacticopt.core.user_code import Function, is_library

_SYSTEM_FOLDERS = ("/proc/", "/sys/")
# While a gate runs: each file that it has opened, and whether it ever wrote to it.
_opened: ContextVar[dict[str, bool] | None] = ContextVar("opened", default=None)


class GateFiles:
    def __init__(self, ledger: Path) -> None:
        self._ledger = ledger
        self._seen: dict[str, bool] = {}

    def changed(self) -> dict[str, str]:
        """The content of each noted file that differs from what the gate first found there."""
        noted = self._noted()
        return {name: now for name, then in noted.items() if (now := _content(name)) != then}

    def watching(self, function: Function) -> Function:
        @wraps(function)
        def watched(*arguments: Any) -> Any:
            _listen()
            before, token = dict(self._seen), _opened.set(self._seen)
            try:
                return function(*arguments)
            finally:
                _opened.reset(token)
                if self._seen != before:
                    self._note()

        return watched

    def _noted(self) -> dict[str, str]:
        try:
            return dict(json.loads(self._ledger.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def _note(self) -> None:
        """A file that the gate also writes is its log or its cache."""
        noted = self._noted()
        written = {os.path.realpath(name) for name, writes in self._seen.items() if writes}
        read = {name: noted.get(name) or _content(name) for name in {*noted, *self._seen}}
        read = {name: each for name, each in read.items() if os.path.realpath(name) not in written}
        if read != noted:
            self._ledger.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._ledger, json.dumps(read, sort_keys=True).encode())


def _content(name: str) -> str:
    path = Path(name)
    try:
        return sha256_file(path) if path.is_file() else "absent"
    except OSError:
        return "unreadable"


@cache
def _listen() -> None:
    """An audit hook cannot be removed, so it is added once, when a user's gate first runs."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or (opened := _opened.get()) is None or isinstance(arguments[0], int):
        return
    name = os.fsdecode(arguments[0])
    if not (name.startswith(_SYSTEM_FOLDERS) or "__pycache__" in name or is_library(name)):
        opened[name] = opened.get(name, False) or bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
