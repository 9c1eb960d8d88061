"""What a search learns of a model by running it on the host. Each part is worked out once."""

import json
from collections.abc import Sequence
from functools import cached_property

from tacticopt.backends.protocol import Source
from tacticopt.core.files import write_atomically
from tacticopt.core.progress import Progress
from tacticopt.core.recipe import Calibration
from tacticopt.core.serial import to_json
from tacticopt.core.tensors import Arrays
from tacticopt.data.split import calibration_sets
from tacticopt.quantization.calibration import calibrate
from tacticopt.reference.fp16_range import beyond_fp16, float_nodes


class Analysis:
    def __init__(
        self,
        source: Source,
        sets: Sequence[Arrays],
        given_inputs: Sequence[Arrays],
        progress: Progress,
    ) -> None:
        self._source = source
        self._sets = sets
        self._given_inputs = given_inputs
        self._progress = progress

    @cached_property
    def float_nodes(self) -> list[str]:
        return float_nodes(self._source.path)

    @cached_property
    def beyond_fp16(self) -> list[str]:
        self._progress.stage("Looking for tensors beyond FP16's range")
        return beyond_fp16(self._source.path, self._sets)

    @cached_property
    def calibration(self) -> Calibration:
        """Written where the builders read it. Empty if ONNX Runtime cannot run the model."""
        source = self._source
        if not source.calibration.exists():
            self._progress.stage("Calibrating for 8 bits")
            found = calibrate(source.path, calibration_sets(self._given_inputs)) or Calibration()
            write_atomically(source.calibration, json.dumps(to_json(found)).encode())
        return source.read_calibration()
