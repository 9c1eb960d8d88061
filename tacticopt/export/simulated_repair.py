"""The recipe with which a graph passes the gate in simulation, found as a search finds one."""

import tempfile
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from tacticopt.accuracy.choice import Circumstances, choose_gates
from tacticopt.accuracy.gate import Gate, without_samples
from tacticopt.accuracy.metrics.base import NEW_NAN
from tacticopt.core.arrays.saved_sets import SavedSets, save_sets
from tacticopt.core.errors import BackendError, InputError
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.knobs import PRECISION, Settings
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.recipe import NO_RECIPE, Recipe, float_type, quantized_type
from tacticopt.core.records.record import Accuracy
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.reference.half_simulation import write_simulation
from tacticopt.reference.outputs import write_reference
from tacticopt.request.resolve import Resolved
from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.stages.precision_fallback import fewest

# After so many simulations, the nodes that are still in doubt stay in FP32.
_MOST_SIMULATIONS = 48


class SimulatedGate:
    """Judges graphs on the host. Raises BackendError where ONNX Runtime cannot run one."""

    def __init__(
        self, source: BuildInput, resolved: Resolved, sets: ValidationSets, progress: Progress
    ) -> None:
        self._scratch, self._progress = source.scratch, progress
        # A graph is never judged on the sets that calibrated it.
        every = {*range(sets.own_count), *sets.timed}
        judged = sorted(every.difference(sets.split.calibration if source.calibration else ()))
        self._samples = sets.samples(judged)
        self._inputs = source.scratch / "judged.npz"
        save_sets(self._inputs, sets.all.select(judged))
        self._reference = self._outputs(source.path, source.scratch / "judged-reference.npz")
        if source.request.input_types:
            save_sets(self._inputs, sets.for_engines.select(judged))
        request = source.request
        known = Circumstances(
            source.model.inputs, sets.is_synthetic, resolved.has_label_file, resolved.gates.named
        )
        choice = choose_gates(request.gates, self._reference, self._samples, known)
        self.notices = choice.notices
        functions = resolved.gates.functions
        self._gate = Gate(source.model.outputs, choice.kinds, request.tolerance, functions)

    def judge(self, graph: Path) -> Accuracy:
        self._progress.stage("Simulating the graph")
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            write_simulation(graph, simulation := Path(folder, "simulation.onnx"))
            outputs = self._outputs(simulation, Path(folder, "outputs.npz"))
            return without_samples(self._gate.judge(self._reference, outputs, self._samples))

    def _outputs(self, graph: Path, path: Path) -> SavedSets:
        try:
            has_run = write_reference(graph, self._inputs, path, made_up=False)
        except InputError as error:
            raise BackendError(error.cause) from error
        if not has_run:
            raise BackendError("ONNX Runtime cannot run the graph.")
        return SavedSets(path)


class Repair:
    def __init__(
        self,
        judge: Callable[[Recipe], Accuracy],
        analysis: Analysis,
        source: BuildInput,
        settings: Settings,
    ) -> None:
        self.accuracy = cache(judge)
        self._analysis, self._settings = analysis, settings
        self._precision, model = settings[PRECISION], source.model
        is_lowerable = model.precision == "fp32" and not model.quantized
        self._floats = float_type(self._precision) if is_lowerable else None
        self._quantizes = bool(quantized_type(self._precision)) and not model.quantized

    def within_range(self) -> Recipe:
        """Keep in FP32 what overflows or underflows, and leave mere rounding alone.

        This much can be learnt from made-up inputs, whose near-ties real ones need not have.
        """
        plain = self.accuracy(NO_RECIPE)
        if plain.passed or self._floats not in ("fp16", "bf16"):
            return NO_RECIPE
        beyond = self._beyond_range()
        worst = self.accuracy(Recipe(tuple(beyond))).worst
        if worst.error < plain.worst.error / 2:
            return self._fewest_in_fp32(NO_RECIPE, beyond, max(plain.tolerance, 1.1 * worst.error))
        # Rounding alone can make a divisor 0.
        every = self._analysis.float_nodes(self._settings)
        if NEW_NAN in worst.detail and self._passes(Recipe(tuple(every))):
            return self._fewest_in_fp32(NO_RECIPE, every, plain.tolerance)
        return NO_RECIPE

    def accurate(self) -> Recipe:
        """Refuses if no node can stay at the precision."""
        # A model's own types are not ours to change.
        if self._passes(NO_RECIPE) or not (self._quantizes or self._floats):
            return NO_RECIPE
        if not self._quantizes:
            return self._with_accurate_floats(NO_RECIPE)
        groups = self._analysis.quantization.most_harmful_first(self._settings)
        calibration = self._analysis.quantization.calibration(self._settings)

        def without(count: int) -> tuple[str, ...]:
            return tuple(node for group in groups[:count] for node in group.nodes)

        floats = self._with_accurate_floats(Recipe(unquantized=without(len(groups))))
        recipes = (replace(floats, unquantized=without(count)) for count in range(len(groups)))
        ladder = [r for r in recipes if calibration.without((*r.unquantized, *r.fp32_nodes))]
        if not ladder or not self._passes(ladder[-1]):
            raise self._refusal()
        return ladder[bisect_left(ladder, True, key=self._passes)]

    def _with_accurate_floats(self, base: Recipe) -> Recipe:
        """Mixed precision: first the nodes beyond FP16's range, and then any others."""
        if self._passes(base):
            return base
        tolerance, every = self.accuracy(base).tolerance, self._analysis.float_nodes(self._settings)
        beyond = self._beyond_range()
        ranged = replace(base, fp32_nodes=tuple(beyond))
        if self._passes(ranged):
            recipe = self._fewest_in_fp32(base, beyond, tolerance)
        elif self._passes(replace(base, fp32_nodes=tuple(every))):
            recipe = self._fewest_in_fp32(ranged, [n for n in every if n not in beyond], tolerance)
        else:
            raise self._refusal()
        if len(recipe.fp32_nodes) == len(every):
            raise self._refusal()
        return recipe

    def _fewest_in_fp32(self, base: Recipe, doubtful: Sequence[str], most_error: float) -> Recipe:
        def keeping(nodes: Sequence[str]) -> Recipe:
            kept = {*base.fp32_nodes, *nodes}
            every = self._analysis.float_nodes(self._settings)
            return replace(base, fp32_nodes=tuple(node for node in every if node in kept))

        def suffices(nodes: list[str]) -> bool:
            has_time = self.accuracy.cache_info().currsize < _MOST_SIMULATIONS
            return has_time and self.accuracy(keeping(nodes)).worst.error <= most_error

        return keeping(fewest(doubtful, suffices))

    def _beyond_range(self) -> list[str]:
        return self._analysis.beyond_fp16(self._settings) if self._floats == "fp16" else []

    def _passes(self, recipe: Recipe) -> bool:
        return self.accuracy(recipe).passed

    def _refusal(self) -> InputError:
        return InputError(
            f"No graph in {self._precision} is accurate on these inputs. "
            f"Its simulation gives: {self.accuracy(NO_RECIPE)}.",
            "Give a wider --precision, a --gate that suits the outputs, or a larger --tolerance.",
        )
