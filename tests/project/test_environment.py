"""What the set-up scripts install for a machine."""

import runpy

import pytest

from tacticopt.gpu import presence
from tests.conftest import ROOT


@pytest.mark.parametrize(
    ("gpu", "driver", "has_tensorrt", "expected"),
    [
        (False, None, False, []),
        (False, (13, 0), False, []),
        (True, None, False, []),
        (True, (12, 4), False, ["cuda-bindings==12.*", "tensorrt-cu12"]),
        (True, (13, 0), False, ["cuda-bindings==13.*", "tensorrt-cu13"]),
        (True, (12, 6), True, ["cuda-bindings==12.*"]),
    ],
)
def test_the_gpus_packages_suit_its_driver(monkeypatch, gpu, driver, has_tensorrt, expected):
    monkeypatch.setattr(presence, "has_nvidia_gpu", lambda: gpu)
    monkeypatch.setattr(presence, "driver_cuda_version", lambda: driver)
    monkeypatch.setattr(presence, "first_capability", lambda: (9, 0))
    script = runpy.run_path(str(ROOT / "scripts" / "environment.py"))
    assert script["gpu_requirements"](has_tensorrt) == expected
    monkeypatch.setattr(presence, "is_jetson", lambda: True)
    assert script["gpu_requirements"](has_tensorrt) == expected[:1]
