"""Activation ranges and calibration, from running a graph on the host.

Rewrites change which tensors exist, so each analysis runs once for each rewritten graph.
"""

from functools import cache
from pathlib import Path

from tacticopt.core.knobs import PRECISION, Settings
from tacticopt.core.progress import Progress
from tacticopt.core.recipe import CALIBRATION_FILE, Calibration, eight_bit_type
from tacticopt.core.saved_sets import SavedSets, save_sets
from tacticopt.core.serial import digest
from tacticopt.core.source import Source
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.quantization.calibration import calibrate
from tacticopt.reference.fp16_range import beyond_fp16, float_nodes
from tacticopt.rewrites.applying import applied_rewrites
from tacticopt.rewrites.pipeline import rewritten_graph
from tacticopt.rewrites.registry import rewrites_in


class Analysis:
    def __init__(self, source: Source, sets: ValidationSets, progress: Progress) -> None:
        self._source = source
        self._sets = sets
        self._progress = progress
        self._float_nodes = cache(float_nodes)
        self._beyond_fp16 = cache(self._find_beyond_fp16)
        self._applied = cache(applied_rewrites)
        self._calibration = cache(Calibration.read)

    def float_nodes(self, settings: Settings) -> list[str]:
        return self._float_nodes(rewritten_graph(self._source, settings))

    def beyond_fp16(self, settings: Settings) -> list[str]:
        return self._beyond_fp16(rewritten_graph(self._source, settings))

    def idle_rewrites(self, settings: Settings) -> set[str]:
        """The rewrites in these settings that leave the graph as it is."""
        wanted = {spec.knob for spec in rewrites_in(settings)}
        return wanted and wanted - set(self._applied(rewritten_graph(self._source, settings)))

    def calibration(self, settings: Settings) -> Calibration:
        """Return the calibration, which is empty if ONNX Runtime cannot run the model."""
        return self._calibration(self._calibrated(settings))

    def calibration_file(self, settings: Settings) -> Path | None:
        """Return the calibration file for these settings, or None if they do not quantize."""
        quantizes = eight_bit_type(settings.get(PRECISION)) and not self._source.model.quantized
        return self._calibrated(settings) if quantizes else None

    def _find_beyond_fp16(self, graph: Path) -> list[str]:
        self._progress.stage("Looking for tensors beyond FP16's range")
        return beyond_fp16(graph, self._sets.watched)

    def _calibrated(self, settings: Settings) -> Path:
        rewrites = [spec.knob for spec in rewrites_in(settings)]
        folder = self._source.scratch / f"calibration-{digest(rewrites)[:16]}"
        if not (path := folder / CALIBRATION_FILE).exists():
            self._progress.stage("Calibrating for 8 bits")
            folder.mkdir(exist_ok=True)
            save_sets(inputs := folder / "inputs.npz", self._sets.for_calibration())
            found = calibrate(rewritten_graph(self._source, settings), SavedSets(inputs))
            inputs.unlink()
            (found or Calibration()).write(path)
        return path
