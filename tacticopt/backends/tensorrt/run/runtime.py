"""TensorRT's runtime half: which target this is, and opening plans on it."""

import platform
from functools import cached_property

from tacticopt.backends.host import host_environment, usable_cores
from tacticopt.backends.protocol import EngineFiles
from tacticopt.backends.tensorrt.library import Library
from tacticopt.backends.tensorrt.run.session import TensorRTSession
from tacticopt.core.records.record import Environment
from tacticopt.core.records.request import Target
from tacticopt.core.records.timing import Conditions
from tacticopt.gpu.driver import Driver
from tacticopt.gpu.telemetry import Telemetry, jetson_power_mode

ENGINE_FILE = "model.engine"
TIMING_CACHE_FILE = "timing.cache"
RUNTIME_CACHE_FILE = "runtime.cache"
_MOST_THREADS = 8


class TensorRTRuntime:
    engine_file = ENGINE_FILE
    idles_quietly = True

    def __init__(self, library: Library, driver: Driver) -> None:
        self.library = library
        self.driver = driver
        device = driver.device
        self.device_id = device.uuid or device.pci_bus_id
        self.cache_file: str | None = RUNTIME_CACHE_FILE if library.is_rtx else TIMING_CACHE_FILE
        # RTX spends most of a load on the host, reading its cache of compiled kernels.
        self.loading_threads = min(_MOST_THREADS, usable_cores()) if library.is_rtx else 1
        self.target = Target(
            backend=library.backend,
            version=library.version,
            device=device.name,
            cores=device.multiprocessors,
            os=platform.system(),
            architecture=platform.machine(),
            compute_capability="{}.{}".format(*device.compute_capability),
            power_mode=jetson_power_mode(),
        )

    @cached_property
    def telemetry(self) -> Telemetry:
        return Telemetry(self.driver.device)

    def open(self, plan: EngineFiles) -> TensorRTSession:
        return TensorRTSession(self.library, self.driver, plan)

    def conditions(self) -> Conditions:
        return self.telemetry.read()

    def environment(self) -> Environment:
        return {**host_environment(), "cuda": self.driver.name, **self.telemetry.environment()}
