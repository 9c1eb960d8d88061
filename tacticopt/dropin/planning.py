"""Choosing the parts: the calls that take longest first, and where one fails, its children's."""

import inspect
import re
import time
import traceback
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tacticopt.core.errors import InputError
from tacticopt.core.records.progress import Progress
from tacticopt.core.text import format_ms
from tacticopt.core.user_code import is_library
from tacticopt.dropin.building import FAILURES, Builder
from tacticopt.dropin.options import Options, is_about_options
from tacticopt.dropin.recording import Group, calls_of_children
from tacticopt.dropin.runner import Runner
from tacticopt.dropin.spans import Symbols
from tacticopt.dropin.timing import both_ms, eager_ms
from tacticopt.gpu.lock import holding_device
from tacticopt.store.bundles import Left
from tacticopt.tuning.api import search
from tacticopt.tuning.lifecycle import StoredWinner

_MOST_SEARCHES, _MOST_FAILURES = 8, 32
# Of the time of all calls. Less is not worth a search.
_LEAST_SHARE = 0.01
# With no limit given, the parts share so many trials. Each gets the baselines and one more.
_TRIALS, _FEWEST_TRIALS = 8, 3
_SHORTEST_BUDGET_S = 1.0
_ABSENT_KNOB = re.compile(r"(\w+) cannot be set here")
_OURS = Path(__file__).parents[1]
_TORCH = re.compile(r"[\\/](torch|onnx\w*|sympy)[\\/]|contextlib\.py$|^<")


class Planner:
    def __init__(
        self, root: Any, options: Options, progress: Progress, symbols: Mapping[str, Symbols]
    ) -> None:
        self._root, self._options, self._progress = root, options, progress
        self._symbols = symbols
        self.runners: list[Runner] = []
        self.left: list[Left] = []
        # The groups that wait for their turn, each with the milliseconds of all its calls.
        self._waiting: list[tuple[float, Group]] = []
        self._done: set[object] = set()
        self._searches = self._failures = 0
        self._total_ms, self._began = 0.0, time.monotonic()

    def plan(self, outermost: Sequence[Group]) -> None:
        self._enqueue(outermost)
        self._total_ms = sum(ms for ms, _ in self._waiting)
        while self._waiting:
            ms, group = self._waiting.pop(0)
            self._done.add(group.key)
            if reason := self._why_no_search(ms):
                self.left.append(Left(group.role, reason))
                continue
            try:
                self._tune(group, ms, any(group is each for each in outermost))
            except FAILURES as error:
                if is_about_options(error):
                    raise
                self._failures += 1
                reason = getattr(error, "cause", str(error)).removesuffix(".")
                self.left.append(Left(group.role, reason, _line(error, group.module)))
                # A step in pieces would spend more on its many calls than their engines save.
                if group.samples and not group.has_cache:
                    children = calls_of_children(group)
                    self._enqueue([each for each in children if _is_worth_trying(each.module)])

    def _enqueue(self, groups: Sequence[Group]) -> None:
        waiting = {group.key: (ms, group) for ms, group in self._waiting}
        for group in groups:
            if group.key not in self._done:
                with self._device():
                    ms = group.count * eager_ms(group)
                if group.key in waiting:
                    earlier_ms, earlier = waiting[group.key]
                    earlier.take_in(group)
                    ms, group = ms + earlier_ms, earlier
                waiting[group.key] = ms, group
        self._waiting = sorted(waiting.values(), key=lambda each: -each[0])

    def _why_no_search(self, ms: float) -> str | None:
        if 0 < ms < _LEAST_SHARE * self._total_ms and self._options.min_speedup:
            return f"it takes less than {_LEAST_SHARE:.0%} of the time"
        if self._searches >= _MOST_SEARCHES:
            return f"{_MOST_SEARCHES} parts take longer"
        if self._failures >= _MOST_FAILURES:
            return f"{_MOST_FAILURES} other parts have failed"
        return "the budget is spent" if self._searches and self._remaining_s() == 0 else None

    def _remaining_s(self) -> float | None:
        budget_s = self._options.limits.budget_s
        return None if budget_s is None else max(0, budget_s - time.monotonic() + self._began)

    def _limits(self, ms: float) -> dict[str, Any]:
        """A part's share is that of its calls' time. What it leaves goes to the later ones."""
        if (remaining_s := self._remaining_s()) is not None:
            later = self._waiting[: _MOST_SEARCHES - self._searches - 1]
            share = ms / (ms + sum(each for each, _ in later))
            return {"budget": max(_SHORTEST_BUDGET_S, share * remaining_s)}
        trials = max(_FEWEST_TRIALS, round(_TRIALS * ms / self._total_ms))
        return {"trials": self._options.limits.trials or trials}

    def _tune(self, group: Group, ms: float, is_outermost: bool) -> None:
        options = self._options

        def run(function: Any, outputs: Collection[str], **more: Any) -> StoredWinner:
            keywords = options.for_search(outputs, is_outermost) | self._limits(ms) | more
            while True:
                try:
                    return search(function, **keywords, progress=self._progress)
                except InputError as error:
                    # A knob for one part, such as its buckets, may mean nothing to another.
                    absent = _ABSENT_KNOB.match(error.cause)
                    if not (absent and keywords["knobs"].pop(absent[1], None)):
                        raise
                    self._progress.notice(f"For {group.role}, {error.cause}")

        builder = Builder(group)
        self._progress.stage(f"Tuning {group.role}")
        part = builder.build(run, options.dims, self._symbols.get(group.path))
        self._searches += 1
        self._progress.stage(f"Timing {group.role} against PyTorch")
        with self._device():
            runner = Runner(part, options.load(part))
            theirs, ours = both_ms(self._root, group, runner)
        runner.part = replace(part, eager_ms=theirs, engine_ms=ours)
        if theirs >= options.min_speedup * ours:
            self.runners.append(runner)
            return
        runner.engine.close()
        times = f"{format_ms(ours)} ms with its engine, and {format_ms(theirs)} ms without"
        self.left.append(Left(group.role, f"a call takes {times}"))

    def _device(self) -> AbstractContextManager[None]:
        return holding_device(self._options.runtime.device_id, nullcontext)


def _is_worth_trying(module: Any) -> bool:
    """A lone activation or dropout is not."""
    return any(True for each in (module.parameters(), module.children()) for _ in each)


def _line(error: BaseException, module: Any) -> str:
    """The innermost line of the user's, or else of a library's model, or else `forward` itself."""
    places: list[tuple[str, int]] = []
    cause: BaseException | None = error
    while cause:
        frames = traceback.walk_tb(cause.__traceback__)
        places += [(frame.f_code.co_filename, number) for frame, number in frames]
        places += getattr(cause, "places", ())
        cause = cause.__cause__
    with suppress(AttributeError):
        code = inspect.unwrap(type(module).forward).__code__
        places.insert(0, (code.co_filename, code.co_firstlineno))
    places = [p for p in places if not (_TORCH.search(p[0]) or Path(p[0]).is_relative_to(_OURS))]
    own = [each for each in places if not is_library(each[0])] or places
    return "{}:{}".format(*own[-1]) if own else ""
