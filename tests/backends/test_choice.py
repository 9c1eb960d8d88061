import sys

import pytest

from tacticopt import InputError, MachineError
from tacticopt.backends import choice
from tacticopt.backends.tensorrt.library import import_library
from tacticopt.gpu import presence


@pytest.fixture
def machine(monkeypatch):
    def set_up(gpu, driver=None, installed=()):
        for module in (choice, presence):
            monkeypatch.setattr(module, "has_nvidia_gpu", lambda: gpu)
            monkeypatch.setattr(module, "driver_cuda_version", lambda: driver)
        monkeypatch.setattr(choice, "is_installed", lambda name: name in installed)

    return set_up


def test_auto(machine):
    machine(gpu=False, installed=["tensorrt"])
    assert choice.choose_backend("auto") == "cpu"
    machine(gpu=True, driver=(13, 0), installed=["tensorrt-rtx", "tensorrt"])
    assert choice.choose_backend("auto") == "tensorrt"
    assert choice.choose_backend("cpu") == "cpu"
    machine(gpu=True, driver=(13, 0), installed=["tensorrt-rtx"])
    assert choice.choose_backend("auto") == "tensorrt-rtx"
    with pytest.raises(InputError, match="'tensorrt'"):
        choice.choose_backend("tensort")


@pytest.mark.parametrize(
    ("driver", "command"),
    [
        (None, "docker run --gpus all"),
        ((12, 8), "pip install tensorrt-cu12"),
        ((13, 0), "tensorrt-cu13"),
    ],
)
def test_a_gpu_with_broken_software_never_means_the_cpu(machine, driver, command):
    machine(gpu=True, driver=driver)
    with pytest.raises(MachineError, match=command):
        choice.choose_backend("auto")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "TensorRT is not installed"),
        ("raise ImportError('libnvinfer.so.10: cannot open')", "broken: libnvinfer"),
        ("__version__ = '8.2.1'\nBuilderFlag = None", "older than 8.5"),
    ],
)
def test_a_missing_or_broken_tensorrt_comes_with_its_cure(tmp_path, monkeypatch, source, words):
    monkeypatch.syspath_prepend(tmp_path)
    if source:
        (tmp_path / "some_tensorrt.py").write_text(source)
    with pytest.raises(MachineError, match=words) as raised:
        import_library("tensorrt", "some_tensorrt")
    sys.modules.pop("some_tensorrt", None)
    assert "pip install" in raised.value.cure
