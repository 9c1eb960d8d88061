"""The chart of a serving plan: p99 against the rate of requests."""

from tacticopt.core.records.serving import ServerConfig, ServingPlan, format_rate
from tacticopt.core.text import format_ms
from tacticopt.report.html.charts.canvas import COLOURS, Canvas, chart


@chart
def p99_by_rate(plan: ServingPlan) -> Canvas:
    canvas = Canvas()
    (axes,) = canvas.panels(1, 200)
    curves = [("plan", "winner", plan.curve)]
    if plan.config != ServerConfig():
        curves.append(("no plan", "default", plan.unplanned_curve))
    for label, role, curve in curves:
        rates, p99s = [point.rate_per_s for point in curve], [point.p99_ms for point in curve]
        axes.plot(rates, p99s, color=COLOURS[role], label=label)
    top = 2 * max(plan.goal.p99_ms or 0.0, plan.p99_ms)
    if limit_ms := plan.goal.p99_ms:
        # A limit far above anything that was measured would flatten the curves.
        top = min(top, 10 * plan.p99_ms)
        axes.axhline(limit_ms, color=COLOURS["bad"], linestyle="--", lw=1, label="limit")
    for run in plan.runs:
        if run.config == plan.config and run.p99_ms < top:
            tip = f"{format_rate(run.rate_per_s)} requests/s: p99 {format_ms(run.p99_ms)} ms"
            mark, role = ("D", "ink") if run is plan.runs[-1] else ("o", "muted")
            axes.plot(run.rate_per_s, run.p99_ms, mark, ms=5, c=COLOURS[role], gid=canvas.tip(tip))
    axes.set(xlim=(0, None), ylim=(0, top), xlabel="requests a second", title="p99 (ms)")
    axes.legend(loc="lower right", bbox_to_anchor=(1.04, 1), ncols=3, handlelength=1.2)
    axes.grid(axis="y")
    return canvas
