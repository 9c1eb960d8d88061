"""A search in words: its trials, and its winner's speed-up, accuracy, shapes and serving plan."""

import io
import json
import shlex
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from tacticopt.core.records.commands import (
    cut_options,
    point_options,
    range_options,
    shapes_value,
    spell_features,
)
from tacticopt.core.records.interface import picture_channels
from tacticopt.core.records.knobs import BUCKETS, CUDA_GRAPH, PACKING, Settings, format_settings
from tacticopt.core.records.record import DEFAULT, EXPERT, PACKED, Baseline, Outcome, Record, Trial
from tacticopt.core.records.request import Target
from tacticopt.core.records.tensors import accepted_range
from tacticopt.core.records.timing import Estimate
from tacticopt.core.records.traffic import EXPORTED, WINNER, CallTimes, Traffic
from tacticopt.core.text import counted, format_bytes, format_duration, format_ms
from tacticopt.report.console import print_line, print_row, short_path, text
from tacticopt.store.entry import Entry

if TYPE_CHECKING:
    from tacticopt.core.records.serving import ServingPlan
CAUSES = {
    "precision": "precision",
    "cuda_graph": "CUDA graph",
    "buckets": "buckets",
    "bucket_profiles": "profiles for buckets",
    "packing": "packing",
    "rewrites": "rewrites",
    "build_settings": "build settings",
    "precision_and_rewrites": "precision with rewrites",
    "rewrites_and_settings": "rewrites with build settings",
    "tactics": "tactics",
}
WIDENING = "Other shapes are refused; to widen the range, search with these edited."
_NODES_NAMED = 8
_NOTABLE_TRANSFERS = 0.2
_WIDE = ("float32", "float64")
FIGURE_NAMES = {"median": "median", "p99": "99th percentile", "throughput": "mean, launches queued"}

_ORIGINS = {
    "inputs": "with the shapes of your input sets",
    "optimum": "at the optimum, since the model does not run on resized inputs",
    "served": "with the shapes of --serve",
    "range": "spread over the range; for your own traffic, give --inputs of its shapes or --serve",
}
_CALLERS = {
    WINNER: "through load, from host arrays to host arrays",
    EXPORTED: "as in another runtime, with no buckets or packing",
    EXPERT: "the expert baseline",
    DEFAULT: "the default baseline",
}

RELATIONS = {
    "faster": "faster than",
    "slower": "slower than",
    "same": "the same as",
    "inconclusive": "too close to call against",
}

_STYLES = {"passed": "green", "rejected": "yellow", "failed": "red", "traced": "cyan"}


def summary_text(entry: Entry, status: str, load_call: str, spell: Callable[[str], str]) -> str:
    page, width = io.StringIO(), shutil.get_terminal_size().columns
    console = Console(file=page, width=width, color_system=None, force_jupyter=False)
    print_summary(console, entry, status, load_call, spell=spell)
    return page.getvalue().rstrip()


def print_summary(
    console: Console,
    entry: Entry,
    status: str,
    load_call: str,
    said: Collection[str] = (),
    spell: Callable[[str], str] = str,
) -> None:
    """`said` has the notices that were printed already, and `spell` rewords the flags."""

    def row(label: str, value: str, style: str = "", wrap: bool = True) -> None:
        print_row(console, label, spell(value), style, wrap)

    record, outcome = entry.record, entry.record.outcome
    effort = f"{counted(len(record.trials), 'trial')} in {format_duration(record.effort.spent_s)}"
    when = effort if status == "tuned" else f"{effort}, {record.created[:10]}"
    print_line(console, text(record.model.file_name, "bold"), f" on {record.target}")
    print_line(console, text(f"{status.capitalize()}: {when}", "dim"))
    console.print()
    row("Winner", _winner(record), "bold")
    row("Settings", format_settings(changed_settings(record)) or "the defaults")
    if features := list(spell_features(record.request.features)):
        row("Built with", shlex.join(features))
    recipe = record.winner.recipe
    if record.cause:
        row("Cause", record.cause)
    for label, nodes in (
        ("In FP32", recipe.fp32_nodes),
        ("Not fused", recipe.barriers),
        ("Not 8-bit", recipe.unquantized),
    ):
        if nodes:
            row(label, _named(nodes))
    if counts := Counter(form.partition(":")[0] for form in recipe.forms.values()):
        row("Forms", ", ".join(f"{name} for {counted(n, 'layer')}" for name, n in counts.items()))
    if record.calibration_method:
        row("8-bit scales", record.calibration_method)
    if recipe.profiles:
        row("Profiles", f"one for each of {counted(len(recipe.profiles), 'bucket')}, and the range")
    if recipe.tactics:
        row(
            "Tactics",
            f"pinned for {counted(len(recipe.tactics), 'layer')}, and replayed by rebuilds",
        )
    for role, name, form in interface_rows(record):
        row(role, f"{name} {form}")
    if accepted := accepted_shapes(record):
        row("Range", accepted, wrap=False)
        row("", "MIN:OPT:MAX. " * accepted.startswith("--dim") + WIDENING, "dim")
    if timed := timed_shapes(record):
        row("Timed at", timed, wrap=False)
    if outcome.traffic:
        row("Timed on", describe_traffic(outcome.traffic))
    for label, words in bucket_rows(outcome):
        row(label, words)
    row("Latency", _latency(record), "bold green")
    for served, ms in zip(record.request.served, outcome.served_ms, strict=False):
        point = shapes_value(served.shapes)
        row("", f"{format_ms(ms)} ms at {point}, {served.weight:.0%} of calls")
    if overheads := describe_overheads(record):
        row("", overheads)
    if advice := transfer_advice(record):
        row("", advice, "yellow")
    for name in (DEFAULT, EXPERT):
        if name in outcome.baselines:
            row(f"vs {name}", _comparison(outcome.baselines[name], name == outcome.baseline))
    for index, (role, times) in enumerate(call_rows(outcome)):
        figures = f"mean {format_ms(times.mean_ms)} ms, p99 {format_ms(times.p99_ms)} ms"
        row("" if index else "Whole calls", f"{figures}: {role}")
    if outcome.gains:
        gains = sorted(outcome.gains.items(), key=lambda gain: -gain[1])
        row("Gain from", ", ".join(f"{CAUSES[cause]} {gain:.2f}x" for cause, gain in gains))
    row("Accuracy", str(record.task or record.accuracy), "bold" if record.task else "")
    passed = f"within the tolerance of {record.accuracy.tolerance:g} " if record.task else ""
    row("", passed + describe_evidence(record))
    if calls := record.evidence.repeated_calls:
        row("", describe_repeats(calls))
    if size := describe_size(record.winner):
        row("Size", size)
    for notice in dict.fromkeys(record.notices):
        if notice not in said:
            row("Note", notice, "yellow")
    if above := len({*record.notices} & {*said}):
        row("Note", f"see {counted(above, 'note')} from the search's start", "yellow")
    console.print()
    print_row(console, "Engine", short_path(entry.engine), wrap=False)
    if entry.cache:
        print_row(console, "Cache", short_path(entry.cache), wrap=False)
    print_row(console, "Load it", load_call, "bold", wrap=False)


def changed_settings(record: Record) -> Settings:
    """The winner's settings where they are not the default baseline's, or all if there is none."""
    usual: Settings = {}
    if default := record.outcome.baselines.get(DEFAULT):
        # Only its trial lists the knobs of 8 bits.
        listed = next((each.settings for each in record.trials if each.number == default.trial), {})
        usual = {CUDA_GRAPH: False, BUCKETS: False, PACKING: False, **listed, **default.settings}
    return {k: v for k, v in record.outcome.settings.items() if usual.get(k) != v}


def load_call(reference: str, store: str | None, backend: str | None = None) -> str:
    """The line of Python that loads an entry."""
    keywords = {"store": store, "backend": backend}
    arguments = [json.dumps(reference, ensure_ascii=False)]
    arguments += [f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in keywords.items() if v]
    return f"engine = tacticopt.load({', '.join(arguments)})"


def format_ratio(ratio: Estimate) -> str:
    digits = 3 if 0.9 < ratio.value < 1.1 else 2
    return f"{ratio.value:.{digits}f}x ({ratio.low:.{digits}f} to {ratio.high:.{digits}f})"


def format_latency(latency: Estimate) -> str:
    return f"{format_ms(latency.value)} ms ({format_ms(latency.low)} to {format_ms(latency.high)})"


def _winner(record: Record) -> str:
    outcome = record.outcome
    if outcome.baseline:
        return f"the {outcome.baseline} baseline (trial {outcome.trial}): nothing beat it"
    return f"trial {outcome.trial}"


def _named(nodes: tuple[str, ...]) -> str:
    more = len(nodes) - _NODES_NAMED
    return ", ".join(nodes[:_NODES_NAMED]) + (
        f" and {more} more, in the record" if more > 0 else ""
    )


def describe_size(winner: Trial) -> str:
    sizes = {"on disk": winner.engine_bytes, "of GPU memory": winner.memory_bytes}
    return ", ".join(f"{format_bytes(size)} {where}" for where, size in sizes.items() if size)


def _latency(record: Record) -> str:
    loads, figure = record.outcome.confirmation.loads, name_of_figure(record)
    return f"{format_latency(record.outcome.latency_ms)}: {figure}, 95% interval over {loads} loads"


def name_of_figure(record: Record) -> str:
    objective = record.request.objective
    if record.outcome.traffic:
        return figure_over_traffic(objective)
    return FIGURE_NAMES[objective] + " of the weighted mix" * (len(record.request.served) > 1)


def figure_over_traffic(objective: str) -> str:
    return f"{FIGURE_NAMES['p99'] if objective == 'p99' else 'mean'} over the calls"


def describe_traffic(traffic: Traffic) -> str:
    order = " in mixed order" * (len(traffic.calls) > 1)
    return f"{counted(len(traffic.calls), 'call')}{order}, {_ORIGINS[traffic.origin]}"


def bucket_rows(outcome: Outcome) -> list[tuple[str, str]]:
    rows = []
    if packing := outcome.packing:
        rows.append(("Packing", f"texts share rows, and need {packing.rows_share:.0%} as many"))
    if not (outcome.traffic and outcome.buckets):
        return rows
    sizes = outcome.buckets.sizes.items()
    padded = "; ".join(f"{name} {', '.join(map(str, own))}" for name, own in sizes)
    reasons = outcome.traffic.unpadded.items()
    return [
        *rows,
        ("Buckets", padded or "none, but each shape that recurs keeps its CUDA graph"),
        *(("Not padded", f"{name}, since {reason}") for name, reason in reasons),
    ]


def call_rows(outcome: Outcome) -> list[tuple[str, CallTimes]]:
    """Who made the traffic's calls, in words, and what they took with their transfers."""
    roles = (role for role in _CALLERS if role != EXPORTED or outcome.buckets or outcome.packing)
    return [(_CALLERS[role], outcome.calls[role]) for role in roles if role in outcome.calls]


def describe_overheads(record: Record) -> str | None:
    costs = record.outcome.overheads
    if costs.enqueue_ms is None or costs.upload_ms is None or costs.download_ms is None:
        return None
    return (
        f"besides: upload {costs.upload_ms:.3f} ms, download {costs.download_ms:.3f} ms; "
        f"enqueue {costs.enqueue_ms:.3f} ms"
    )


def transfer_advice(record: Record) -> str | None:
    """The options that would shrink the transfers, where those are over a fifth of the latency."""
    outcome, interface = record.outcome, record.interface
    upload, download = outcome.overheads.upload_ms or 0.0, outcome.overheads.download_ms or 0.0
    if upload + download <= _NOTABLE_TRANSFERS * outcome.median_ms:
        return None
    options = []
    floats = [spec for spec in interface.inputs if spec.dtype in (*_WIDE, "float16")]
    layouts = (
        picture_channels(s, interface.shapes) for s in floats if "mask" not in s.name.lower()
    )
    if any(layout and layout[0] for layout in layouts):
        scaling = "" if record.request.preprocess else " with --preprocess"
        options.append(f"--input-type uint8{scaling}")
    elif any(spec.dtype in _WIDE for spec in floats):
        options.append("--input-type fp16")
    if any(spec.dtype in _WIDE for spec in interface.outputs):
        options.append("--output-type fp16")
    if not options:
        return None
    return (
        f"transfers add {(upload + download) / outcome.median_ms:.0%} to it; "
        f"to move fewer bytes, search with {', or '.join(options)}"
    )


def _comparison(baseline: Baseline, is_winner: bool) -> str:
    if is_winner:
        return "it is this engine"
    relation = RELATIONS[baseline.verdict]
    standing = "" if baseline.standing == "eligible" else f", which is {baseline.standing}"
    latency = format_ms(baseline.latency_ms.value)
    return f"{format_ratio(baseline.speedup)}: {relation} its {latency} ms{standing}"


def describe_repeats(calls: int) -> str:
    return f"its answers held over {calls:,} calls, launched in every way"


def describe_inputs(record: Record) -> str:
    evidence = record.evidence
    # A tokenizer is preprocessing too, and gives nothing but integers.
    takes_pixels = not all(spec.dtype.startswith("int") for spec in record.model.given.inputs)
    has_pictures = record.request.preprocess and takes_pixels and not evidence.made_up_inputs
    noun = "picture" if has_pictures else "sample"
    count, noun = (
        (evidence.samples, noun) if evidence.samples else (evidence.input_sets, "input set")
    )
    if evidence.made_up_inputs:
        return counted(count, f"made-up {noun}")
    return f"{counted(count, noun)} of yours"


def describe_evidence(record: Record) -> str:
    evidence = record.evidence
    words = f"against {evidence.reference} on {describe_inputs(record)}"
    if evidence.resized_sets:
        words += ", and at other shapes"
    if evidence.made_up_inputs:
        return f"{words}; give real ones with --inputs"
    others = evidence.calibration_samples or evidence.calibration_sets
    return words + (f"; calibrated on {counted(others, 'other')}" if others else "")


def trial_line(trial: Trial, defaults: Settings) -> Text:
    """Only the settings that differ from their defaults are shown."""
    changes = {k: v for k, v in trial.settings.items() if defaults.get(k) != v}
    times = trial.screening_ms
    latency = f"{format_ms(times.get(PACKED) or min(times.values()))} ms" if times else ""
    remark = ""
    if trial.same_as is not None:
        remark = f"  (the same engine as trial {trial.same_as})"
    elif trial.status != "passed":
        remark = f"  ({trial.fault})"
    elif trial.unheeded:
        remark = f"  ({len(trial.unheeded)} not heeded)"
    return Text.assemble(
        text(f"trial {trial.number:<3} {trial.origin:<12}"),
        text(f"{trial.status:<9}", _STYLES[trial.status]),
        text(f"{latency:>11}", "bold"),
        text(f"{format_duration(trial.seconds):>7}  ", "dim"),
        text(", ".join([format_settings(changes) or "the defaults", *trial.recipe.in_short()])),
        text(remark, "dim"),
    )


def print_trials(console: Console, trials: Sequence[Trial]) -> None:
    defaults = next((trial.settings for trial in trials if trial.origin == DEFAULT), {})
    for trial in trials:
        print_line(console, trial_line(trial, defaults))


def timed_shapes(record: Record) -> str | None:
    """None where traffic or served shapes were timed."""
    inputs, request = record.model.inputs, record.request
    point = {name: each.opt for name, each in request.shapes.items()}
    point = point or {spec.name: accepted_range(spec, {}).opt for spec in inputs}
    return (
        point_options(inputs, point)
        if point and not (request.served or record.outcome.traffic)
        else None
    )


def accepted_shapes(record: Record) -> str | None:
    """None for an engine of one shape."""
    ranges = record.request.shapes
    has_range = any(each.min != each.max for each in ranges.values())
    return range_options(record.model.inputs, ranges) if has_range else None


def interface_rows(record: Record) -> list[tuple[str, str, str]]:
    """Each tensor's role, name and form, unless the timed shapes say the same."""
    timed = (timed_shapes(record) or "").removeprefix("--shapes ").split(",")
    rows = [row for row in record.interface.describe() if f"{row[1]}:{row[2]}" not in timed]
    cut = cut_options(record.request.starts, record.request.ends)
    return [("Part", record.model.file_name, cut), *rows] if cut else rows


def batch_size(record: Record) -> float | None:
    """The samples in a timed call, if every input and output leads with the same dimension."""
    model, request = record.model, record.request
    leads = {spec.dims[:1] for spec in (*model.inputs, *model.outputs)}
    if len(leads) != 1 or any(len(s.dims) < 2 or s.holds_shape for s in model.inputs):
        return None
    first = model.inputs[0]
    if calls := [each for each in record.outcome.replayed if first.name in each.shapes]:
        return sum(each.weight * each.shapes[first.name][0] for each in calls)
    if not request.served:
        return accepted_range(first, request.shapes).opt[0]
    optimum = accepted_range(first, request.shapes).opt
    return sum(each.weight * each.shapes.get(first.name, optimum)[0] for each in request.served)


def describe_devices(plan: "ServingPlan", target: Target) -> str:
    from tacticopt.core.records.serving import format_rate

    devices = counted(plan.gpus, "machine" if target.backend == "cpu" else "GPU")
    total = format_rate(plan.gpus * plan.rate_per_s)
    return f"{devices} like this one for {total} requests/s, each taking an equal share"
