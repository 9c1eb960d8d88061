"""`tacticopt.search` and `optimize` as Python sees them, with progress, wording and results."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial, wraps
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from tacticopt.core.errors import TacticoptError
from tacticopt.core.extras import import_extra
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

if TYPE_CHECKING:
    from tacticopt.report.bundles import Status

P = ParamSpec("P")
M = TypeVar("M")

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
            store, model = Store(self.entry.parents[1]), Path(self.record.given_path)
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


@contextmanager
def relayed(progress: Progress | None, given: Mapping[Any, Any]) -> Iterator[Progress]:
    """Progress that names keywords, and leaves the caller's own values as they are spelled."""
    with ExitStack() as stack:
        yield _Relay(progress, partial(as_keywords, given=tuple(given.values())), stack)


def _for_python(function: Callable[P, lifecycle.StoredWinner]) -> Callable[P, SearchResult]:
    @wraps(function)
    def search(*arguments: Any, progress: Progress | None = None, **keywords: Any) -> SearchResult:
        with relayed(progress, {**dict(enumerate(arguments)), **keywords}) as relay:
            keywords["progress"] = relay
            return SearchResult(**vars(naming_keywords(function)(*arguments, **keywords)))

    # Where pickle looks for it.
    search.__module__ = __name__
    return cast(Callable[P, SearchResult], search)


search = _for_python(api.search)


def optimize(
    module: M,
    inputs: Any = None,
    *,
    run: Callable[[], object] | None = None,
    min_speedup: float = 1.0,
    progress: Progress | None = None,
    **options: Any,
) -> M:
    """Give a `torch.nn.Module` tuned engines, in place, and return it.

    It keeps its class, its attributes and its results. A call that no engine covers runs in
    PyTorch, as does every call once the weights have changed.

    Args:
        module: The module, in evaluation mode, on the device and in the type that it will run in.
        inputs: Examples of its calls, as `search` takes them.
        run: In their place, a function that uses the module as your program does. With neither,
            `name` must be that of a stored bundle.
        min_speedup: A part is swapped in only if it is so many times as fast as PyTorch.
        progress: As for `search`.
        options: Keywords of `search`. The engines share `budget`, and each gets `trials`.
    """
    with relayed(progress, options) as relay:
        naming_keywords(_drop_in().optimize)(module, inputs, run, min_speedup, options, relay)
    return module


def status(module: Any) -> "Status":
    """An optimized module's engines, what stays in PyTorch, and the calls that each has had."""
    return cast("Status", _drop_in().status(module))


def restore(module: M) -> M:
    """Take an optimized module's engines away and free them, and return the module."""
    _drop_in().restore(module)
    return module


def _drop_in() -> Any:
    import_extra("torch")
    return import_module("tacticopt.dropin.optimizing")
