"""The inputs that candidates run on, the reference, and the verdict on their outputs."""

import shutil
from pathlib import Path

from tacticopt.core.arrays import load_sets, save_sets
from tacticopt.core.record import Accuracy, Evidence
from tacticopt.core.tensors import Arrays
from tacticopt.model.accuracy import Gate
from tacticopt.model.made_up import make_inputs, timing_inputs
from tacticopt.model.reference import ONNX_RUNTIME, check_reference, compute_reference
from tacticopt.store.entry import INPUTS_FILE, REFERENCE_FILE, TIMING_INPUTS_FILE
from tacticopt.tuning.jobs import BuildJob, Jobs, RunJob
from tacticopt.tuning.workshop import Workshop

_KEPT_BYTES = 64 << 20


class Examiner:
    def __init__(self, shop: Workshop, given_inputs: list[Arrays]) -> None:
        """Refuses, before any trial, a model that cannot be built or judged."""
        self._shop = shop
        source, timeout_s = shop.source, shop.budget.timeout_s([])
        model, request = source.model, source.request
        self._gate = Gate(model.outputs, request.gates, request.tolerance)
        self._inputs = given_inputs or make_inputs(model.inputs, request.shapes)
        self._timing_inputs = timing_inputs(self._inputs, model.inputs, request.shapes)
        save_sets(shop.materials.inputs, self._inputs)
        save_sets(shop.materials.timing_inputs, [self._timing_inputs])

        with shop.crew.first_device():
            inspection = shop.crew.submit(Jobs.inspect, source)
            custom_operators = source.plugins if shop.pool.target.backend == "cpu" else ()
            reference = compute_reference(
                source.path, self._inputs, not given_inputs, custom_operators
            )
            self.notices = list(inspection(timeout_s))
            origin = ONNX_RUNTIME
            if reference is None:
                origin = "a strict FP32 engine"
                self.notices.append(
                    f"ONNX Runtime cannot run this model, so the reference is {origin}."
                )
                reference = self._strict_outputs(timeout_s)
        self._reference = reference
        self.notices += check_reference(reference)
        self.evidence = Evidence(origin, not given_inputs, len(self._inputs))

    def judge(self, outputs: Path) -> Accuracy:
        accuracy = self._gate.judge(self._reference, load_sets(outputs))
        outputs.unlink()
        return accuracy

    def save_for_entry(self) -> list[Path]:
        """The first sets and their reference, so that an entry can be checked without its model."""
        size = kept = 0
        for sets in zip(self._inputs, self._reference, strict=True):
            size += sum(array.nbytes for arrays in sets for array in arrays.values())
            if kept and size > _KEPT_BYTES:
                break
            kept += 1
        contents = {INPUTS_FILE: self._inputs[:kept], REFERENCE_FILE: self._reference[:kept]}
        if self._timing_inputs is not self._inputs[0]:
            contents[TIMING_INPUTS_FILE] = [self._timing_inputs]
        paths = []
        for name, arrays in contents.items():
            paths.append(self._shop.slot.work / name)
            # An earlier generation may hold a link to a file left here.
            paths[-1].unlink(missing_ok=True)
            save_sets(paths[-1], arrays)
        return paths

    def _strict_outputs(self, timeout_s: float) -> list[Arrays]:
        shop = self._shop
        folder, outputs = shop.slot.work / "strict", shop.slot.work / "strict.npz"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        settings = shop.pool.ask(lambda station: station.reference_settings(shop.source.model))
        shop.progress.stage("Building a strict engine for the reference")
        shop.crew.call(Jobs.build, BuildJob(settings, folder), timeout_s)
        shop.crew.call(Jobs.run, RunJob(shop.plan(folder, settings), outputs), timeout_s)
        shutil.rmtree(folder)
        return load_sets(outputs)
