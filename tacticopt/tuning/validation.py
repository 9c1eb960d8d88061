"""The reference outputs of a search, and the accuracy gate's verdict on each candidate."""

import shutil
from itertools import chain
from pathlib import Path

from tacticopt.accuracy.gate import Gate
from tacticopt.core.errors import InputError
from tacticopt.core.knobs import PRECISION, Settings
from tacticopt.core.progress import Progress
from tacticopt.core.recipe import eight_bit_type
from tacticopt.core.record import Accuracy, Evidence
from tacticopt.core.saved_sets import SavedSets, save_sets
from tacticopt.core.source import Source
from tacticopt.core.tensors import format_shape
from tacticopt.data.dataset import Dataset
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.reference.outputs import (
    ONNX_RUNTIME,
    check_reference,
    compute_reference,
    write_reference,
)
from tacticopt.store.entry import INPUTS_FILE, REFERENCE_FILE, TIMING_INPUTS_FILE
from tacticopt.tuning.candidates import CandidateFiles
from tacticopt.tuning.host_checks import random_operators, unrepeatable
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.job_specs import BuildJob, InspectJob, RunJob
from tacticopt.workers.jobs import Jobs

_KEPT_BYTES = 64 << 20


def _engine_origin(backend: str) -> str:
    """TensorRT-RTX multiplies in TF32 whatever its flag says."""
    return "a TF32 engine" if backend == "tensorrt-rtx" else "an FP32 engine"


class Validator:
    def __init__(
        self,
        source: Source,
        dataset: Dataset | None,
        workers: WorkerGroup,
        candidates: CandidateFiles,
        progress: Progress,
        timeout_s: float,
    ) -> None:
        """Refuses, before any trial, a model that cannot be built or judged."""
        model, request, files = source.model, source.request, workers.job_inputs
        self._source = source
        self._gate = Gate(model.outputs, request.gates, request.tolerance)
        self._is_on_cpu = workers.facts.target.backend == "cpu"
        self._custom_operators = source.plugins if self._is_on_cpu else ()
        self.sets = sets = ValidationSets(files.inputs, dataset, model.inputs, request)
        save_sets(files.timing_inputs, (sets.all[index] for index in sets.timed))
        self.notices: list[str] = []

        reference = source.scratch / "all-reference.npz"
        self._origin = ONNX_RUNTIME
        with workers.first_device():
            inspection = workers.submit(Jobs.inspect, InspectJob())
            has_reference = self._write_host_reference(reference)
            self.notices += inspection(timeout_s)
            if not has_reference:
                self._origin = _engine_origin(workers.facts.target.backend)
                self.notices.append(
                    f"ONNX Runtime cannot run this model, so the reference is {self._origin}."
                )
                progress.stage("Building an engine for the reference")
                self._write_engine_reference(reference, workers, candidates, timeout_s)
        self._reference = SavedSets(reference)
        self.notices += check_reference(self._reference)
        if has_reference:
            self._check_repeatable()

    def judge(self, outputs: Path, settings: Settings) -> Accuracy:
        first = self._first_validating(settings)
        sides = self._reference[first:], SavedSets(outputs)[first:]
        accuracy = self._gate.judge(*sides, self.sets.labels[first:])
        outputs.unlink()
        return accuracy

    def evidence(self, settings: Settings) -> Evidence:
        first, sets = self._first_validating(settings), self.sets
        resized = len(sets.all) - sets.own_count
        return Evidence(self._origin, sets.is_synthetic, sets.own_count - first, resized, first)

    def save_for_entry(self, settings: Settings) -> list[Path]:
        """Save the first sets and their reference, to check an entry without its model."""
        first, timed = self._first_validating(settings), self.sets.timed
        inputs, reference = self.sets.all[first:], self._reference[first:]
        size = kept = 0
        for pair in zip(inputs, reference, strict=True):
            size += sum(array.nbytes for arrays in pair for array in arrays.values())
            if kept and size > _KEPT_BYTES:
                break
            kept += 1
        contents = {INPUTS_FILE: iter(inputs[:kept]), REFERENCE_FILE: iter(reference[:kept])}
        if timed != [first]:
            contents[TIMING_INPUTS_FILE] = (self.sets.all[index] for index in timed)
        paths = [self._source.scratch / name for name in contents]
        for path, sets in zip(paths, contents.values(), strict=True):
            # An earlier generation may hold a link to a file left here.
            path.unlink(missing_ok=True)
            save_sets(path, sets)
        return paths

    def _first_validating(self, settings: Settings) -> int:
        """Index of the first validation batch. Earlier batches were used for calibration."""
        quantizes = eight_bit_type(settings.get(PRECISION)) and not self._source.model.quantized
        return self.sets.first_held_out if quantizes else 0

    def _write_host_reference(self, destination: Path) -> bool:
        """Compute the reference, dropping resized sets that break an undeclared shape rule."""
        try:
            return self._run_on_host(self.sets.all.path, destination)
        except InputError:
            resized = range(self.sets.own_count, len(self.sets.all))
            broken = [n for n in resized if n not in self.sets.timed and not self._runs(n)]
            if not broken:
                raise
        for arrays in map(self.sets.all.__getitem__, broken):
            shapes = ", ".join(f"{n} {format_shape(a.shape)}" for n, a in arrays.items())
            self.notices.append(
                f"The model does not run on resized inputs of {shapes}, so accuracy is not "
                "checked there. Add a set of those shapes to --inputs."
            )
        self.sets.drop(broken)
        return self._run_on_host(self.sets.all.path, destination)

    def _runs(self, index: int) -> bool:
        try:
            compute_reference(
                self._source.path, [self.sets.all[index]], True, self._custom_operators
            )
        except InputError:
            return False
        return True

    def _run_on_host(self, inputs: Path, outputs: Path) -> bool:
        made_up = self.sets.is_synthetic
        return write_reference(self._source.path, inputs, outputs, made_up, self._custom_operators)

    def _check_repeatable(self) -> None:
        """Refuse a random model that fails the gate against itself, as every candidate would."""
        model, sets = self._source.model, self.sets.all
        if not random_operators(model):
            return
        # Every new session repeats a seed's random numbers, so only a second pass differs.
        keeps_seeds = self._is_on_cpu
        inputs, outputs = (self._source.scratch / f"again-{side}.npz" for side in ("in", "out"))
        save_sets(inputs, sets if keeps_seeds else chain(sets, sets))
        if not self._run_on_host(inputs, outputs):
            return
        accuracy = self._gate.judge(self._reference, SavedSets(outputs)[-len(sets) :])
        if not accuracy.passed:
            raise unrepeatable(model, accuracy, keeps_seeds)

    def _write_engine_reference(
        self, destination: Path, workers: WorkerGroup, candidates: CandidateFiles, timeout_s: float
    ) -> None:
        folder = self._source.scratch / "reference-engine"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        settings = workers.reference_settings(self._source.model)
        workers.call(Jobs.build, BuildJob(settings, folder), timeout_s)
        workers.call(Jobs.run, RunJob(candidates.plan(folder, settings), destination), timeout_s)
        shutil.rmtree(folder)
