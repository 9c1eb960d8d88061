"""The available back ends, and how `auto` chooses one."""

from dataclasses import dataclass
from importlib.util import find_spec

from tacticopt.backends.protocol import Builder, Runtime
from tacticopt.core.errors import InputError, MachineError, suggest
from tacticopt.core.records.request import BACKEND_TITLES, Target
from tacticopt.gpu.presence import (
    DROPPED_GPUS,
    driver_cuda_version,
    driver_failure,
    has_nvidia_gpu,
    tensorrt_cure,
)

# In the order of preference.
GPU_MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}
BACKENDS = (*GPU_MODULES, "cpu")
CPU_NOTICE = (
    "This machine has no NVIDIA GPU, so the model is tuned for its processor with ONNX Runtime. "
    "The result is not a TensorRT engine."
)


@dataclass(frozen=True)
class BackendChoice:
    name: str
    # None stands for the device of the current CUDA context, or else the first.
    device: int | None = 0
    cuda: str | None = None

    def runtime(self) -> Runtime:
        if self.name == "cpu":
            from tacticopt.backends.cpu.runtime import CpuRuntime

            return CpuRuntime()
        from tacticopt.backends.tensorrt.library import import_library
        from tacticopt.backends.tensorrt.run.runtime import TensorRTRuntime
        from tacticopt.gpu.choice import open_driver

        driver = open_driver(self.cuda, self.device)
        return TensorRTRuntime(import_library(self.name, GPU_MODULES[self.name]), driver)

    def builder(self, runtime: Runtime) -> Builder:
        if self.name == "cpu":
            from tacticopt.backends.cpu.builder import CpuBuilder

            return CpuBuilder(runtime.target.cores)
        from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
        from tacticopt.backends.tensorrt.run.runtime import TensorRTRuntime
        from tacticopt.gpu.choice import check_can_time

        assert isinstance(runtime, TensorRTRuntime)
        check_can_time(runtime.driver)
        check_gpu_suits(runtime.target)
        return TensorRTBuilder(runtime.library, runtime.driver)


def check_gpu_suits(target: Target) -> None:
    """Refuse a GPU that this TensorRT has dropped. TensorRT itself says so only at each build."""
    if not target.compute_capability:
        return
    capability, release = (
        tuple(int(part) for part in text.split(".")[:2])
        for text in (target.compute_capability, target.version)
    )
    for dropped in DROPPED_GPUS:
        is_rtx = target.backend == "tensorrt-rtx"
        if capability < dropped.below and (is_rtx or release >= dropped.since):
            raise MachineError(
                f"{BACKEND_TITLES[target.backend]} {target.version} cannot build for the "
                f"{target.device}, whose compute capability is {target.compute_capability}.",
                f"For the last TensorRT that can, {tensorrt_cure('tensorrt', gpu=capability)}",
            )


def check_backend_name(name: str) -> None:
    if name not in ("auto", *BACKENDS):
        raise InputError(f"There is no back end {name!r}.", suggest(name, ("auto", *BACKENDS)))


def is_installed(backend: str) -> bool:
    spec = find_spec(GPU_MODULES.get(backend, "onnxruntime"))
    # A stray folder of that name imports as a namespace package, which has no origin.
    return spec is not None and spec.origin is not None


def choose_backend(name: str) -> str:
    """Resolve `auto`. A machine with a GPU never gets the CPU, however broken its software."""
    check_backend_name(name)
    if name != "auto":
        return name
    if not has_nvidia_gpu():
        return "cpu"
    if driver_cuda_version() is None:
        raise driver_failure("this machine has an NVIDIA GPU, but no driver for it.")
    for backend in GPU_MODULES:
        if is_installed(backend):
            return backend
    raise MachineError(
        "This machine has an NVIDIA GPU, but TensorRT is not installed.",
        f"Install the version that you deploy with, or {tensorrt_cure('tensorrt')}\n"
        "To use the processor instead, add --backend cpu.",
    )
