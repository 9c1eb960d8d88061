"""What the diagnostic commands report: findings, a machine's state, and how two states differ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low

from tacticopt.core.records.record import Environment
from tacticopt.core.records.timing import Conditions

# Facts that can change an engine's latency, each with the reason. Others are listed without one.
_EFFECTS = {
    "driver": "drivers differ in launch cost and power management",
    "max_clock_mhz": "compute-bound layers follow the clock",
    "application_clock_mhz": "compute-bound layers follow the clock",
    "loaded_clock_mhz": "compute-bound layers follow the clock",
    "max_memory_clock_mhz": "memory-bound layers follow the memory clock",
    "power_limit_w": "a lower limit lowers the clock under load",
    "power_mode": "it sets a Jetson's clocks and cores",
    "pcie_generation": "transfers and launches follow the link",
    "pcie_width": "transfers follow the link",
    "neighbours": "processes take turns on a GPU",
    "throttle": "throttling lowers the clock",
    "processor": "launches are the processor's work",
    "usable_cores": "launches are the processor's work",
    "cpu_governor": "power saving slows launches after idling",
    "gpu": "another GPU needs its own engine",
    "tensorrt": "another TensorRT needs its own engine",
    "tensorrt-rtx": "another TensorRT needs its own engine",
}
# Relative tolerances for noisy readings. A smaller change is not reported.
_SLACK = {"loaded_clock_mhz": 0.03, "clock_mhz": 0.03, "temperature_c": 0.15, "power_w": 0.5}


@dataclass(frozen=True)
class Difference:
    name: str
    before: object
    after: object
    effect: str | None

    @property
    def may_slow(self) -> bool:
        """Whether the change can slow an engine.

        A higher clock or limit cannot, nor can fewer other processes or an end to throttling.
        """
        if isinstance(self.before, int | float) and isinstance(self.after, int | float):
            return bool(self.effect) and (self.after > self.before) == (self.name == "neighbours")
        return bool(self.effect) and (self.name, self.after) != ("throttle", "none")


def differences(before: Mapping[str, object], after: Mapping[str, object]) -> list[Difference]:
    """The facts that differ between two states. Facts that can change latency come first."""
    found = []
    for name in dict.fromkeys((*before, *after)):
        old, new = before.get(name), after.get(name)
        if isinstance(old, int | float) and isinstance(new, int | float):
            is_same = abs(new - old) <= _SLACK.get(name, 0.0) * abs(old)
        else:
            is_same = old == new
        if not is_same:
            found.append(Difference(name, old, new, _EFFECTS.get(name)))
    return sorted(found, key=lambda difference: difference.effect is None)


def state_under_load(readings: Sequence[Conditions]) -> Environment:
    clocks = [reading.clock_mhz for reading in readings if reading.clock_mhz]
    neighbours = [reading.neighbours for reading in readings if reading.neighbours is not None]
    throttles = [reading.throttle for reading in readings if reading.throttle is not None]
    reasons = sorted({reason for throttle in throttles for reason in throttle})
    return {
        "loaded_clock_mhz": median_low(clocks) if clocks else None,
        "neighbours": max(neighbours, default=None),
        "throttle": (", ".join(reasons) or "none") if throttles else None,
    }


@dataclass(frozen=True)
class Finding:
    kind: str
    evidence: str
    advice: str
    # Seconds into the run at which it began, where that is known.
    start_s: float | None = None
