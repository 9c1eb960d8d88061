"""The inputs that candidates run on, the reference, and the verdict on their outputs."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tacticopt.accuracy.gate import Gate
from tacticopt.core.arrays import load_sets, save_sets
from tacticopt.core.errors import InputError
from tacticopt.core.knobs import PRECISION, Settings
from tacticopt.core.recipe import eight_bit_type
from tacticopt.core.record import Accuracy, Evidence
from tacticopt.core.tensors import Arrays, format_shape
from tacticopt.data.resizing import find_set, points_to_check, points_to_time, set_at
from tacticopt.data.split import first_held_out
from tacticopt.data.synthetic import make_inputs
from tacticopt.reference.outputs import ONNX_RUNTIME, check_reference, compute_reference
from tacticopt.store.entry import INPUTS_FILE, REFERENCE_FILE, TIMING_INPUTS_FILE
from tacticopt.tuning.candidates import Workshop
from tacticopt.workers.jobs import BuildJob, Jobs, RunJob

_KEPT_BYTES = 64 << 20
_RANDOM_OPERATORS = ("Bernoulli", "Multinomial", "Random")


class Validator:
    def __init__(self, shop: Workshop, given_inputs: list[Arrays]) -> None:
        """Refuses, before any trial, a model that cannot be built or judged."""
        self._shop = shop
        source, timeout_s = shop.source, shop.budget.timeout_s([])
        specs, request = source.model.inputs, source.request
        self._gate = Gate(source.model.outputs, request.gates, request.tolerance)
        self._given = given_inputs
        self._own = own = given_inputs or make_inputs(specs, request.shapes)
        # The last set is one that 8-bit builds are not calibrated on.
        like = given_inputs[-1] if given_inputs else None
        may_calibrate = any(map(eight_bit_type, request.knobs.get(PRECISION, ())))
        judging = own[first_held_out(given_inputs) :] if may_calibrate else own
        lacking = [p for p in points_to_check(request) if find_set(p, judging, specs) is None]
        self.sets = [*own, *(set_at(point, specs, like) for point in lacking)]
        self._timing_sets = [find_set(p, self.sets, specs) or {} for p in points_to_time(request)]
        save_sets(shop.job_inputs.timing_inputs, self._timing_sets)
        self.notices: list[str] = []

        with shop.workers.first_device():
            inspection = shop.workers.submit(Jobs.inspect, source)
            reference = self._host_reference()
            save_sets(shop.job_inputs.inputs, self.sets)
            self.notices += inspection(timeout_s)
            self._origin = ONNX_RUNTIME
            if reference is None:
                self._origin = "a strict FP32 engine"
                self.notices.append(
                    f"ONNX Runtime cannot run this model, so the reference is {self._origin}."
                )
                reference = self._strict_outputs(timeout_s)
        self._reference = reference
        self.notices += check_reference(reference)
        if self._origin == ONNX_RUNTIME:
            self._check_repeatable()

    def judge(self, outputs: Path, settings: Settings) -> Accuracy:
        first = self._first_judging(settings)
        accuracy = self._gate.judge(self._reference[first:], load_sets(outputs)[first:])
        outputs.unlink()
        return accuracy

    def evidence(self, settings: Settings) -> Evidence:
        first, own = self._first_judging(settings), len(self._own)
        return Evidence(self._origin, not self._given, own - first, len(self.sets) - own, first)

    def save_for_entry(self, settings: Settings) -> list[Path]:
        """The first sets and their reference, so that an entry can be checked without its model."""
        first = self._first_judging(settings)
        inputs, reference = self.sets[first:], self._reference[first:]
        size = kept = 0
        for sets in zip(inputs, reference, strict=True):
            size += sum(array.nbytes for arrays in sets for array in arrays.values())
            if kept and size > _KEPT_BYTES:
                break
            kept += 1
        contents = {INPUTS_FILE: inputs[:kept], REFERENCE_FILE: reference[:kept]}
        if len(self._timing_sets) > 1 or self._timing_sets[0] is not inputs[0]:
            contents[TIMING_INPUTS_FILE] = self._timing_sets
        paths = []
        for name, arrays in contents.items():
            paths.append(self._shop.slot.work / name)
            # An earlier generation may hold a link to a file left here.
            paths[-1].unlink(missing_ok=True)
            save_sets(paths[-1], arrays)
        return [*paths, self._shop.source.calibration] if first else paths

    def _first_judging(self, settings: Settings) -> int:
        """The sets before it have calibrated an engine of these settings, and would flatter it."""
        is_ours = eight_bit_type(settings.get(PRECISION)) and not self._shop.source.model.quantized
        return first_held_out(self._given) if is_ours else 0

    def _host_reference(self) -> list[Arrays] | None:
        """A resized set may break a rule of the model that nothing states, and is then dropped."""
        with suppress(InputError):
            return self._computed(self.sets)
        resized, self.sets = self.sets[len(self._own) :], list(self._own)
        reference = self._computed(self.sets)
        for arrays in resized:
            try:
                outputs = self._computed([arrays])
            except InputError:
                if any(arrays is timed for timed in self._timing_sets):
                    raise
                shapes = ", ".join(f"{n} {format_shape(a.shape)}" for n, a in arrays.items())
                self.notices.append(
                    f"The model does not run on resized inputs of {shapes}, so accuracy is not "
                    "checked there. Add a set of those shapes to --inputs."
                )
            else:
                self.sets.append(arrays)
                reference = reference and outputs and reference + outputs
        return reference

    def _check_repeatable(self) -> None:
        """No candidate can pass a gate that the model itself fails."""
        model = self._shop.source.model
        drawing = [name for name in model.operators if name.startswith(_RANDOM_OPERATORS)]
        # Every fresh session repeats a seed's draws, so only a second pass shows other ones.
        keeps_seeds = self._shop.pool.target.backend == "cpu"
        if not drawing or not (again := self._computed(self.sets * (1 if keeps_seeds else 2))):
            return
        if not (accuracy := self._gate.judge(self._reference, again[-len(self.sets) :])).passed:
            raise InputError(
                f"{model.file_name} draws random numbers ({', '.join(drawing)}), and a second run "
                f"fails the accuracy gate against the first: {accuracy}."
                + ("" if keeps_seeds else " TensorRT ignores a seed in the model."),
                "Export it with the noise as an input, give --inputs that turn the noise off, "
                "or judge it with a --gate module:function that allows for the noise.",
            )

    def _computed(self, sets: Sequence[Arrays]) -> list[Arrays] | None:
        source = self._shop.source
        custom_operators = source.plugins if self._shop.pool.target.backend == "cpu" else ()
        return compute_reference(source.path, sets, not self._given, custom_operators)

    def _strict_outputs(self, timeout_s: float) -> list[Arrays]:
        shop = self._shop
        folder, outputs = shop.slot.work / "strict", shop.slot.work / "strict.npz"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        settings = shop.pool.ask(lambda executor: executor.reference_settings(shop.source.model))
        shop.progress.stage("Building a strict engine for the reference")
        shop.workers.call(Jobs.build, BuildJob(settings, folder), timeout_s)
        shop.workers.call(Jobs.run, RunJob(shop.plan(folder, settings), outputs), timeout_s)
        shutil.rmtree(folder)
        return load_sets(outputs)
