"""Parsing each layer's tactic timings from the builder's verbose log, their only source."""

import re
from dataclasses import dataclass, field

_NUMBER = r"\d+(?:\.\d*)?(?:[eE][-+]?\d+)?"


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
