"""Reads a GPU's state through NVML, or a Jetson's from files, since it has little or no NVML.

A missing reading is None, and no setting is changed.
"""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from tacticopt.core.records.record import Environment
from tacticopt.core.records.timing import Conditions
from tacticopt.gpu.driver import Device
from tacticopt.gpu.presence import driver_cuda_version

# NVML's clock event reasons. Idling and clocks that the owner chose are not throttling.
_THROTTLE_BITS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_SM_CLOCK = 1
_MEMORY_CLOCK = 2
_GPU_SENSOR = 0
_APPLICATION_TARGET = 1

_GPU_CLOCKS = ("*.gpu", "*.ga10b", "*.gv11b", "*.gp10b", "gpu-gpc-*")


class Telemetry:
    def __init__(self, device: Device, root: Path = Path("/")) -> None:
        self._device = device
        self._root = root
        self._nvml: Any = None
        self._handle: Any = None
        # The handle whose processes compete with ours: the card's, or its MIG instance's.
        self._instance: Any = None
        try:
            import pynvml
        except ImportError:
            return
        self._nvml = pynvml
        self._call("nvmlInit")
        self._handle = self._call("nvmlDeviceGetHandleByPciBusId", device.pci_bus_id)
        self._instance = self._handle
        is_split, _ = self._ask("MigMode") or (False, False)
        if is_split:
            name = device.uuid and device.uuid.replace("GPU-", "MIG-")
            self._instance = name and self._call("nvmlDeviceGetHandleByUUID", name)

    def read(self, holds_gpu: bool = True) -> Conditions:
        """`holds_gpu` tells whether this process has a CUDA context on the device."""
        reasons = self._ask("CurrentClocksEventReasons")
        if reasons is None:
            reasons = self._ask("CurrentClocksThrottleReasons")
        processes = self._ask_of(self._instance, "ComputeRunningProcesses")
        # Here and for the application clock, the older function is to go with CUDA 14.
        temperature = self._ask("TemperatureV", _GPU_SENSOR)
        if temperature is None:
            temperature = self._ask("Temperature", _GPU_SENSOR)
        return Conditions(
            clock_mhz=self._ask("ClockInfo", _SM_CLOCK) or clock_mhz("cur", self._root),
            memory_clock_mhz=self._ask("ClockInfo", _MEMORY_CLOCK),
            throttle=None if reasons is None else _throttle_names(reasons),
            neighbours=None
            if processes is None
            else count_neighbours([process.pid for process in processes], holds_gpu),
            temperature_c=temperature,
            power_w=self._watts("PowerUsage"),
        )

    def environment(self) -> Environment:
        """The settings that can change latency without changing which engine is valid."""
        cuda = driver_cuda_version()
        return {
            "gpu_uuid": self._device.uuid,
            "gpu_memory_mib": self._device.memory_bytes >> 20,
            "driver": self._call("nvmlSystemGetDriverVersion"),
            "driver_cuda": f"{cuda[0]}.{cuda[1]}" if cuda else None,
            "max_clock_mhz": self._ask("MaxClockInfo", _SM_CLOCK) or clock_mhz("max", self._root),
            "max_memory_clock_mhz": self._ask("MaxClockInfo", _MEMORY_CLOCK),
            "memory_bus_bits": self._ask("MemoryBusWidth"),
            "application_clock_mhz": self._ask("Clock", _SM_CLOCK, _APPLICATION_TARGET)
            or self._ask("ApplicationsClock", _SM_CLOCK),
            "power_limit_w": self._watts("EnforcedPowerLimit"),
            "default_power_limit_w": self._watts("PowerManagementDefaultLimit"),
            # The link's current generation drops whenever the GPU idles, so its limit is recorded.
            "pcie_generation": self._ask("MaxPcieLinkGeneration"),
            "pcie_width": self._ask("CurrPcieLinkWidth"),
            "pcie_max_width": self._ask("MaxPcieLinkWidth"),
            "persistence_mode": self._ask("PersistenceMode"),
        }

    def _watts(self, what: str) -> float | None:
        milliwatts = self._ask(what)
        return None if milliwatts is None else round(milliwatts / 1000, 1)

    def _ask(self, what: str, *arguments: object) -> Any:
        return self._ask_of(self._handle, what, *arguments)

    def _ask_of(self, handle: Any, what: str, *arguments: object) -> Any:
        return None if handle is None else self._call(f"nvmlDeviceGet{what}", handle, *arguments)

    def _call(self, name: str, *arguments: object) -> Any:
        function = getattr(self._nvml, name, None)
        if function is None:
            return None
        try:
            return function(*arguments)
        except self._nvml.NVMLError:
            return None


def count_neighbours(pids: Collection[int], holds_gpu: bool) -> int | None:
    """How many of NVML's processes are not this one.

    In a container NVML gives the host's process ids, or hides processes altogether, so the count
    goes by whether this process must be among them and not by finding its id.
    """
    if not holds_gpu:
        return sum(pid != os.getpid() for pid in pids)
    return len(pids) - 1 if pids else None


def _throttle_names(reasons: int) -> tuple[str, ...]:
    return tuple(name for bit, name in _THROTTLE_BITS.items() if reasons & bit)


def jetson_power_mode(root: Path = Path("/")) -> str | None:
    """nvpmodel's mode, which changes how many cores run and how fast."""
    with suppress(OSError):
        if mode := re.search(r"pmode:(\d+)", (root / "var/lib/nvpmodel/status").read_text()):
            return str(int(mode[1]))
    return None


def clock_mhz(which: str = "cur", root: Path = Path("/")) -> int | None:
    """The GPU's `cur` or `max` clock."""
    for pattern in _GPU_CLOCKS:
        for path in root.glob(f"sys/class/devfreq/{pattern}/{which}_freq"):
            with suppress(OSError, ValueError):
                return int(path.read_text()) // 1_000_000
    return None
