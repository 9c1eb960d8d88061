"""`verify`: a regression check of an entry's accuracy and latency against its record."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from tacticopt.core.records.progress import Progress
from tacticopt.core.records.record import Accuracy, wanders
from tacticopt.core.records.request import Request
from tacticopt.core.records.timing import Estimate, Overheads, Verdict
from tacticopt.core.text import format_ms
from tacticopt.diagnose.accuracy_check import AccuracyCheck
from tacticopt.diagnose.bench import BenchPlan, lane_name, race_subjects
from tacticopt.diagnose.findings import Difference, differences, state_under_load
from tacticopt.diagnose.findings_part import Finding
from tacticopt.diagnose.locate import Departure, Locator
from tacticopt.diagnose.subgraphs import SubgraphExtractor
from tacticopt.diagnose.subjects import Setting, Subject
from tacticopt.measure.statistics import estimate, unpaired_speedup, verdict

# Default slowdown margins. Separate runs differ by more than two loads do, most of all on a CPU.
_GPU_MARGIN = 0.10
_CPU_MARGIN = 0.50
# Shorter waits are host jitter. Another process's GPU time slice is far longer.
_SHORTEST_WAIT_MS = 0.1


@dataclass(frozen=True)
class Questions:
    model: str | None = None
    tolerance: float | None = None
    max_slowdown: float | None = None
    locate: bool = False
    precision: str | None = None
    gates: tuple[str, ...] = ()


@dataclass(frozen=True)
class Verification:
    entry: Path
    accuracy: Accuracy
    recorded_ms: Estimate
    latency_ms: Estimate
    # The part of the latency that a launch waits for the GPU, beyond the wait when it was tuned.
    waiting_ms: float
    # The current speed against the record's, judged with the margin `max_slowdown`.
    speedup: Estimate
    verdict: Verdict
    max_slowdown: float
    differences: tuple[Difference, ...]
    departure: Departure | None
    findings: tuple[Finding, ...]
    notices: tuple[str, ...] = ()
    # The calls that were made to see that its answers repeat.
    repeated_calls: int = 0

    @property
    def regressions(self) -> list[str]:
        checks = {"accuracy": not self.accuracy.passed, "latency": self.verdict == "slower"}
        return [name for name, has_failed in checks.items() if has_failed]


def verify(
    subject: Subject, setting: Setting, questions: Questions, progress: Progress | None = None
) -> Verification:
    entry = subject.require_entry()
    record = entry.record
    tolerance = record.request.tolerance if questions.tolerance is None else questions.tolerance
    margin = questions.max_slowdown
    if margin is None:
        margin = _CPU_MARGIN if record.target.backend == "cpu" else _GPU_MARGIN

    asked = questions.model, questions.gates, questions.tolerance
    locates = bool(questions.locate or questions.precision)
    checked = AccuracyCheck(subject, setting, *asked, progress or Progress(), locates).run()
    accuracy = checked.accuracy

    recorded = record.outcome.confirmation.lanes[record.outcome.lane].figures
    as_tuned = replace(subject, workload=entry.workload())
    # A slowdown must show twice, so that one bad moment fails nobody's pipeline.
    for seed in range(2):
        race = race_subjects([as_tuned], BenchPlan(record.request.objective, seed=seed))
        waiting_ms = _new_waiting(as_tuned, record.outcome.overheads)
        figures = [figure + waiting_ms for figure in race.lanes[lane_name(0)].figures]
        ratio = unpaired_speedup(recorded, figures)
        if verdict(ratio, margin) != "slower":
            break
    then = record.environment | state_under_load(record.outcome.confirmation.conditions)
    now = subject.runtime.environment() | state_under_load(race.conditions)
    changed = differences(then, {name: now.get(name) for name in then})

    departure, findings = None, []
    if verdict(ratio, margin) == "slower":
        findings.append(_slower(ratio, waiting_ms, changed, subject.label))
    if wanders(accuracy):
        findings.append(_wandering(accuracy))
    elif locates:
        locator = Locator.of(
            subject, SubgraphExtractor(subject.require_model(questions.model)), setting
        )
        departure = locator.locate(checked.sets, tolerance, questions.precision)
        if departure:
            findings.append(departure.finding)
        elif not accuracy.passed:
            findings.append(_not_reproduced(record.request))
    elif not accuracy.passed:
        evidence = f"The engine's outputs are wrong: {accuracy}."
        findings.append(Finding("inaccurate", evidence, "Add --locate to find where it begins."))
    return Verification(
        entry.folder,
        accuracy,
        record.outcome.latency_ms,
        estimate(figures),
        waiting_ms,
        ratio,
        verdict(ratio, margin),
        margin,
        tuple(changed),
        departure,
        tuple(findings),
        tuple(checked.notices),
        checked.repeated_calls,
    )


def _new_waiting(subject: Subject, recorded: Overheads) -> float:
    """How much longer a launch waits for the GPU than when the engine was tuned.

    Device time misses this wait: an engine shorter than a time slice runs at full speed once it is
    scheduled.
    """
    if recorded.wait_ms is None:
        return 0.0
    with subject.loaded() as (session, _):
        more_ms = (session.overheads().wait_ms or 0.0) - recorded.wait_ms
    return more_ms if more_ms >= _SHORTEST_WAIT_MS else 0.0


def _slower(ratio: Estimate, waiting_ms: float, changed: list[Difference], label: str) -> Finding:
    suspects = [f"{d.name} went from {d.before} to {d.after}" for d in changed if d.may_slow]
    evidence = f"The engine takes {1 / ratio.value:.2f} times as long as when it was tuned"
    if waiting_ms:
        evidence += f", with {format_ms(waiting_ms)} ms of waiting for its turn on the GPU"
    if suspects:
        advice = "Undo that if you can. If it is here to stay, search again with --force."
        return Finding("slower", f"{evidence}; since then {', and '.join(suspects)}.", advice)
    return Finding(
        "slower",
        f"{evidence}, though nothing that can be read here has changed for the worse.",
        f"Watch it over time with: tacticopt bench {shlex.quote(label)} --duration 30s",
    )


def _wandering(accuracy: Accuracy) -> Finding:
    return Finding(
        "wandering",
        f"The engine is wrong on only some calls, as after a race between its kernels: {accuracy}.",
        "Do not serve it. Search again with --force, which stores no such engine.",
    )


def _not_reproduced(request: Request) -> Finding:
    rounding = ", or in the rounding to its input and output types"
    return Finding(
        "not-reproduced",
        "Built again with its inner tensors as outputs, the model is right, so the error lies in "
        "a fusion or a tactic of this one engine"
        f"{rounding if request.input_types or request.output_types else ''}.",
        "Search again with --force and these inputs.",
    )
