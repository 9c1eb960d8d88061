import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from tacticopt import InputError, MachineError
from tacticopt.backends import choice
from tacticopt.backends.tensorrt.library import import_library
from tacticopt.backends.tensorrt.run.runtime import TensorRTRuntime
from tacticopt.diagnose.doctor import clashes
from tacticopt.gpu import presence
from tacticopt.gpu.choice import check_can_time
from tacticopt.workers.machines import require_version
from tests.fakes.driver import HostDriver
from tests.store.targets import TARGET


@pytest.fixture
def machine(monkeypatch):
    def set_up(gpu, driver=None, installed=()):
        for module in (choice, presence):
            monkeypatch.setattr(module, "has_nvidia_gpu", lambda: gpu)
            monkeypatch.setattr(module, "driver_cuda_version", lambda: driver)
        monkeypatch.setattr(presence, "first_capability", lambda: None)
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


def test_a_jetson_is_sent_to_jetpack_and_never_to_pip(machine, monkeypatch, tmp_path):
    assert not presence.is_jetson(tmp_path)
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/nv_tegra_release").touch()
    monkeypatch.setattr(presence, "is_jetson", partial(presence.is_jetson, tmp_path))
    machine(gpu=True, driver=(12, 6))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "broken_tensorrt.py").write_text("raise ImportError('libnvdla')")
    for failing in (
        partial(choice.choose_backend, "auto"),
        partial(import_library, "tensorrt", "no_tensorrt"),
        partial(import_library, "tensorrt", "broken_tensorrt"),
        partial(require_version, TARGET, "9.9"),
    ):
        with pytest.raises(MachineError, match=r"(?s)JetPack.*--system-site-packages") as raised:
            failing()
        assert "pip" not in raised.value.cure


@pytest.fixture
def bindings(monkeypatch):
    from tacticopt.gpu import bindings_driver

    def set_up(version, driver_cuda):
        monkeypatch.setattr(bindings_driver, "__version__", version)
        monkeypatch.setattr(bindings_driver, "driver_cuda_version", lambda: driver_cuda)
        return bindings_driver

    return set_up


def test_bindings_that_cannot_time_stop_a_search_before_it_builds(bindings):
    driver = SimpleNamespace(name="bindings")
    for fit in (("13.0.1", (12, 8)), ("12.9.1", (12, 2)), ("13.0.1", (13, 0))):
        bindings(*fit)
        check_can_time(driver)
    bindings("13.0.1", (12, 6))
    check_can_time(SimpleNamespace(name="pycuda"))
    runtime = TensorRTRuntime.__new__(TensorRTRuntime)
    runtime.driver = driver
    with pytest.raises(MachineError, match=r"cannot time .* CUDA 12\.6") as raised:
        choice.BackendChoice("tensorrt").builder(runtime)
    (finding,) = clashes({"cuda-bindings": "13.0.1"}, (12, 6))
    assert raised.value.cure == finding.advice == "Run: pip install 'cuda-bindings==12.*'"


def test_a_timing_on_such_bindings_has_the_same_cure(bindings, monkeypatch):
    def missing(*events):
        raise RuntimeError('Function "cuEventElapsedTime_v2" not found')

    module = bindings("13.0.1", (12, 6))
    calls = {"cuEventCreate": lambda flags: (0, 1), "CUstream": int, "cuEventElapsedTime": missing}
    monkeypatch.setattr(module, "cu", SimpleNamespace(**calls))
    event = module._Event(SimpleNamespace(handle=0))
    with pytest.raises(MachineError, match="cuda-bindings==12"):
        event.ms_since(event)


@pytest.mark.parametrize(
    ("backend", "version", "capability", "last"),
    [
        ("tensorrt", "10.4.0", "7.0", None),
        ("tensorrt", "10.5.0", "7.0", "tensorrt-cu12==10.4.*"),
        ("tensorrt", "11.1.0.1", "7.5", None),
        ("tensorrt", "11.1.0.1", "12.0", None),
        ("tensorrt", "8.6.1", "6.1", None),
        ("tensorrt", "10.0.1", "6.1", "tensorrt==8.6.*"),
        ("tensorrt", "10.16.1", "6.1", "tensorrt==8.6.*"),
        ("tensorrt-rtx", "1.4.0.76", "7.0", "tensorrt-cu12==10.4.*"),
    ],
)
def test_an_old_gpu_is_told_its_last_tensorrt_before_a_build(backend, version, capability, last):
    runtime = TensorRTRuntime.__new__(TensorRTRuntime)
    runtime.library, runtime.driver = None, HostDriver()
    runtime.target = replace(
        TARGET, backend=backend, version=version, compute_capability=capability
    )
    if last is None:
        assert choice.BackendChoice(backend).builder(runtime)
        return
    with pytest.raises(MachineError, match=f"capability is {capability}") as raised:
        choice.BackendChoice(backend).builder(runtime)
    assert raised.value.cure.endswith(f"pip install '{last}'")
