"""Layer-wise accuracy debugging: finds the first tensor that diverges from the reference.

An engine does not expose its intermediate tensors, so the model is rebuilt with the same settings
and some of those tensors as outputs. That can undo a fusion, and so hide an error in the fusion.
"""

import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tacticopt.accuracy.gate import Gate
from tacticopt.accuracy.jumps import tensor_errors
from tacticopt.backends.matching import plugins_to_build_with
from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.protocol import Builder, EngineFiles, Runtime
from tacticopt.core.errors import InputError
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.knobs import CUDA_GRAPH, PACKING, PRECISION, Settings
from tacticopt.core.records.recipe import CALIBRATION_FILE, NO_RECIPE, Recipe, quantized_type
from tacticopt.core.records.record import Record
from tacticopt.core.records.tensors import Arrays, TensorSpec
from tacticopt.diagnose.findings import Finding
from tacticopt.diagnose.subgraphs import SubgraphExtractor, declare
from tacticopt.diagnose.subjects import DiagnoseOptions, Notify, Subject

# Outputs added to one build. Fewer keep more of the engine's fusions, and take more builds.
_EXPOSED = 48
_FP16_MAX = 65504.0
_UNCOMPARABLE = "has a NaN, an infinity or a shape that the reference has not"


@dataclass(frozen=True)
class Departure:
    """The first tensor whose error exceeds the tolerance, and the node that produces it."""

    tensor: str
    node: str
    operator: str
    error: float
    # The largest magnitude in the reference.
    peak: float
    precision: str | None

    @property
    def finding(self) -> Finding:
        source = f"{self.operator} node {self.node!r}"
        where = f"The first tensor to depart is {self.tensor!r}, from {source}"
        extract = "`tacticopt profile --extract DIR --stretch wrong` writes it as a small model."
        if self.peak > _FP16_MAX and "fp16" in (self.precision or ""):
            return Finding(
                "overflow",
                f"{where}: it reaches {self.peak:.3g}, and FP16 ends at {_FP16_MAX:.0f}.",
                f"Search again with these --inputs, to keep it in FP32, or rescale it. {extract}",
            )
        how = f"has an error of {self.error:.2g}" if self.error < np.inf else _UNCOMPARABLE
        return Finding("departure", f"{where}: it {how}.", f"Try a wider precision. {extract}")


@dataclass(frozen=True)
class Locator:
    extractor: SubgraphExtractor
    record: Record
    runtime: Runtime
    builder: Builder
    plugins: tuple[str, ...]
    notify: Notify
    # The calibration file, if the entry's search quantized the model.
    calibration: Path | None = None

    @classmethod
    def of(
        cls, subject: Subject, extractor: SubgraphExtractor, options: DiagnoseOptions
    ) -> "Locator":
        entry, runtime = subject.require_entry(), subject.runtime
        record = entry.record
        ranges = entry.verified(CALIBRATION_FILE) if CALIBRATION_FILE in record.files else None
        builder = replace(options.choice, name=runtime.target.backend).builder(runtime)
        return cls(
            extractor,
            record,
            runtime,
            builder,
            plugins_to_build_with(record, subject.plan),
            options.notify,
            ranges,
        )

    def locate(
        self, sets: Sequence[Arrays], tolerance: float, precision: str | None = None
    ) -> Departure | None:
        """Find the first diverging tensor. `precision` overrides the entry's own."""
        settings = {**self.record.outcome.settings, CUDA_GRAPH: False}
        settings.pop(PACKING, None)
        if precision:
            knob = self.builder.offer(self.record.model, self.record.request).knob(PRECISION)
            settings[PRECISION] = knob.parse(precision)
        has_ranges = self.calibration or self.record.model.quantized
        if quantized_type(wanted := settings.get(PRECISION)) and not has_ranges:
            raise InputError(
                f"This entry has no calibration, so {wanted} cannot be built from it.",
                f"Search with --precision {wanted} and a --tolerance that it passes. "
                "An archive keeps the calibration only with --with-inputs.",
            )
        extractor = self.extractor
        suspects = extractor.upstream(spec.name for spec in self.record.model.outputs)
        cleared: set[str] = set()
        first = None
        while suspects:
            picks = np.linspace(0, len(suspects) - 1, min(_EXPOSED, len(suspects))).astype(int)
            exposed = [suspects[index] for index in picks]
            self.notify(f"Building the model again with {len(exposed)} inner tensors as outputs.")
            departures = self._compare(exposed, sets, settings, tolerance)
            if wrong := next((each for each in departures if each.error > tolerance), None):
                first, suspects = wrong, extractor.upstream([wrong.tensor])
            # The ancestors of an accurate tensor are assumed to be accurate too.
            right = [each.tensor for each in departures if each.error <= tolerance]
            cleared.update(exposed, extractor.upstream(name for name in right if name in suspects))
            suspects = [name for name in suspects if name not in cleared]
        return first

    def _compare(
        self, names: Sequence[str], sets: Sequence[Arrays], settings: Settings, tolerance: float
    ) -> list[Departure]:
        """How far each float tensor among `names` departs, in their order."""
        reference = self.extractor.values(names, sets)
        floats = {
            n: a for n in names if (a := reference[0].get(n)) is not None and a.dtype.kind == "f"
        }
        if not floats:
            return []
        specs = tuple(TensorSpec(name, array.dtype.name, ()) for name, array in floats.items())
        with tempfile.TemporaryDirectory() as scratch:
            path, folder = Path(scratch, "exposed.onnx"), Path(scratch, "engine")
            folder.mkdir()
            outputs = [declare(name, array, with_shape=False) for name, array in floats.items()]
            self.extractor.save_with_outputs(outputs, path)
            model = replace(self.record.model, outputs=specs)
            # The reference computes the padding too.
            request = replace(self.record.request, ignore_padding=False)
            source = BuildInput(path, model, request, self.plugins, Path(scratch), self.calibration)
            prepare_and_build(
                self.builder, source.as_given(), settings, folder, recipe=self._recipe(settings)
            )
            engine = folder / self.runtime.engine_file
            plan = EngineFiles(
                engine, None, settings, specs, self.plugins, features=request.features
            )
            with closing(self.runtime.open(plan)) as session:
                found = [session.run(arrays) for arrays in sets]
        errors = tensor_errors(reference, found)
        # The gate, which also judges faint channels, is what an output has failed.
        if ends := [spec for spec in self.record.model.outputs if spec.name in floats]:
            judged = Gate(ends, {}, tolerance).judge(reference, found).outputs
            errors |= {each.output: each.error for each in judged}
        return [self._departure(n, errors[n], _peak(n, reference), settings) for n in floats]

    def _recipe(self, settings: Settings) -> Recipe:
        """The winner's recipe without pinned tactics, whose layers the exposed tensors split."""
        winner = self.record.winner
        is_own = settings.get(PRECISION) == winner.settings.get(PRECISION)
        return winner.recipe.for_accuracy if is_own else NO_RECIPE

    def _departure(self, tensor: str, error: float, peak: float, settings: Settings) -> Departure:
        index = self.extractor.producer(tensor)
        assert index is not None
        precision = settings.get(PRECISION)
        return Departure(
            tensor=tensor,
            node=self.extractor.label(index),
            operator=self.extractor.nodes[index].op_type,
            error=error,
            peak=peak,
            precision=None if precision is None else str(precision),
        )


def _peak(name: str, reference: Sequence[Arrays]) -> float:
    return max(float(np.abs(a[name][np.isfinite(a[name])]).max(initial=0.0)) for a in reference)
