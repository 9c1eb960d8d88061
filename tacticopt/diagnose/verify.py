"""`verify`: a regression check of an entry's accuracy and latency against its record.

Accuracy is judged on the entry's stored sets, or on the user's dataset.
"""

import shlex
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tacticopt.accuracy.choice import Choice, Circumstances, choose_gates
from tacticopt.accuracy.gate import gate_of, kept_sets_tolerance, left_out
from tacticopt.accuracy.kinds import Gates, parse_gates
from tacticopt.accuracy.wandering import RepeatGate
from tacticopt.backends.repeating import CHECKING_S, Repeater, varied_sets
from tacticopt.core.arrays.saved_sets import Samples, SavedSamples, SavedSets
from tacticopt.core.errors import InputError
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.record import Accuracy, wanders
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import Arrays
from tacticopt.core.records.timing import Estimate, Overheads, Verdict
from tacticopt.core.text import format_ms
from tacticopt.core.user_code import is_importable
from tacticopt.data.dataset import Batch
from tacticopt.data.validation_sets import EngineInputs, save_batches
from tacticopt.diagnose.bench import BenchPlan, lane_name, race_subjects
from tacticopt.diagnose.findings import Difference, Finding, differences, state_under_load
from tacticopt.diagnose.subjects import MOST_IN_MEMORY, DiagnoseOptions, Subject
from tacticopt.measure.statistics import estimate, unpaired_speedup, verdict
from tacticopt.reference.outputs import reporting, write_reference

if TYPE_CHECKING:
    from tacticopt.diagnose.locate import Departure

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
    departure: "Departure | None"
    findings: tuple[Finding, ...]
    notices: tuple[str, ...] = ()
    # The calls that were made to see that its answers repeat.
    repeated_calls: int = 0

    @property
    def regressions(self) -> list[str]:
        checks = {"accuracy": not self.accuracy.passed, "latency": self.verdict == "slower"}
        return [name for name, has_failed in checks.items() if has_failed]


def verify(
    subject: Subject,
    options: DiagnoseOptions,
    questions: Questions,
    progress: Progress | None = None,
) -> Verification:
    entry = subject.require_entry()
    record = entry.record
    tolerance = record.request.tolerance if questions.tolerance is None else questions.tolerance
    margin = questions.max_slowdown
    if margin is None:
        margin = _CPU_MARGIN if record.target.backend == "cpu" else _GPU_MARGIN

    asked = questions.model, questions.gates, questions.tolerance
    locates = bool(questions.locate or questions.precision)
    checked = AccuracyCheck(subject, options, *asked, progress or Progress(), locates).run()
    accuracy = checked.accuracy

    recorded = record.outcome.confirmation.lanes[record.outcome.lane].figures
    as_tuned = subject.as_tuned()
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
        from tacticopt.diagnose.locate import Locator
        from tacticopt.diagnose.subgraphs import SubgraphExtractor

        locator = Locator.of(
            subject, SubgraphExtractor(subject.require_model(questions.model)), options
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


@dataclass(frozen=True)
class Checked:
    accuracy: Accuracy
    notices: list[str]
    # With `keeps_sets`, the first of the model's input sets, for finding where an error begins.
    sets: list[Arrays]
    repeated_calls: int


@dataclass(frozen=True)
class AccuracyCheck:
    subject: Subject
    options: DiagnoseOptions
    model: str | None
    # With no gates and no tolerance, the entry's own apply.
    gates: Sequence[str]
    tolerance: float | None
    progress: Progress
    keeps_sets: bool = False

    def run(self) -> Checked:
        entry = self.subject.require_entry()
        if (dataset := self.subject.dataset(self.options)) is None:
            samples = SavedSamples(entry.checked_samples())
            return self._judge(*entry.checked_sets(), samples, are_stored=True)
        model = self.subject.require_model(self.model)
        is_on_cpu = self.subject.runtime.target.backend == "cpu"
        plugins = self.subject.plan.plugins if is_on_cpu else ()
        with tempfile.TemporaryDirectory() as scratch:
            inputs, outputs = Path(scratch, "inputs.npz"), Path(scratch, "reference.npz")
            sets, saved = save_batches(inputs, dataset, len(dataset), self.progress)
            on_set = reporting(self.progress, len(sets))
            ignored = entry.record.interface.ignored_padding
            if not write_reference(model, inputs, outputs, False, plugins, on_set, ignored):
                raise InputError(
                    f"ONNX Runtime cannot run {model.name}, so new inputs have no reference.",
                    "Leave out --inputs, or search again with them.",
                )
            return self._judge(sets, SavedSets(outputs), SavedSamples(saved), are_stored=False)

    def _judge(
        self,
        sets: Sequence[Arrays],
        reference: Sequence[Arrays],
        samples: Iterable[Samples],
        are_stored: bool,
    ) -> Checked:
        record = self.subject.require_entry().record
        given = parse_gates(self.gates, record.model.outputs)
        # The entry's own gate, named without an output, goes back to the outputs that it had.
        if all("=" not in each and each in record.gates.values() for each in self.gates):
            given = replace(given, kinds={n: k for n, k in given.kinds.items() if ":" not in k})
        tolerance = record.request.tolerance
        if are_stored and not given.kinds:
            choice, tolerance = Choice(record.gates, []), kept_sets_tolerance(record)
        else:
            # What the entry's gates took stays theirs, unless this command names others.
            named = [*given.named, *(name for name in record.gates if name not in given.kinds)]
            is_made_up = are_stored and record.evidence.made_up_inputs
            known = Circumstances(record.model.inputs, is_made_up, named=named)
            choice = choose_gates(record.request.gates | given.kinds, reference, samples, known)
        if self.tolerance is not None:
            tolerance = self.tolerance
            Gates(choice.kinds).check_tolerance(tolerance)
        judgement = gate_of(record, choice.kinds, tolerance, given.functions).begin()
        narrowed = EngineInputs(record.request.input_types, self.options.notify)
        sizes: list[int] = []

        def for_engine(arrays: Arrays) -> Arrays:
            return arrays if are_stored else narrowed(Batch(arrays))

        with self.subject.loaded() as (session, _):

            def outputs() -> Iterable[Arrays]:
                for done, arrays in enumerate(sets, 1):
                    sizes.append(sum(array.nbytes for array in arrays.values()))
                    yield session.run(for_engine(arrays))
                    self.progress.advance("Judging", done, len(sets))

            judgement.add(reference, outputs(), samples)
        varied = {index: for_engine(sets[index]) for index in varied_sets(sizes)}
        repeater = Repeater(self.subject.runtime, self.subject.plan, varied)
        repeater.run(CHECKING_S)
        accuracy = judgement.accuracy()
        if found := repeater.disagreements.widest:
            answers, expected = repeater.disagreements.answers, reference[found.index]
            gate = RepeatGate(record.model, record.target)
            accuracy = gate.judge(accuracy, expected, answers, found.launches)
        notices = [*choice.notices, *(() if are_stored else judgement.notices())]
        notices += map(_left_out_notice, left_out(choice.kinds, given.functions))
        total = record.evidence.input_sets + record.evidence.resized_sets
        if are_stored and self.subject.require_entry().has_stand_ins:
            notices.append(
                "This copy of the entry has made-up inputs, and the outputs that it should give "
                "for them. To check it on real ones, give --inputs."
            )
        elif are_stored and len(sets) < total:
            notices.append(
                f"The entry keeps {len(sets)} of the {total} input sets that it passed on, so "
                "only those were run. To run them all, give --inputs."
            )
        wanted = sets[: MOST_IN_MEMORY if self.keeps_sets else 0]
        first = [self.subject.for_model(arrays) if are_stored else arrays for arrays in wanted]
        return Checked(accuracy, notices, first, repeater.calls)


def _left_out_notice(kind: str) -> str:
    checked = "its outputs are checked only for their shapes and for NaN"
    if is_importable(kind):
        return (
            f"The gate {kind} is left out, since code runs only if you name it: {checked}. "
            f"If you trust it, add --gate {shlex.quote(kind)}"
        )
    return (
        f"The gate {kind} was a Python object, and is left out: {checked}. "
        "Name it with --gate module:function."
    )
