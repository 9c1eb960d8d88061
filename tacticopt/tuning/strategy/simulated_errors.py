"""Judging simulated 8-bit graphs against the float graph, on the first few sets."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path

from tacticopt.accuracy.gate import Gate
from tacticopt.core.arrays.saved_sets import SavedSets, save_sets
from tacticopt.core.errors import BackendError, InputError
from tacticopt.core.records.progress import Progress
from tacticopt.quantization.simulation import Simulation
from tacticopt.reference.outputs import write_reference

# Work is counted in multiplications and not in seconds, so that every run gets the same answers.
# A simulation takes as many sets as fit, and at least one.
_WORK_OF_A_RUN = 3e11
_WORK_OF_MANY_RUNS = 4e12
_MOST_SETS = 8
_MOST_OUTPUT_BYTES = 1 << 30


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
