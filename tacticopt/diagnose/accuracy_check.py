"""The accuracy half of `verify`: the engine on its stored sets, or on the user's dataset."""

import shlex
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tacticopt.accuracy.choice import Choice, Circumstances, choose_gates
from tacticopt.accuracy.kinds import Gates, parse_gates
from tacticopt.accuracy.recorded import gate_of, kept_sets_tolerance, left_out
from tacticopt.accuracy.wandering import RepeatGate
from tacticopt.backends.repeating import CHECKING_S, Repeater, varied_sets
from tacticopt.core.arrays.samples import Samples, SavedSamples
from tacticopt.core.arrays.saved_sets import SavedSets
from tacticopt.core.errors import InputError
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.record import Accuracy
from tacticopt.core.records.tensors import Arrays
from tacticopt.core.user_code import is_importable
from tacticopt.data.dataset import Batch
from tacticopt.data.engine_inputs import EngineInputs
from tacticopt.data.validation_sets import save_batches
from tacticopt.diagnose.subjects import MOST_IN_MEMORY, Setting, Subject
from tacticopt.reference.outputs import reporting, write_reference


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
    setting: Setting
    model: str | None
    # With no gates and no tolerance, the entry's own apply.
    gates: Sequence[str]
    tolerance: float | None
    progress: Progress
    keeps_sets: bool = False

    def run(self) -> Checked:
        entry = self.subject.require_entry()
        if (dataset := self.subject.dataset(self.setting)) is None:
            samples = SavedSamples(entry.checked_samples())
            return self._judge(*entry.checked_sets(), samples, are_stored=True)
        model = self.subject.require_model(self.model)
        is_on_cpu = self.subject.runtime.target.backend == "cpu"
        plugins = self.subject.plan.plugins if is_on_cpu else ()
        with tempfile.TemporaryDirectory() as scratch:
            inputs, outputs = Path(scratch, "inputs.npz"), Path(scratch, "reference.npz")
            sets, saved = save_batches(inputs, dataset, len(dataset), self.progress)
            on_set = reporting(self.progress, len(sets))
            if not write_reference(model, inputs, outputs, False, plugins, on_set):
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
        narrowed = EngineInputs(record.request.input_types, self.setting.notify)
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
