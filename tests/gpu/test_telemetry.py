import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tacticopt.core.records.timing import Conditions
from tacticopt.gpu.presence import has_nvidia_gpu
from tacticopt.gpu.telemetry import Telemetry, count_neighbours, jetson_power_mode
from tests.fakes.driver import HostDriver

DEVICE = HostDriver().device


def tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


@pytest.mark.skipif(sys.platform == "win32", reason="reads Linux's device files")
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, False),
        ({"dev/nvidia0": ""}, True),
        ({"etc/nv_tegra_release": ""}, True),
        (
            {
                "sys/bus/pci/devices/a/vendor": "0x10de\n",
                "sys/bus/pci/devices/a/class": "0x030200\n",
            },
            True,
        ),
        # An NVSwitch or a sound device of theirs is no GPU.
        (
            {
                "sys/bus/pci/devices/a/vendor": "0x10de\n",
                "sys/bus/pci/devices/a/class": "0x068000\n",
            },
            False,
        ),
        (
            {
                "sys/bus/pci/devices/a/vendor": "0x1002\n",
                "sys/bus/pci/devices/a/class": "0x030000\n",
            },
            False,
        ),
    ],
)
def test_a_gpu_is_found_without_its_driver(tmp_path, files, expected):
    assert has_nvidia_gpu(tree(tmp_path, files)) is expected


@pytest.mark.parametrize(
    ("pids", "holds_gpu", "expected"),
    [
        ([os.getpid()], True, 0),
        ([os.getpid(), 1], True, 1),
        # Another PID namespace: we are listed under the host's id, or not at all.
        ([987654321], True, 0),
        ([987654321, 987654322], True, 1),
        ([], True, None),
        ([987654321], False, 1),
        ([], False, 0),
    ],
)
def test_we_are_never_our_own_neighbour(pids, holds_gpu, expected):
    assert count_neighbours(pids, holds_gpu) == expected


def test_a_jetson_without_nvml_still_gives_its_clock_and_mode(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    root = tree(
        tmp_path,
        {
            "sys/class/devfreq/17000000.gpu/cur_freq": "306000000\n",
            "sys/class/devfreq/17000000.gpu/max_freq": "1300500000\n",
            "var/lib/nvpmodel/status": "pmode:0002 fmode:fanNull",
        },
    )
    telemetry = Telemetry(DEVICE, root)
    assert telemetry.read() == Conditions(clock_mhz=306)
    assert (telemetry.environment()["max_clock_mhz"], jetson_power_mode(root)) == (1300, "2")


def test_a_partial_nvml_gives_what_it_has(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise LookupError

    nvml = SimpleNamespace(
        NVMLError=LookupError,
        nvmlDeviceGetHandleByPciBusId=lambda bus: "handle",
        nvmlDeviceGetClockInfo=lambda handle, which: {1: 1400}[which],
        nvmlDeviceGetCurrentClocksEventReasons=unsupported,
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda handle: 0x01 | 0x04 | 0x20,
        nvmlDeviceGetComputeRunningProcesses=unsupported,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    assert Telemetry(DEVICE, tmp_path).read() == Conditions(
        clock_mhz=1400, throttle=("power cap", "thermal slowdown")
    )


def test_every_nvml_function_that_we_call_exists(monkeypatch):
    import pynvml

    called = set()
    monkeypatch.setattr(Telemetry, "_call", lambda self, name, *arguments: called.add(name))
    telemetry = Telemetry(DEVICE)
    telemetry._handle = telemetry._instance = "handle"
    telemetry._ask("MigMode")
    telemetry.read()
    telemetry.environment()
    assert len(called) > 12
    assert {name for name in called if not hasattr(pynvml, name)} == set()


@pytest.mark.parametrize(
    ("mode", "uuid", "neighbours"),
    [(0, "GPU-1", 2), (1, "GPU-1", 0), (1, "GPU-2", None), (1, None, None)],
)
def test_other_mig_instances_are_no_neighbours(monkeypatch, mode, uuid, neighbours):
    running = {"card": [1, 2, 3], "instance": [1]}
    nvml = SimpleNamespace(
        NVMLError=LookupError,
        nvmlDeviceGetHandleByPciBusId=lambda bus: "card",
        nvmlDeviceGetHandleByUUID={"MIG-1": "instance"}.__getitem__,
        nvmlDeviceGetMigMode=lambda handle: [mode, 1],
        nvmlDeviceGetComputeRunningProcesses=lambda handle: [
            SimpleNamespace(pid=pid) for pid in running[handle]
        ],
        nvmlDeviceGetPowerUsage={"card": 70_000}.__getitem__,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    reading = Telemetry(replace(DEVICE, uuid=uuid)).read()
    assert (reading.neighbours, reading.power_w) == (neighbours, 70)


@pytest.mark.parametrize("names", [("TemperatureV", "Clock"), ("Temperature", "ApplicationsClock")])
def test_either_generation_of_nvml_gives_the_temperature_and_the_clock(monkeypatch, names):
    import pynvml

    target = [pynvml.NVML_CLOCK_ID_APP_CLOCK_TARGET] * (names[1] == "Clock")
    clocks = {(pynvml.NVML_CLOCK_SM, *target): 1400}
    nvml = SimpleNamespace(NVMLError=LookupError, nvmlDeviceGetHandleByPciBusId=lambda bus: "card")
    setattr(nvml, f"nvmlDeviceGet{names[0]}", lambda handle, sensor: 0)
    setattr(nvml, f"nvmlDeviceGet{names[1]}", lambda handle, *which: clocks[which])
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    telemetry = Telemetry(DEVICE)
    assert telemetry.read().temperature_c == 0
    assert telemetry.environment()["application_clock_mhz"] == 1400
