"""What running a graph on the host tells without a build.

That is its activation ranges, its best calibration, and the effect of quantizing each node.
"""

import math
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import count
from pathlib import Path

from onnx import GraphProto

from tacticopt.accuracy.gate import Gate
from tacticopt.core.arrays.saved_sets import SavedSets, save_sets
from tacticopt.core.errors import BackendError, InputError
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.knobs import PRECISION, Capabilities, Settings
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.recipe import CALIBRATION_FILE, PLAIN_QDQ, Calibration, quantized_type
from tacticopt.core.serial import digest
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.model.node_names import read_with_node_names, required_types
from tacticopt.quantization.calibration import (
    Calibrator,
    Method,
    calibrate,
    least_error_calibration,
    method_named,
)
from tacticopt.quantization.simulation import Simulation
from tacticopt.quantization.sites import Group, groups_of
from tacticopt.reference.activations import beyond_fp16, float_nodes
from tacticopt.reference.outputs import write_reference
from tacticopt.rewrites.applying import applied_rewrites
from tacticopt.rewrites.pipeline import rewritten_graph
from tacticopt.rewrites.registry import rewrites_in
from tacticopt.tuning.forms.choice import LayerForms
from tacticopt.tuning.strategy.tracing import Tracer

# Work is counted in multiplications and not in seconds, so that every run gets the same answers.
# A simulation takes as many sets as fit, and at least one.
_WORK_OF_A_RUN = 3e11
_WORK_OF_MANY_RUNS = 4e12
_MOST_SETS = 8
_MOST_OUTPUT_BYTES = 1 << 30

# These grow steadily with the noise. Other gates count rare events, which a few sets seldom show.
_STEADY_GATES = ("abs", "cosine")


class SimulatedErrors:
    def __init__(
        self, graph: Path, folder: Path, sets: SavedSets, work: float, progress: Progress
    ) -> None:
        """`work` is the graph's multiplications for one set."""
        self._graph, self._folder, self._progress = graph, folder, progress
        self._work = max(1.0, work)
        self._sets = sets[: min(_MOST_SETS, max(1, int(_WORK_OF_A_RUN / self._work)))]

    def of(
        self, simulation: Simulation, choices: Sequence[Collection[str]], gate: Gate, stage: str
    ) -> list[float]:
        """The worst output's error for each choice of nodes, or infinity if the graph fails."""
        sets = self._sets[: max(1, int(_WORK_OF_MANY_RUNS / self._work / len(choices)))]
        runs, total = count(1), len(sets) * len(choices)
        self._progress.stage(stage)

        def on_run() -> None:
            self._progress.advance(stage, next(runs), total)

        try:
            return list(self._errors(simulation, choices, sets, gate, on_run))
        except (BackendError, InputError):
            return [math.inf] * len(choices)

    def _errors(
        self,
        simulation: Simulation,
        choices: Sequence[Collection[str]],
        sets: SavedSets,
        gate: Gate,
        on_run: Callable[[], None],
    ) -> Iterator[float]:
        expected = self._expected[: len(sets)]
        step = max(1, _MOST_OUTPUT_BYTES // expected.path.stat().st_size)
        for start in range(0, len(choices), step):
            for outputs in simulation.outputs(choices[start : start + step], sets, on_run):
                yield gate.judge(expected, outputs).worst.error

    @cached_property
    def _expected(self) -> SavedSets:
        inputs, outputs = (self._folder / f"float-{side}.npz" for side in ("inputs", "outputs"))
        save_sets(inputs, self._sets)
        if not write_reference(self._graph, inputs, outputs, made_up=False):
            raise BackendError("ONNX Runtime cannot run the graph.", "")
        inputs.unlink()
        return SavedSets(outputs)


class QuantizationAnalysis:
    def __init__(
        self,
        source: BuildInput,
        sets: ValidationSets,
        offer: Capabilities,
        progress: Progress,
        method: str | None = None,
    ) -> None:
        """`method` names a calibration method, which then is not searched."""
        self._method = method
        self._source, self._sets, self._offer, self._progress = source, sets, offer, progress
        self._graphs: dict[str, _Graph] = {}

    def can_quantize(self, settings: Settings) -> bool:
        """Whether the graph has a layer for this 8-bit precision, and ONNX Runtime runs it."""
        first = self._sets.all.select(self._sets.split.calibration[:1])
        found = calibrate(
            rewritten_graph(self._source, settings), first, self._source.request.shapes
        )
        return bool(found and found.of_kinds(self._kinds(settings)).under(settings).sites)

    def calibration_file(self, settings: Settings) -> Path | None:
        """The calibration for these settings' graph, or None if they do not quantize."""
        quantizes = quantized_type(settings.get(PRECISION)) and not self._source.model.quantized
        return self._graph(settings).calibration_file if quantizes else None

    def calibration(self, settings: Settings) -> Calibration:
        """The sites that these settings quantize."""
        return self._graph(settings).calibration.under(settings)

    def most_harmful_first(self, settings: Settings) -> list[Group]:
        groups = tuple(groups_of(self.calibration(settings).sites))
        return self._graph(settings).ranked(groups)

    def simulated_error(self, settings: Settings, left_out: Collection[str]) -> float:
        """The error by L2, or by the user's gate where that grows steadily with the noise."""
        chosen = frozenset(site.node for site in self.calibration(settings).without(left_out))
        return self._graph(settings).error(chosen)

    def _kinds(self, settings: Settings) -> Sequence[str]:
        return self._offer.quantizable.get(quantized_type(settings[PRECISION]) or "", ())

    def _graph(self, settings: Settings) -> "_Graph":
        kind = str(quantized_type(settings[PRECISION]))
        name = f"{kind}-{digest([spec.knob for spec in rewrites_in(settings)])[:16]}"
        if name not in self._graphs:
            (folder := self._source.scratch / name).mkdir(exist_ok=True)
            path, kinds = rewritten_graph(self._source, settings), self._kinds(settings)
            self._graphs[name] = _Graph(
                self._source, path, folder, kind, kinds, self._sets, self._progress, self._known
            )
        return self._graphs[name]

    def _known(self) -> Method | None:
        """The method is searched on the first graph only, since that takes as long as a build."""
        files = sorted(self._source.scratch.glob(f"int8-*/{CALIBRATION_FILE}"))
        searched = (each.method for each in map(Calibration.read, files) if each.errors)
        return method_named(self._method) or method_named(next(searched, None))


class _Graph:
    """One rewritten graph at one 8-bit type. Nothing is worked out before it is asked for."""

    def __init__(
        self,
        source: BuildInput,
        path: Path,
        folder: Path,
        kind: str,
        kinds: Sequence[str],
        sets: ValidationSets,
        progress: Progress,
        known_method: Callable[[], Method | None],
    ) -> None:
        self._path, self._folder, self._kind, self._kinds = path, folder, kind, kinds
        self._sets, self._progress = sets, progress
        outputs, request = source.model.outputs, source.request
        self._rules, self._shapes = request.features.layer_precisions, request.shapes
        self._known_method = known_method
        steady = {name: gate for name, gate in request.gates.items() if gate in _STEADY_GATES}
        self._l2 = Gate(outputs, {}, request.tolerance)
        self._steady = Gate(outputs, steady, request.tolerance)
        self.ranked, self.error = cache(self._rank), cache(self._error)

    @cached_property
    def calibration_file(self) -> Path:
        if not (path := self._folder / CALIBRATION_FILE).exists():
            self._progress.stage("Calibrating for 8 bits")
            save_sets(inputs := self._folder / "inputs.npz", self._sets.for_calibration())
            calibrator = Calibrator(self._path, SavedSets(inputs), self._shapes)
            inputs.unlink()
            found = calibrator.calibration() or Calibration()
            # FP8 has range to spare, so neither clipping nor smoothing helps it.
            if self._kind == "int8" and self._usual(found).sites:
                found = self._best_calibration(calibrator, found)
            found.write(path)
        return path

    @cached_property
    def calibration(self) -> Calibration:
        return self._allowed(Calibration.read(self.calibration_file))

    def _rank(self, groups: tuple[Group, ...]) -> list[Group]:
        """Sensitivity analysis: rank groups by the error of each alone, for the time it saves."""
        alone, stage = [group.nodes for group in groups], "Measuring each node's effect in 8 bits"
        errors = self._errors.of(self._simulation, alone, self._l2, stage)
        # Independent errors add up as squares.
        harms = {each: error**2 / each.saving for each, error in zip(groups, errors, strict=True)}
        return sorted(groups, key=lambda group: -harms[group])

    def _error(self, nodes: frozenset[str]) -> float:
        stage = "Simulating a partly quantized graph"
        return self._errors.of(self._simulation, [nodes], self._steady, stage)[0]

    def _best_calibration(self, calibrator: Calibrator, plain: Calibration) -> Calibration:
        if named := self._known_method():
            return calibrator.calibration(named) or plain
        errors = self._errors_for(plain)

        def error_of(calibration: Calibration) -> float:
            usual, stage = self._usual(calibration), f"Simulating {calibration.method}"
            with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                path = Path(scratch, "simulation.onnx")
                simulation = Simulation(self._path, path, self._kind, usual, PLAIN_QDQ)
                nodes = {site.node for site in usual.sites}
                return errors.of(simulation, [nodes], self._l2, stage)[0]

        return least_error_calibration(calibrator, error_of)

    def _usual(self, calibration: Calibration) -> Calibration:
        """The sites that are quantized with the 8-bit knobs at their defaults."""
        return self._allowed(calibration).under({})

    def _allowed(self, calibration: Calibration) -> Calibration:
        """The sites that have kernels, and that the user has given no type."""
        graph = read_with_node_names(self._path).graph if self._rules else GraphProto()
        own = calibration.of_kinds(self._kinds)
        return replace(own, sites=tuple(own.without(required_types(graph, self._rules))))

    @cached_property
    def _simulation(self) -> Simulation:
        path = self._folder / "simulation.onnx"
        return Simulation(self._path, path, self._kind, self.calibration, PLAIN_QDQ)

    @cached_property
    def _errors(self) -> SimulatedErrors:
        return self._errors_for(Calibration.read(self.calibration_file))

    def _errors_for(self, calibration: Calibration) -> SimulatedErrors:
        sets = self._sets.all.select(self._sets.split.selection)
        work = sum(site.work for site in calibration.sites)
        return SimulatedErrors(self._path, self._folder, sets, work, self._progress)


# Activation ranges and calibration, from running a graph on the host. Rewrites change which tensors
# exist, so each analysis runs once for each rewritten graph.


class Analysis:
    def __init__(
        self,
        source: BuildInput,
        sets: ValidationSets,
        offer: Capabilities,
        progress: Progress,
        calibration_method: str | None = None,
        forms: LayerForms | None = None,
    ) -> None:
        """Only a search has `forms`, which need a GPU."""
        self.forms = forms
        self._source = source
        self._sets = sets
        self._progress = progress
        self._float_nodes = cache(float_nodes)
        self._beyond_fp16 = cache(self._find_beyond_fp16)
        self._applied = cache(applied_rewrites)
        self.quantization = QuantizationAnalysis(source, sets, offer, progress, calibration_method)
        self.tracer = Tracer(source, sets, progress)

    def float_nodes(self, settings: Settings) -> list[str]:
        return self._float_nodes(rewritten_graph(self._source, settings))

    def beyond_fp16(self, settings: Settings) -> list[str]:
        return self._beyond_fp16(rewritten_graph(self._source, settings))

    def idle_rewrites(self, settings: Settings) -> set[str]:
        """The rewrites in these settings that leave the graph as it is."""
        wanted = {spec.knob for spec in rewrites_in(settings)}
        return wanted and wanted - set(self._applied(rewritten_graph(self._source, settings)))

    def _find_beyond_fp16(self, graph: Path) -> list[str]:
        self._progress.stage("Looking for tensors beyond FP16's range")
        return beyond_fp16(graph, self._sets.watched)
