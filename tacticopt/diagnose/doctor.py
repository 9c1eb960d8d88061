"""`doctor`: checks that the installed packages and the device's state are fit for tuning."""

import json
import os
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from tacticopt.backends.choice import BackendChoice, check_gpu_suits, choose_backend
from tacticopt.backends.host import host_environment
from tacticopt.core.errors import InputError, MachineError
from tacticopt.core.files import write_atomically
from tacticopt.core.ort_import import failure_in_a_child
from tacticopt.core.records.record import Environment, now
from tacticopt.core.serial import to_json
from tacticopt.diagnose.findings import Finding, state_under_load
from tacticopt.gpu.choice import open_driver
from tacticopt.gpu.presence import driver_cuda_version, has_nvidia_gpu, timing_failure
from tacticopt.gpu.telemetry import Telemetry, jetson_power_mode

_FORMAT = 1
_LEAST_FREE_MIB = 1024
_PACKAGES = (
    "cuda-bindings",
    "pycuda",
    "nvidia-ml-py",
    "onnx",
    "onnxruntime",
    "onnxruntime-gpu",
    "optuna",
)
_FLAVOURS = ("", "-cu13", "-cu12", "-cu11")


@dataclass(frozen=True)
class Checkup:
    taken: str
    # The back end that a search would use, if any works.
    backend: str | None
    # A value is None if the package is not installed or the fact cannot be read.
    stack: Environment
    host: Environment
    gpu: Environment
    findings: tuple[Finding, ...]

    @property
    def state(self) -> Environment:
        return {"backend": self.backend, **self.stack, **self.host, **self.gpu}


def examine(choice: BackendChoice, store: Path) -> Checkup:
    """Check this machine. A broken installation is returned as a finding, not raised."""
    stack = {name: _version(name) for name in _PACKAGES}
    for name in ("tensorrt", "tensorrt-rtx"):
        stack[name] = next(filter(None, (_version(name + suffix) for suffix in _FLAVOURS)), None)
    findings = list(clashes(stack, driver_cuda_version()))
    findings += _store_problems(store)
    backend, gpu = None, {}
    if failure := failure_in_a_child():
        findings.append(Finding("broken", failure.cause, failure.cure))
    try:
        if has_nvidia_gpu():
            gpu = _gpu_state(choice)
    except MachineError as error:
        findings.append(Finding("broken", error.cause, error.cure))
    try:
        target = replace(choice, name=choose_backend(choice.name)).runtime().target
        if target.backend != "cpu":
            # The version that really imports. On a Jetson it has no Python package metadata.
            stack[target.backend] = target.version
        check_gpu_suits(target)
        backend = None if failure else target.backend
    except MachineError as error:
        if not any(each.kind == "broken" and each.advice == error.cure for each in findings):
            findings.append(Finding("broken", error.cause, error.cure))
    host = {"os": platform.system(), "architecture": platform.machine(), **host_environment()}
    return Checkup(now(), backend, dict(stack), host, gpu, (*findings, *hazards(gpu)))


def clashes(stack: dict[str, str | None], driver_cuda: tuple[int, int] | None) -> Iterator[Finding]:
    if stack.get("onnxruntime") and stack.get("onnxruntime-gpu"):
        yield Finding(
            "clash",
            "onnxruntime and onnxruntime-gpu are both installed, and share one folder: "
            "whichever came last has overwritten the other.",
            "tacticopt works with either. To keep the GPU one: pip uninstall -y onnxruntime "
            "onnxruntime-gpu && pip install onnxruntime-gpu",
        )
    bindings = stack.get("cuda-bindings")
    if bindings and (failure := timing_failure(bindings, driver_cuda)):
        yield Finding("clash", failure.cause, failure.cure)
    elif bindings and driver_cuda and int(bindings.partition(".")[0]) > driver_cuda[0]:
        yield Finding(
            "clash",
            f"cuda-bindings {bindings} needs a newer driver than this one, "
            f"which serves CUDA {driver_cuda[0]}.{driver_cuda[1]}.",
            f"Run: pip install 'cuda-bindings=={driver_cuda[0]}.*'",
        )


def hazards(gpu: Environment) -> Iterator[Finding]:
    """Findings about GPU conditions that would skew a search or slow an engine now."""
    if gpu.get("neighbours"):
        yield Finding(
            "shared-gpu",
            f"Other processes hold the GPU ({gpu['neighbours']}), "
            "which disturbs the timing by which TensorRT picks its tactics.",
            "nvidia-smi lists them. Tune when they are gone.",
        )
    if gpu.get("throttle") not in (None, "none"):
        yield Finding(
            "throttled",
            f"The GPU is throttled right now ({gpu['throttle']}).",
            "Check its cooling and power supply, and what else is running on it.",
        )
    for name, limit, what, advice in (
        ("power_limit_w", "default_power_limit_w", "power limit, in watts,", "Ask who lowered it"),
        ("pcie_width", "pcie_max_width", "PCIe link's width", "Check its slot and riser"),
    ):
        value, most = gpu.get(name), gpu.get(limit)
        if isinstance(value, int | float) and isinstance(most, int | float) and value < most:
            yield Finding(
                name.removesuffix("_w").replace("_", "-"),
                f"The GPU's {what} is {value:g} where it could be {most:g}.",
                f"{advice}; the same GPU elsewhere may be faster.",
            )


def checkup_json(checkup: Checkup) -> dict[str, object]:
    fields = {"taken": checkup.taken, "fit": checkup.backend is not None, "state": checkup.state}
    return {"format": _FORMAT, **fields, "findings": to_json(checkup.findings)}


def save_state(checkup: Checkup, path: Path) -> None:
    write_atomically(path, f"{json.dumps(checkup_json(checkup), indent=2)}\n".encode())


def read_state(path: Path) -> dict[str, object]:
    cure = "Make one with: tacticopt doctor --save FILE"
    try:
        # As bytes, so that a BOM or UTF-16 from a Windows shell's `>` is understood.
        saved = json.loads(path.read_bytes())
        if saved["format"] > _FORMAT:
            raise InputError(f"{path} was saved by a newer tacticopt.", "Upgrade this one.")
        return dict(saved["state"])
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.", cure) from error
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a saved state.", cure) from error


def _store_problems(store: Path) -> Iterator[Finding]:
    folder = next(path for path in (store, *store.parents) if path.exists())
    free_mib = shutil.disk_usage(folder).free >> 20
    advice = "Loading still works. To search, mend that or choose another folder with --store."
    if not os.access(folder, os.W_OK):
        yield Finding("store", f"The store {store} cannot be written to.", advice)
    elif free_mib < _LEAST_FREE_MIB:
        yield Finding("store", f"The disk of the store {store} has {free_mib} MiB free.", advice)


def _gpu_state(choice: BackendChoice) -> Environment:
    device = open_driver(choice.cuda, choice.device).device
    telemetry = Telemetry(device)
    reading = telemetry.read(holds_gpu=False)
    state = state_under_load([reading])
    return {
        "gpu": device.name,
        "compute_capability": "{}.{}".format(*device.compute_capability),
        "multiprocessors": device.multiprocessors,
        **({"power_mode": mode} if (mode := jetson_power_mode()) else {}),
        **telemetry.environment(),
        "clock_mhz": reading.clock_mhz,
        "temperature_c": reading.temperature_c,
        "power_w": reading.power_w,
        "throttle": state["throttle"],
        "neighbours": state["neighbours"],
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
