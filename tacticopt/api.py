"""`tacticopt.search`: the search as Python sees it, with its progress, wording and result."""

import logging
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, cast

from tacticopt.core.errors import TacticoptError
from tacticopt.core.hub_names import is_hub_name
from tacticopt.core.records.knobs import Settings
from tacticopt.core.records.options import as_keywords, naming_keywords
from tacticopt.core.records.progress import LOG, Progress
from tacticopt.core.records.record import Trial
from tacticopt.core.text import printable
from tacticopt.store.entry import Entry
from tacticopt.store.models import Models
from tacticopt.store.store import Store
from tacticopt.tuning import api, lifecycle

P = ParamSpec("P")

# A cached search reads its inputs too, and is spared the import of the screen for that.
_UNSEEN_S = 2.0


class SearchResult(lifecycle.StoredWinner):
    """A search's winner. Its text is the closing screen of `tacticopt search`."""

    def __repr__(self) -> str:
        from tacticopt.cli.entries import how_to_load
        from tacticopt.report.console import short_path
        from tacticopt.report.summary import load_call, summary_text

        entry = Entry(self.entry, self.record)
        call = load_call(short_path(self.entry), None)
        # The model or the store may be gone by now.
        with suppress(TacticoptError, OSError):
            store, model = Store(self.entry.parents[1]), Path(self.record.model_path)
            note = Models(store).notes().get(model.parent)
            reference = note.source if note and is_hub_name(note.source) else short_path(model)
            call = how_to_load(store, entry, reference)
        return summary_text(entry, self.status, call, as_keywords)


class _Relay(Progress):
    """Passes progress on to the caller's `Progress`, or else to a person who is watching."""

    def __init__(self, given: Progress | None, spell: Callable[[str], str], stack: ExitStack):
        self._given = given or Progress()
        self._is_shown = given is None and _is_watched() and not LOG.isEnabledFor(logging.INFO)
        self._spell, self._stack = spell, stack
        self._began = time.monotonic()

    @cached_property
    def _shown_by(self) -> Progress:
        if not self._is_shown:
            return self._given
        from tacticopt.cli.progress import progress_on_stderr

        # Searches on several threads cannot share one status line.
        is_alone = threading.current_thread() is threading.main_thread()
        return self._stack.enter_context(progress_on_stderr(may_be_live=is_alone))

    def notice(self, message: str) -> None:
        if self._is_shown and not LOG.hasHandlers():
            print(f"Note: {printable(self._spell(message))}", file=sys.stderr)
        else:
            self._given.notice(self._spell(message))

    def stage(self, message: str, spent_s: float = 0.0, budget_s: float | None = None) -> None:
        self._shown_by.stage(message, spent_s, budget_s)

    def advance(self, step: str, done: int, total: int | None) -> None:
        if not self._is_shown or time.monotonic() - self._began > _UNSEEN_S:
            self._shown_by.advance(step, done, total)

    def searching(self, defaults: Settings) -> None:
        self._shown_by.searching(defaults)

    def building(self, phase: str, seconds: float) -> None:
        self._shown_by.building(phase, seconds)

    def forecast(self, message: str) -> None:
        self._shown_by.forecast(self._spell(message))

    def trial(self, trial: Trial) -> None:
        self._shown_by.trial(trial)


def _is_watched() -> bool:
    """Whether this is a terminal, an interactive interpreter or a notebook."""
    is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
    return sys.stderr is not None and (is_interactive or _is_terminal(sys.stderr))


def _is_terminal(stream: object) -> bool:
    # A service may have put any writer in the stream's place.
    return bool(getattr(stream, "isatty", bool)())


def _for_python(function: Callable[P, lifecycle.StoredWinner]) -> Callable[P, SearchResult]:
    @wraps(function)
    def search(*arguments: Any, progress: Progress | None = None, **keywords: Any) -> SearchResult:
        spell = partial(as_keywords, given=(*arguments, *keywords.values()))
        with ExitStack() as stack:
            keywords["progress"] = _Relay(progress, spell, stack)
            return SearchResult(**vars(naming_keywords(function)(*arguments, **keywords)))

    # Where pickle looks for it.
    search.__module__ = __name__
    return cast(Callable[P, SearchResult], search)


search = _for_python(api.search)
