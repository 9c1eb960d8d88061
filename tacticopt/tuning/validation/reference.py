"""The reference outputs of a search: ONNX Runtime's, or else those of the most exact engine.

They are kept beside the search, for its later runs and the model's other searches.
"""

import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tacticopt.accuracy.gate import Gate
from tacticopt.accuracy.wandering import random_operators
from tacticopt.backends.protocol import EngineFiles
from tacticopt.core.arrays.checks import check_shapes
from tacticopt.core.arrays.saved_sets import SavedSets, load_sets, save_sets
from tacticopt.core.errors import BackendError, InputError
from tacticopt.core.files import sha256_file
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.record import Dimension, Record
from tacticopt.core.records.request import DEFAULT_TOLERANCE
from tacticopt.core.records.tensors import Arrays
from tacticopt.core.serial import digest
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.reference.outputs import (
    check_reference,
    compute_reference,
    keeping_open,
    onnx_runtime_title,
    reporting,
    write_reference,
)
from tacticopt.store.store import Slot
from tacticopt.tuning.candidates import CandidateFiles
from tacticopt.tuning.validation.host_checks import (
    BatchProbe,
    Findings,
    Run,
    ask_host,
    check_range,
    check_repeatable,
    is_coarse,
    run_on_host,
    telling_sets,
)
from tacticopt.tuning.validation.packing_proof import PackingProbe
from tacticopt.tuning.validation.padding_proof import PaddingProbe, Proof
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.job_specs import BuildJob, InspectJob, RunJob
from tacticopt.workers.jobs import Jobs

# A finished search keeps no more than this, as a detector's raw outputs may be many gigabytes.
_MOST_KEPT_BYTES = 2 << 30

# With more sets than these, resized ones are tried first, so that none fails after all the others.
_FEW_SETS = 16
_ROUNDED_SETS = 4
_ENGINE_FOLDER = "reference-engine"


@dataclass(frozen=True)
class ReferenceCache:
    """A file's name is the hash of all that its content depends on, and then its checksum."""

    own: Slot
    others: Sequence[Slot]

    def find(self, identity: str) -> Path | None:
        for slot in (self.own, *self.others):
            # Another search's folder may be pruned, or lie where no link can be made.
            with suppress(OSError):
                for path in slot.references.glob(f"{identity}.*.npz"):
                    if path.name == f"{identity}.{sha256_file(path)}.npz":
                        if slot != self.own:
                            os.link(path, self._emptied() / path.name)
                        return self.own.references / path.name
        return None

    def add(self, identity: str, file: Path) -> Path:
        return file.replace(self._emptied() / f"{identity}.{sha256_file(file)}.npz")

    def trim(self) -> None:
        for path in self.own.references.iterdir():
            if path.stat().st_size > _MOST_KEPT_BYTES:
                path.unlink()

    def _emptied(self) -> Path:
        shutil.rmtree(self.own.references, ignore_errors=True)
        self.own.references.mkdir(exist_ok=True)
        return self.own.references


class ReferenceOutputs:
    def __init__(
        self,
        source: BuildInput,
        sets: ValidationSets,
        workers: WorkerGroup,
        candidates: CandidateFiles,
        cache: ReferenceCache,
        progress: Progress,
        timeout_s: float,
    ) -> None:
        """The steps are `inspect`, `compute_on_host` and `complete`. Each may refuse the model."""
        self._source, self._sets, self._cache, self._progress = source, sets, cache, progress
        self._workers, self._candidates, self._timeout_s = workers, candidates, timeout_s
        self._is_on_cpu = workers.facts.is_host
        self._custom_operators = source.plugins if self._is_on_cpu else ()
        self._ignored = source.interface.ignored_padding
        self.notices: list[str] = []
        self.origin = onnx_runtime_title()
        self._proof: Proof | None = None
        wait = workers.submit(Jobs.inspect, InspectJob(), needs_device=False)
        # The first worker is busy until this has been called.
        self.inspect = functools.cache(lambda: wait(timeout_s))
        self.compute_on_host = functools.cache(self._compute_on_host)

    def _compute_on_host(self) -> bool:
        """Whether ONNX Runtime runs the model. The workers may be building meanwhile."""
        source, sets = self._source, self._sets
        if sets.own_count > _FEW_SETS:
            # A refusal should not have to wait for a long reference.
            self.inspect()
        with self._workers.host_work(), keeping_open():
            if path := self._from_host():
                self.sets = SavedSets(path)
                self._findings = ask_host(source, sets, self.sets, self._custom_operators)
                if self._ignored:
                    self._packing_probe().check_ignorable()
        return path is not None

    def complete(self) -> None:
        """Only after this are there `sets`. A reference engine needs an idle worker."""
        is_from_host = self.compute_on_host()
        self.notices += self.inspect()
        if not is_from_host and self._ignored:
            raise InputError(
                "ONNX Runtime cannot run this model, so it cannot show what its mask hides.",
                "Leave out --ignore-padding.",
            )
        if not is_from_host:
            # TensorRT-RTX multiplies in TF32 whatever its flag says.
            is_rtx = self._workers.facts.target.backend == "tensorrt-rtx"
            self.origin = "a TF32 engine" if is_rtx else "an FP32 engine"
            self.notices.append(
                f"ONNX Runtime cannot run this model, so the reference is {self.origin}."
            )
            self._from_engine()
        self.notices += (*self._findings.notices, *check_reference(self.sets))

    def noted_in(self, record: Record) -> Record:
        """The record with what the reference showed about the dynamic dimensions."""
        notices = (*record.notices, *self._findings.notices)
        return replace(record, dimensions=self._findings.dimensions, notices=notices)

    @property
    def dimensions(self) -> tuple[Dimension, ...]:
        return self._findings.dimensions

    def padding_proof(self) -> Proof:
        source = self._source
        if self._proof is None:
            from tacticopt.model.telltales import Telltales

            self._progress.stage("Checking which dimensions may be padded")
            with tempfile.TemporaryDirectory() as folder, keeping_open():
                exposed = Telltales(source.path).exposed(Path(folder))
                run = run_on_host(exposed, self._custom_operators, self._ignored)
                self._proof = self._prove(run, is_coarse(source.model))
        return self._proof

    def why_not_packed(self) -> str | None:
        """None once the packed graph has given the model's own answers."""
        if self.origin != onnx_runtime_title():
            return "ONNX Runtime cannot run the model to check that"
        self._progress.stage("Checking that texts may be packed")
        with keeping_open():
            return self._packing_probe().objection()

    def _packing_probe(self) -> PackingProbe:
        examples = self._sets.all[: min(self._sets.own_count, _ROUNDED_SETS)]
        return PackingProbe(self._source, examples, self._custom_operators)

    def _prove(self, run: Run, is_coarse: bool) -> Proof:
        from tacticopt.model.telltales import picking_inputs

        source, examples = self._source, telling_sets(self._sets, self.sets)[0]
        parts = run, is_coarse, self.dimensions, examples, picking_inputs(source.path, source.model)
        return PaddingProbe(source.model, source.request, *parts).proof()

    def check_repeatable(self, gate: Gate) -> None:
        if self.origin == onnx_runtime_title():
            check_repeatable(
                self._source, self._sets, self.sets, gate, self._custom_operators, self._is_on_cpu
            )

    def check_interface(self, gate: Gate) -> None:
        """Refuse input and output types whose rounding alone would fail every candidate."""
        source, sets = self._source, self._sets
        request, interface = source.request, source.interface
        if not (request.input_types or request.output_types):
            return
        first = range(min(len(sets.all), _ROUNDED_SETS))
        expected = self.sets.select(first)

        def check(outputs: Iterable[Arrays], flag: str, cure: str) -> None:
            judgement = gate.begin()
            judgement.add(expected, outputs, sets.samples(first))
            is_whole = len(first) == len(sets.all) and not judgement.tasks
            if judgement.is_hopeless() or (is_whole and not judgement.accuracy().passed):
                raise InputError(
                    f"The rounding of {flag} alone fails the accuracy gate, in the model as it "
                    f"was given: {judgement.accuracy()}.",
                    f"{cure} Or allow a larger --tolerance.",
                )

        if types := request.output_types:
            with np.errstate(over="ignore"):
                narrow = [e | {n: e[n].astype(t) for n, t in types.items()} for e in expected]
            check(narrow, "--output-type", "Keep that output with --output-type NAME=fp32.")
        rounded = [interface.to_model(arrays) for arrays in sets.for_engines.select(first)]
        pairs = zip(rounded, sets.all, strict=False)
        is_exact = all(np.array_equal(a[n], b[n]) for a, b in pairs for n in request.input_types)
        if is_exact or self.origin != onnx_runtime_title():
            return
        plugins = self._custom_operators
        if found := compute_reference(source.path, rounded, False, plugins, self._ignored):
            check(found, "--input-type", "Keep an input with --input-type NAME=fp32.")

    def _from_host(self) -> Path | None:
        if self._sets.own_count > _FEW_SETS and not self._cache.find(
            self._identity(onnx_runtime_title())
        ):
            self._check_range()
        try:
            return self._cached(onnx_runtime_title(), self._run_on_host)
        except InputError:
            if not self._check_range():
                raise
        return self._cached(onnx_runtime_title(), self._run_on_host)

    def _check_range(self) -> bool:
        """Returns whether any set was mended."""
        sets, before = self._sets, self._sets.all
        self.notices += check_range(self._source, sets, self._custom_operators)
        if sets.all is not before:
            save_sets(self._workers.job_inputs.timing_inputs, sets.for_engines.select(sets.timed))
        return sets.all is not before

    def _from_engine(self) -> None:
        source, sets = self._source, self._sets
        inputs, outputs = (source.scratch / f"asked-{side}.npz" for side in ("in", "out"))
        plan = functools.cache(self._reference_engine)

        def write(given: Path, found: Path) -> bool:
            job = RunJob(plan(), found, is_stored=True, inputs=given)
            self._workers.call(Jobs.run, job, self._timeout_s)
            return True

        def run(asked: Sequence[Arrays]) -> list[Arrays] | None:
            with suppress(BackendError, InputError):
                for arrays in asked:
                    check_shapes(arrays, source.model.inputs, source.request.shapes)
                save_sets(inputs, asked)
                write(inputs, outputs)
                return load_sets(outputs)
            return None

        def write_all(found: Path) -> bool:
            write(sets.all.path, found)
            if not random_operators(source.model):
                again = [index % len(sets.all) for index in range(_FEW_SETS)]
                save_sets(inputs, sets.all.select(again))
                write(inputs, outputs)
                self._check_agreement(SavedSets(found).select(again), SavedSets(outputs))
            return True

        path = self._cached(self._workers.facts.target, write_all)
        assert path
        self.sets = SavedSets(path)
        probe = BatchProbe(source.model, source.request, run, is_coarse=True)
        self._findings = Findings(probe.dimensions(*telling_sets(sets, self.sets)))
        # Now, while there is an engine to ask.
        self._proof = self._prove(run, is_coarse=True)
        shutil.rmtree(source.scratch / _ENGINE_FOLDER, ignore_errors=True)

    def _check_agreement(self, first: SavedSets, again: SavedSets) -> None:
        """An engine whose kernels race would be a wrong reference for every candidate."""
        accuracy = Gate(self._source.model.outputs, {}, DEFAULT_TOLERANCE).judge(first, again)
        if not accuracy.passed:
            raise BackendError(
                f"The reference is {self.origin}, and its answers change from call to call: "
                f"{accuracy}.",
                "Use another TensorRT, or export the model so that ONNX Runtime can run it.",
            )

    def _cached(self, origin: object, write: Callable[[Path], bool]) -> Path | None:
        if found := self._cache.find(identity := self._identity(origin)):
            return found
        path = self._source.scratch / "all-reference.npz"
        return self._cache.add(identity, path) if write(path) else None

    def _identity(self, origin: object) -> str:
        request = self._source.request
        given = [self._source.model.sha256, request.inputs_sha256, request.plugins_sha256]
        given += ["without padding"] * request.ignore_padding
        # The sets themselves count too, since another Pillow may decode a picture differently.
        return digest([origin, given, self._sets.all.checksum()])[:32]

    def _run_on_host(self, outputs: Path) -> bool:
        sets, on_set = self._sets, reporting(self._progress, len(self._sets.all))
        return write_reference(
            self._source.path,
            sets.all.path,
            outputs,
            sets.is_synthetic,
            self._custom_operators,
            on_set,
            self._ignored,
        )

    def _reference_engine(self) -> EngineFiles:
        self._progress.stage("Building an engine for the reference")
        workers, folder = self._workers, self._source.scratch / _ENGINE_FOLDER
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        settings = workers.reference_settings(self._source.model)
        workers.call(Jobs.build, BuildJob(settings, folder, as_given=True), self._timeout_s)
        return replace(self._candidates.plan(folder, settings), outputs=self._source.model.outputs)
