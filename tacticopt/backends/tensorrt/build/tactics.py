"""Recording and forcing tactics, with IAlgorithmSelector or the editable timing cache.

With the latter, the builder's verbose log is the only source of each layer's tactic timings.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tacticopt.backends.protocol import Survey
from tacticopt.backends.tensorrt.library import Library
from tacticopt.backends.tensorrt.run.profiler import kernels_of
from tacticopt.core.records.recipe import Tactic

_NUMBER = r"\d+(?:\.\d*)?(?:[eE][-+]?\d+)?"

_MOST_RUNNERS_UP = 12
# A kernel's isolated timing can be off by tens of percent, but not by more.
_IN_CONTENTION = 1.5


@dataclass
class Contest:
    """The tactics that were timed for one layer on one set of tensor formats."""

    layer: str = ""
    times_ms: dict[str, float] = field(default_factory=dict)
    kernels: dict[str, str] = field(default_factory=dict)
    # The cache key and the chosen tactic are logged only with an editable timing cache.
    key: str = ""
    chosen: str = ""


def tactic_id(number: int) -> str:
    """Format a tactic's 64 bits, which TensorRT reports both signed and unsigned."""
    return f"{number % (1 << 64):#018x}"


class RunnerLog:
    """Parses the `Timing Runner` log of TensorRT 8.5 to 10."""

    _RUNNER = re.compile(r"-+ Timing Runner: (.*) \([^()]*\)$")
    _TIME = re.compile(rf"(?:Tactic Name: (\S+) )?Tactic: (0x[0-9a-f]+) Time: ({_NUMBER})")
    _NAME = re.compile(r"Set Tactic Name: (\S+) Tactic: (0x[0-9a-f]+)")

    def __init__(self) -> None:
        self.contests: list[Contest] = []

    def read(self, line: str) -> None:
        if "*** Autotuning " in line:
            self.contests.append(Contest())
        elif not self.contests:
            return
        elif runner := self._RUNNER.match(line):
            self.contests[-1].layer = runner[1]
        elif timed := self._TIME.match(line):
            tactic = tactic_id(int(timed[2], 16))
            self.contests[-1].times_ms[tactic] = float(timed[3])
            if timed[1]:
                self.contests[-1].kernels[tactic] = timed[1]
        elif named := self._NAME.search(line):
            self.contests[-1].kernels[tactic_id(int(named[2], 16))] = named[1]


class EditableLog:
    """Parses the log that TensorRT 10.8 and later write when the timing cache is editable."""

    _START = re.compile(r"Autotuning op (.*)\(key: (0x[0-9a-f]{32})\)")
    _ROW = re.compile(rf"\s*\d+,\s*({_NUMBER}),[^,]*,[^,]*,\s*([^,]+),\s*(0x[0-9a-f]+),")
    _CHOICE = re.compile(r"\(tactic hash, cost\(in ms\)\):(0x[0-9a-f]+)")

    def __init__(self) -> None:
        self.contests: list[Contest] = []

    def read(self, line: str) -> None:
        if start := self._START.search(line):
            self.contests.append(Contest(start[1], key=start[2]))
        elif not self.contests or self.contests[-1].chosen:
            return
        elif row := self._ROW.match(line):
            tactic = tactic_id(int(row[3], 16))
            self.contests[-1].times_ms[tactic] = float(row[1])
            self.contests[-1].kernels[tactic] = row[2].strip()
        elif choice := self._CHOICE.search(line):
            self.contests[-1].chosen = tactic_id(int(choice[1], 16))


class Steering(Protocol):
    """Records and forces the tactics of one build."""

    # A layer that is found in a timing cache offers only the cached tactic.
    takes_a_cache: bool
    fills_a_cache: bool

    def read(self, line: str) -> None:
        """Take a line of the build's log."""

    def attach(self, config: Any, cache: Any) -> None: ...

    def findings(self, plan: Any) -> tuple[Survey, tuple[str, ...]]:
        """Return each layer's ranked tactics, and the layers that ignored a forced tactic."""


def steering(library: Library, wanted: Mapping[str, Tactic]) -> Steering:
    return (_ByCache if library.edits_timing_cache else _BySelector)(library, wanted)


class _BySelector:
    takes_a_cache = fills_a_cache = False

    def __init__(self, library: Library, wanted: Mapping[str, Tactic]) -> None:
        self._library = library
        self._wanted = wanted
        self._log = RunnerLog()
        self._chosen: dict[str, Tactic] = {}

    def read(self, line: str) -> None:
        self._log.read(line)

    def attach(self, config: Any, cache: Any) -> None:
        trt, select, report = self._library.trt, self._select, self._report

        class Selector(trt.IAlgorithmSelector):  # type: ignore[name-defined,misc]
            def select_algorithms(self, site: Any, choices: Sequence[Any]) -> list[int]:
                return select(site, choices)

            def report_algorithms(self, sites: Sequence[Any], choices: Sequence[Any]) -> None:
                report(sites, choices)

        config.algorithm_selector = Selector()

    def findings(self, plan: Any) -> tuple[Survey, tuple[str, ...]]:
        contests: dict[str, list[Contest]] = {}
        for contest in self._log.contests:
            contests.setdefault(contest.layer, []).append(contest)
        survey = {}
        for layer, chosen in self._chosen.items():
            own = [each for each in contests.get(layer, ()) if chosen.id in each.times_ms]
            best = min(own, key=lambda each: each.times_ms[chosen.id], default=Contest())
            survey[layer] = _ranked(best, chosen.id, chosen.place)
        unheeded = (
            layer
            for layer, tactic in self._wanted.items()
            if layer not in self._chosen or self._chosen[layer].id != tactic.id
        )
        return survey, tuple(unheeded)

    def _select(self, site: Any, choices: Sequence[Any]) -> list[int]:
        """Match the I/O formats too, since one tactic number may occur with several formats."""
        if tactic := self._wanted.get(site.name):
            number = int(tactic.id, 16)
            numbers = (number, number - (1 << 64))
            if own := [
                index
                for index, choice in enumerate(choices)
                if choice.algorithm_variant.tactic in numbers
                and _formats(site, choice) == tactic.place
            ]:
                return own
        return list(range(len(choices)))

    def _report(self, sites: Sequence[Any], choices: Sequence[Any]) -> None:
        for site, choice in zip(sites, choices, strict=True):
            number = choice.algorithm_variant.tactic
            self._chosen[site.name] = Tactic(tactic_id(number), _formats(site, choice))


class _ByCache:
    fills_a_cache = True

    def __init__(self, library: Library, wanted: Mapping[str, Tactic]) -> None:
        self._library = library
        self._wanted = wanted
        self._log = EditableLog()
        self.takes_a_cache = bool(wanted)

    def read(self, line: str) -> None:
        self._log.read(line)

    def attach(self, config: Any, cache: Any) -> None:
        trt = self._library.trt
        for tactic in self._wanted.values():
            # An unknown key is refused, which `findings` detects in the engine.
            value = trt.TimingCacheValue(int(tactic.id, 16), 1.0)
            cache.update(trt.TimingCacheKey.parse(tactic.place), value)

    def findings(self, plan: Any) -> tuple[Survey, tuple[str, ...]]:
        library, trt = self._library, self._library.trt
        engine = library.start("Runtime").deserialize_cuda_engine(plan)
        if engine is None:
            raise library.failure("cannot load the engine that it has built")
        kernels = kernels_of(trt, engine)
        survey = {}
        for contest in self._log.contests:
            # An operation is timed for several formats. Its name is a prefix of the layer's.
            kernel = contest.kernels.get(contest.chosen)
            layers = [n for n in kernels if n.startswith(contest.layer) and kernels[n] == kernel]
            if layers:
                survey[min(layers, key=len)] = _ranked(contest, contest.chosen, contest.key)
        unheeded = (name for name, each in self._wanted.items() if kernels.get(name) != each.kernel)
        return survey, tuple(unheeded)


def _formats(site: Any, choice: Any) -> str:
    tensors = map(choice.get_algorithm_io_info, range(site.num_inputs + site.num_outputs))
    return " ".join(f"{each.dtype.name}{each.strides}".replace(" ", "") for each in tensors)


def _ranked(contest: Contest, chosen: str, place: str) -> tuple[Tactic, ...]:
    times = contest.times_ms
    limit = _IN_CONTENTION * times.get(chosen, 0.0)
    others = sorted((t for t in times if t != chosen and times[t] <= limit), key=times.__getitem__)
    ranked = (chosen, *others[:_MOST_RUNNERS_UP])
    return tuple(Tactic(each, place, contest.kernels.get(each, "")) for each in ranked)
