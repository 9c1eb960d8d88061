"""Activation ranges and calibration, from running a graph on the host.

Rewrites change which tensors exist, so each analysis runs once for each rewritten graph.
"""

from functools import cache
from pathlib import Path

from tacticopt.core.records.build_input import Source
from tacticopt.core.records.knobs import Offer, Settings
from tacticopt.core.records.progress import Progress
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.reference.fp16_range import beyond_fp16, float_nodes
from tacticopt.rewrites.applying import applied_rewrites
from tacticopt.rewrites.pipeline import rewritten_graph
from tacticopt.rewrites.registry import rewrites_in
from tacticopt.tuning.strategy.analysis import EightBitAnalysis


class Analysis:
    def __init__(
        self,
        source: Source,
        sets: ValidationSets,
        offer: Offer,
        progress: Progress,
        calibration_method: str | None = None,
    ) -> None:
        self._source = source
        self._sets = sets
        self._progress = progress
        self._float_nodes = cache(float_nodes)
        self._beyond_fp16 = cache(self._find_beyond_fp16)
        self._applied = cache(applied_rewrites)
        self.eight_bits = EightBitAnalysis(source, sets, offer, progress, calibration_method)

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
