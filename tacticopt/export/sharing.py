"""An entry as it may be handed on: with stand-ins, and with nothing of the user's own inputs."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tacticopt.accuracy.gate import gate_of, kept_sets_tolerance, without_samples
from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.protocol import Session
from tacticopt.core.arrays.saved_sets import SavedSamples, SavedSets, save_sets
from tacticopt.core.errors import BackendError, InputError
from tacticopt.core.files import sha256_file
from tacticopt.core.records.knobs import PRECISION
from tacticopt.core.records.recipe import quantized_type
from tacticopt.core.records.record import Record
from tacticopt.core.records.tensors import Arrays
from tacticopt.measure.race import caveats
from tacticopt.store.archive import Contents, as_stored
from tacticopt.store.entry import (
    INPUTS_FILE,
    REFERENCE_FILE,
    STAND_IN_FILES,
    STAND_IN_NOTICE,
    Entry,
)
from tacticopt.tuning.stored import with_dimensions, with_session
from tacticopt.tuning.validation.stand_ins import blank_outputs, save_stand_ins

# These judge any outputs, as a user's own gate may. A task's metric finds little to judge in noise.
_GATES_FOR_NOISE = ("abs", "cosine", "l2")
# How far an engine in floats may be from its model on noise, which it was never judged on.
_ROUNDING_ON_NOISE = 0.1


@dataclass(frozen=True)
class _StandIns:
    inputs: Path
    outputs: Path
    # The error that the engine may have against these outputs.
    allowance: float = 0.0


@dataclass(frozen=True)
class Sharing:
    choice: BackendChoice
    # The model's file, if the user names it.
    model: str | None
    scratch: Path
    notify: Callable[[str], None]

    def contents(self, entry: Entry) -> Contents:
        """What an archive holds of the entry."""
        entry = self.with_dimensions(entry)
        if not entry.has_real_inputs:
            return as_stored(entry)
        record, stand_ins = entry.record, self._stand_ins(entry)
        for name in blank_outputs(SavedSets(stand_ins.outputs)):
            self.notify(
                f"On made-up inputs, {name!r} is empty, zero or NaN. "
                "To check it on the serving host, give `verify` --inputs."
            )
        # Not the calibration, whose means and peaks by channel can spell out a sample.
        own = filter(None, [*entry.engine_files, record.cache_file, *entry.packed_files])
        sets = {INPUTS_FILE: stand_ins.inputs, REFERENCE_FILE: stand_ins.outputs}
        checksums = {name: record.files[name] for name in own}
        files = {name: entry.folder / name for name in checksums} | sets
        checksums |= {name: sha256_file(path) for name, path in sets.items()}
        record = replace(record, files=dict(sorted(checksums.items())))
        return Contents(_for_stand_ins(record, stand_ins.allowance), files)

    def with_dimensions(self, entry: Entry) -> Entry:
        """Ask here about a batch axis that the record lacks: the serving host has no model."""
        record = entry.record
        located = replace(record, model_path=self.model or record.model_path)
        found = with_dimensions(replace(entry, record=located), self.choice).record.dimensions
        return replace(entry, record=replace(record, dimensions=found))

    def warm_up_sets(self, entry: Entry) -> Sequence[Arrays]:
        """Made-up inputs that are known to run, if there are any."""
        if sets := entry.made_up_inputs():
            return sets
        with suppress(InputError):
            return SavedSets(self._stand_ins(entry).inputs)
        return []

    def _stand_ins(self, entry: Entry) -> _StandIns:
        if STAND_IN_FILES[0] in entry.record.files:
            inputs, outputs = map(entry.verified, STAND_IN_FILES)
            return _StandIns(inputs, outputs)
        entry.verify_all()
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        if found := self._from_engine(entry, folder) or self._from_model(entry, folder):
            return found
        raise InputError(
            f"{entry.folder} keeps your real inputs, and made-up ones cannot take their place: "
            "neither its engine nor its model runs on them here.",
            f"Export it on a machine with {entry.record.target}, or give the model of an engine in "
            "floats with --model. To ship the real inputs, add --with-inputs.",
        )

    def _from_engine(self, entry: Entry, folder: Path) -> _StandIns | None:
        def save(session: Session) -> list[Path]:
            def run(inputs: Path, outputs: Path) -> None:
                save_sets(outputs, map(session.run, SavedSets(inputs)))

            _check_still_right(entry, session.run)
            return save_stand_ins(entry.record.interface, entry.folder, folder, run)

        files = with_session(entry, self.choice, save)
        return _StandIns(files[0], files[1]) if files else None

    def _from_model(self, entry: Entry, folder: Path) -> _StandIns | None:
        # These need onnx and ONNX Runtime, which the other ways do not.
        from tacticopt.cuts.keeping import find_graph
        from tacticopt.reference.outputs import compute_reference

        record = entry.record
        if quantized_type(record.outcome.settings.get(PRECISION)):
            return None
        try:
            model = find_graph(entry, self.model, record.given_path)
        except InputError:
            return None

        def run(inputs: Path, outputs: Path) -> None:
            sets = map(record.interface.to_model, SavedSets(inputs))
            ignored = record.interface.ignored_padding
            if not (found := compute_reference(model, sets, made_up=True, ignored=ignored)):
                raise BackendError("ONNX Runtime cannot run the model.")
            save_sets(outputs, found)

        files = save_stand_ins(record.interface, entry.folder, folder, run)
        return _StandIns(files[0], files[1], _ROUNDING_ON_NOISE) if files else None


def _check_still_right(entry: Entry, run: Callable[[Arrays], Arrays]) -> None:
    record, (inputs, reference) = entry.record, entry.checked_sets()
    gate = gate_of(record, record.gates, kept_sets_tolerance(record), {})
    accuracy = gate.judge(reference, map(run, inputs), SavedSamples(entry.checked_samples()))
    if not accuracy.passed:
        raise InputError(
            f"The engine of {entry.folder} fails on the inputs that it passed on: {accuracy}.",
            "Find the cause with `tacticopt verify`, or search again with --force.",
        )


def _for_stand_ins(record: Record, allowance: float) -> Record:
    """The record with a gate for the stand-ins, and no text that may name or quote a sample."""
    gates = {n: kind for n, kind in record.gates.items() if kind in _GATES_FOR_NOISE or ":" in kind}
    trials = (
        replace(t, accuracy=t.accuracy and without_samples(t.accuracy)) for t in record.trials
    )
    return replace(
        record,
        evidence=replace(record.evidence, gates=gates, kept_sets_error=allowance),
        accuracy=without_samples(record.accuracy),
        task=record.task and replace(record.task, changed=()),
        trials=tuple(trials),
        notices=(*caveats(record.outcome.confirmation), STAND_IN_NOTICE),
    )
