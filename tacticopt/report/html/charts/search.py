"""Charts of the trials, by their screening times."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from tacticopt.core.records.knobs import format_value
from tacticopt.core.records.record import TaskFigure
from tacticopt.core.text import format_ms
from tacticopt.report.html.charts.canvas import COLOURS, Canvas, chart
from tacticopt.report.html.effects import Build, Effect, Twins

# Trial statuses differ in marker shape as well as in colour.
_MARKS: dict[str, dict[str, Any]] = {
    "winner": {"marker": "*", "color": COLOURS["winner"], "markersize": 13, "zorder": 4},
    "passed": {"marker": "o", "color": COLOURS["good"], "markersize": 5.5, "alpha": 0.8},
    "rejected": {"marker": "D", "color": COLOURS["warn"], "markersize": 5, "alpha": 0.9},
    "failed": {"marker": "x", "color": COLOURS["bad"], "markersize": 6, "markeredgewidth": 1.6},
    "traced": {"marker": "v", "color": COLOURS["muted"], "markersize": 5.5},
}
_VERDICTS = {"faster": "good", "slower": "bad"}
_MOST_DECADES_NAMED = 4
_WIDEST_LINEAR = 5


@chart
def frontier(builds: Sequence[Build], winner: int, tolerance: float) -> Canvas:
    """Plot latency against error.

    The error axis is logarithmic, with 0 and infinity at its ends.
    """
    canvas = Canvas()
    (axes,) = canvas.panels(1, 190)
    points = [(build, build.error) for build in builds if build.ms and build.error is not None]
    errors = [tolerance, *(error for _, error in points)]
    powers = [math.log10(error) for error in errors if 0 < error < math.inf] or [0.0]
    low, high = math.floor(min(powers) - 0.05), math.ceil(max(powers) + 0.05)
    stride = math.ceil((high - low) / _MOST_DECADES_NAMED)
    gap = max(0.2 * (high - low), 0.5)

    def place(error: float) -> float:
        return min(math.log10(error), high + gap) if error > 0 else low - gap

    ticks = {float(power): f"{10.0**power:g}" for power in range(low, high + 1, stride)}
    ticks |= {place(e): label for e, label in ((0, "0"), (math.inf, "∞")) if e in errors}
    left, right = min(ticks) - gap / 3, max(high, *ticks) + gap / 3
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.axvspan(place(tolerance), right, color=COLOURS["band"], linewidth=0, zorder=0)
    axes.axvline(place(tolerance), color=COLOURS["muted"], linestyle="--", linewidth=1)
    for build, error in points:
        _mark(canvas, axes, build, winner, (place(error), build.ms or 0.0))
    axes.set(xlim=(left, right), xlabel="error of the worst output")
    _finish(axes, [build for build, _ in points], winner)
    return canvas


@chart
def accuracies(builds: Sequence[Build], winner: int, task: TaskFigure, tolerance: float) -> Canvas:
    """Plot latency against a task's score. A trial whose outputs cannot be scored has 0."""
    canvas = Canvas()
    (axes,) = canvas.panels(1, 190)
    reference = 100 * (task.reference or 0.0)
    limit = reference - 100 * tolerance
    points = [
        (build, max(0.0, reference + 100 * accuracy.task.difference) if accuracy.task else 0.0)
        for build in builds
        if build.ms and (accuracy := build.trial.accuracy)
    ]
    scores = [reference, limit, *(score for _, score in points)]
    margin = max(0.1 * (max(scores) - min(scores)), 0.05)
    left = min(scores) - margin
    axes.axvspan(left, limit, color=COLOURS["band"], linewidth=0, zorder=0)
    axes.axvline(reference, color=COLOURS["muted"], linestyle="--", linewidth=1)
    for build, score in points:
        _mark(canvas, axes, build, winner, (score, build.ms or 0.0))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    # A user's metric is named by the user, and Matplotlib would read a dollar sign as math.
    name = "score" if ":" in task.metric else task.measure
    axes.set(xlim=(left, max(scores) + margin), xlabel=f"{name} (%)")
    _finish(axes, [build for build, _ in points], winner)
    return canvas


@chart
def progress(builds: Sequence[Build], winner: int) -> Canvas:
    canvas = Canvas()
    (axes,) = canvas.panels(1, 190)
    passed = {b.trial.number: b.ms for b in builds if b.ms and b.trial.status == "passed"}
    if passed:
        numbers, best = [*passed, builds[-1].trial.number], list(accumulate(passed.values(), min))
        axes.step(numbers, [*best, best[-1]], where="post", color=COLOURS["muted"], linewidth=1)
    for build in builds:
        if build.ms:
            _mark(canvas, axes, build, winner, (build.trial.number, build.ms))
        else:
            edge = {"transform": axes.get_xaxis_transform(), "scaley": False}
            _mark(canvas, axes, build, winner, (build.trial.number, 0.97), **edge)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    axes.set(xlabel="trial", xlim=(-0.5, builds[-1].trial.number + 0.5))
    _finish(axes, builds, winner)
    return canvas


@chart
def twins(groups: Sequence[Twins]) -> Canvas:
    canvas = Canvas()
    labels = [(f"as trial {g.builds[0].trial.number}", f"{g.spread:.1%}") for g in groups]
    axes = canvas.rows(labels, "slower than the fastest of its kind (%)")
    for row, group in enumerate(groups):
        fastest = min(group.times.values())
        axes.plot([0, 100 * group.spread], [row, row], color=COLOURS["grid"], linewidth=3)
        for number, ms in group.times.items():
            tip = canvas.tip(f"Trial {number}: {format_ms(ms)} ms")
            axes.plot(100 * (ms / fastest - 1), row, "o", color=COLOURS["winner"], gid=tip)
    widest = max(1.0, *(100 * group.spread for group in groups))
    axes.set_xlim(-0.03 * widest, 1.03 * widest)
    return canvas


@chart
def effects(found: Sequence[Effect]) -> Canvas:
    canvas = Canvas()
    labels = [(_change(effect), f"{effect.speedup.value:.2f}x") for effect in found]
    axes = canvas.rows(labels, "speed-up")
    for row, effect in enumerate(found):
        ratio, colour = effect.speedup, COLOURS[_VERDICTS.get(effect.verdict or "", "muted")]
        axes.plot([1, 1], [row - 0.14, row + 0.14], color=COLOURS["ink"], linewidth=1)
        axes.axhline(row, color=COLOURS["grid"], linewidth=0.6, zorder=0)
        axes.plot([ratio.low, ratio.high], [row, row], color=colour, linewidth=2.5)
        axes.plot(ratio.value, row, "o", color=colour)
    low, high = axes.dataLim.intervalx
    if high > _WIDEST_LINEAR * low:
        axes.set_xscale("log")
        _name_decades(axes.xaxis, high / low)
    return canvas


def _change(effect: Effect) -> str:
    return f"{effect.knob}: {format_value(effect.old)} → {format_value(effect.new)}"


def _name_decades(axis: Axis, span: float) -> None:
    """Label a log axis with plain numbers, since Matplotlib's default labels are math text."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 100 else (1,), numticks=8))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(NullLocator())


def _kind(build: Build, winner: int) -> str:
    return "winner" if build.trial.number == winner else build.trial.status


def _mark(
    canvas: Canvas, axes: Axes, build: Build, winner: int, at: tuple[float, float], **more: Any
) -> None:
    trial, kind = build.trial, _kind(build, winner)
    facts = [kind, build.ms and f"{format_ms(build.ms)} ms", build.difference]
    tip = canvas.tip(f"Trial {trial.number}: {', '.join(str(fact) for fact in facts if fact)}")
    axes.plot(*at, gid=tip, clip_on=False, **_MARKS[kind], **more)


def _finish(axes: Axes, builds: Sequence[Build], winner: int) -> None:
    kinds = {_kind(build, winner) for build in builds}
    for kind in filter(kinds.__contains__, _MARKS):
        axes.plot([], [], linestyle="", label=kind, **_MARKS[kind])
    if kinds:
        axes.legend(loc="lower right", bbox_to_anchor=(1.04, 1), ncols=len(kinds))
    times = [build.ms for build in builds if build.ms] or [1.0]
    low, high = min(times), max(times)
    if high > _WIDEST_LINEAR * low:
        axes.set(yscale="log", ylim=(low / 1.3, high * 1.5))
        _name_decades(axes.yaxis, high / low)
    else:
        margin = max(0.07 * (high - low), 0.01 * high)
        axes.set_ylim(low - margin, high + 2 * margin)
    axes.annotate("ms", (0, 1), (-8, 8), "axes fraction", "offset points", ha="right")
    axes.grid(axis="y")
