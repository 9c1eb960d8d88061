"""Running one engine over input sets in growing chunks, and judging each while the next runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tacticopt.accuracy.gate import Judgement
from tacticopt.accuracy.wandering import RepeatGate
from tacticopt.backends.disagreements import Disagreement
from tacticopt.backends.protocol import Plan
from tacticopt.core.arrays.saved_sets import SavedSets, load_sets
from tacticopt.core.records.knobs import PRECISION
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.recipe import eight_bit_type
from tacticopt.core.records.record import Accuracy
from tacticopt.core.records.tensors import Arrays
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.workers.job_specs import RunJob
from tacticopt.workers.jobs import Step

# Starts a job, and returns a function that waits for it, given seconds beyond the usual timeout.
Submit = Callable[[RunJob], Callable[[float], Step]]

_FIRST_CHUNK = 4
_LARGEST_CHUNK = 32
# A verdict may cost as much as the whole judgement, so it is asked only after the first chunks.
_EARLY_VERDICTS = 4
_PATIENCE = 6


@dataclass
class EngineCheck:
    plan: Plan
    indexes: Sequence[int]
    sets: ValidationSets
    reference: SavedSets
    judgement: Judgement
    # The outputs go into files of this name, with a number.
    outputs: Path
    progress: Progress
    # A candidate's first check may drop it early, and saves its runtime cache.
    is_first: bool
    repeat_gate: RepeatGate
    _dropped_after: int | None = None
    _disagreement: tuple[Disagreement, list[Arrays]] | None = None

    def __post_init__(self) -> None:
        self._chunks: list[tuple[int, ...]] = []
        rest, size = tuple(self.indexes), _FIRST_CHUNK
        while rest:
            # A short rest is not worth a job of its own.
            size = len(rest) if len(rest) <= size + _FIRST_CHUNK else size
            self._chunks.append(rest[:size])
            rest, size = rest[size:], min(_LARGEST_CHUNK, sum(map(len, self._chunks)))

    def first_job(self) -> RunJob:
        return self._job(0)

    def finish(self, step: Step, submit: Submit) -> Step:
        """Go on from the first job's step. Returns the last job's, with the seconds of all."""
        seconds, done = step.seconds, 0
        for number, chunk in enumerate(self._chunks):
            has_more = number + 1 < len(self._chunks)
            wait = submit(self._job(number + 1)) if has_more else None
            path = self._job(number).outputs
            expected, samples = self.reference.select(chunk), self.sets.samples(chunk)
            self.judgement.add(expected, SavedSets(path), samples)
            path.unlink()
            self.progress.advance("Judging", done := done + len(chunk), len(self.indexes))
            if wait is None:
                last = self._job(number)
                break
            # An 8-bit engine's error is advice on the tolerance, and steers the engine's repair.
            is_float = not eight_bit_type(self.plan.settings.get(PRECISION))
            may_drop = self.is_first and is_float and number < _EARLY_VERDICTS
            is_hopeless = may_drop and self.judgement.is_hopeless()
            step = wait(_PATIENCE * step.seconds)
            seconds += step.seconds
            if is_hopeless:
                self._dropped_after = done
                if (last := self._job(number + 1)).has_more:
                    step = submit(replace(last, count=0, has_more=False))(0.0)
                    seconds += step.seconds
                last.outputs.unlink()
                break
        if step.disagreement:
            self._disagreement = step.disagreement, load_sets(last.disagreeing)
        last.disagreeing.unlink()
        return replace(step, seconds=seconds)

    def accuracy(self) -> Accuracy:
        accuracy = replace(self.judgement.accuracy(), dropped_after=self._dropped_after)
        if not self._disagreement:
            return accuracy
        found, answers = self._disagreement
        reference = self.reference[self.indexes[found.index]]
        return self.repeat_gate.judge(accuracy, reference, answers, found.launches)

    def _job(self, number: int) -> RunJob:
        outputs = self.outputs.with_stem(f"{self.outputs.stem}-{number}")
        has_more = number + 1 < len(self._chunks)
        sets, count = None if number else tuple(self.indexes), len(self._chunks[number])
        return RunJob(self.plan, outputs, not self.is_first, sets, count, has_more)
