"""Charts of the confirmation's samples. Each engine has a scale of its own."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from tacticopt.core.records.timing import Race
from tacticopt.report.html.charts.canvas import COLOURS, Canvas, chart
from tacticopt.report.html.runners import Runner

_BINS = 40
# In interquartile ranges. One slow launch must not squeeze all others into a line.
_REACH = 5


@chart
def distributions(runners: Sequence[Runner]) -> Canvas:
    canvas = Canvas()
    panels = canvas.panels(len(runners), 58, left=24, gap=48)
    for axes, runner in zip(panels, runners, strict=True):
        samples, (low, high) = np.array(runner.samples), _scale(runner)
        counts, edges = np.histogram(samples, _BINS, (low, high))
        axes.stairs(counts, edges, fill=True, color=COLOURS[runner.roles[0]], linewidth=0)
        figures, peak = runner.lane.figures, counts.max()
        axes.plot(figures, [-0.16 * peak] * len(figures), "|", color=COLOURS["ink"])
        axes.set(xlim=(low, high), ylim=(-0.32 * peak, peak), yticks=[], title=runner.label)
        if beyond := int((samples > high).sum()):
            axes.set_title(f"{beyond} beyond the scale", loc="right", color=COLOURS["muted"])
    panels[-1].set_xlabel("one sample (ms)")
    return canvas


@chart
def series(runners: Sequence[Runner], race: Race) -> Canvas:
    canvas, clocks = Canvas(), [reading.clock_mhz for reading in race.conditions]
    panels = canvas.panels(len(runners) + any(clocks), 54)
    for axes, runner in zip(panels, runners, strict=False):
        _draw_samples(axes, runner)
    if any(clocks):
        _draw_clocks(panels[-1], clocks)
    shade = COLOURS["warn"]
    for axes in panels:
        for load, rounds in enumerate(race.disturbances, 1):
            if rounds:
                tip = canvas.tip(f"Disturbed rounds in load {load}: {rounds}")
                axes.axvspan(load - 0.5, load + 0.5, color=shade, alpha=0.22, lw=0, gid=tip)
        axes.set_xlim(0.5, race.loads + 0.5)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        axes.tick_params(labelbottom=axes is panels[-1])
        axes.grid(axis="y")
    panels[-1].set_xlabel("load")
    return canvas


def _draw_samples(axes: Axes, runner: Runner) -> None:
    (low, high), colour, lane = _scale(runner), COLOURS[runner.roles[0]], runner.lane
    for load, own in enumerate(lane.samples, 1):
        places, samples = np.linspace(load - 0.42, load + 0.42, len(own)), np.array(own)
        axes.plot(places, np.minimum(samples, high), color=colour, linewidth=0.7)
        if len(beyond := places[samples > high]):
            axes.plot(beyond, [high] * len(beyond), "^", color=colour, ms=3, clip_on=False)
    loads = np.arange(1, len(lane.figures) + 1)
    axes.hlines(lane.figures, loads - 0.42, loads + 0.42, color=COLOURS["ink"], lw=1.2, zorder=3)
    axes.set(ylim=(low, high), title=f"{runner.label} (ms)")


def _draw_clocks(axes: Axes, clocks: Sequence[int | None]) -> None:
    values = np.array(clocks, dtype=float)
    axes.plot(range(1, len(values) + 1), values, "o-", color=COLOURS["ink"], lw=1, markersize=3)
    axes.set(ylim=(0.95 * np.nanmin(values), 1.05 * np.nanmax(values)), title="GPU clock (MHz)")


def _scale(runner: Runner) -> tuple[float, float]:
    samples = runner.samples
    lower, upper = map(float, np.percentile(samples, (25, 75)))
    reach = max(upper + _REACH * (upper - lower), 1.02 * upper, *runner.lane.figures)
    low, high = min(samples), min(max(samples), reach)
    margin = max(0.04 * (high - low), 0.002 * high)
    return low - margin, high + margin
