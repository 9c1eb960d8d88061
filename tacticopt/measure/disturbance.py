"""Detects disturbed measurements from GPU telemetry: clocks, throttling and other processes."""

from tacticopt.core.records.timing import Conditions, Race
from tacticopt.core.text import counted

POWER_CAP = "power cap"
_CLOCK_STEP = 0.02


def is_disturbed(before: Conditions, after: Conditions) -> bool:
    """Whether the device's state changed during a round. A steady state slows all lanes alike."""
    if before.neighbours != after.neighbours or slowdowns(before) != slowdowns(after):
        return True
    # Under a power cap the clock fluctuates all the time, as it will in service.
    if all(POWER_CAP in (reading.throttle or ()) for reading in (before, after)):
        return False
    clocks = (before.clock_mhz, after.clock_mhz), (before.memory_clock_mhz, after.memory_clock_mhz)
    return any(old and new and abs(new - old) > _CLOCK_STEP * old for old, new in clocks)


def slowdowns(reading: Conditions) -> set[str]:
    return set(reading.throttle or ()) - {POWER_CAP}


def caveats(race: Race) -> list[str]:
    """Warnings that must be shown with a race's figures."""
    notes = []
    if neighbours := max((reading.neighbours or 0 for reading in race.conditions), default=0):
        others = "1 other process" if neighbours == 1 else f"{neighbours} other processes"
        notes.append(
            f"{others} held the GPU while it was timed. The engines took turns, so the ratios "
            "are fair, but the latencies may be high; nvidia-smi lists the processes."
        )
    if reasons := sorted({reason for reading in race.conditions for reason in slowdowns(reading)}):
        notes.append(
            f"The GPU was throttled while it was timed ({', '.join(reasons)}). "
            "Check its cooling and power supply."
        )
    if race.disturbed_rounds:
        notes.append(
            f"The GPU's state kept changing, so {counted(race.disturbed_rounds, 'disturbed round')}"
            " had to be kept. Measure again when the machine is quiet."
        )
    return notes
