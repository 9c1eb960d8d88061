"""The noisy back end, with faults that reach beyond one call."""

import ctypes
import os
import resource
from dataclasses import dataclass

import numpy as np

from tacticopt.core.errors import BackendError
from tests.fakes.noisy import NoisyBackend, NoisyBuilder, NoisyRuntime

# As with a CUDA context: once set, it lasts as long as the process.
_poison = []


@dataclass(frozen=True)
class FaultyBackend(NoisyBackend):
    def runtime(self):
        super().runtime()
        return _Runtime(self)

    def builder(self, runtime):
        return _Builder(self)

    @property
    def fault(self):
        return self.faults.get(str(len(self.builds)))


class _Builder(NoisyBuilder):
    def build_engine(self, graph, source, settings, folder, timing_cache, recipe):
        _check_context()
        built = super().build_engine(graph, source, settings, folder, timing_cache, recipe)
        if self.backend.fault == "native hang":
            # PyDLL keeps the interpreter's lock, as native code may.
            sleep = ctypes.PyDLL(None).sleep
            self.backend.note("hanging", os.getpid())
            sleep(3600)
        elif self.backend.fault == "real exhaustion":
            resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
            np.ones(4 << 30, np.uint8)
        return built


class _Runtime(NoisyRuntime):
    def open(self, plan):
        if self.backend.fault == "poison" and not self.backend.lines("poisoned"):
            self.backend.note("poisoned", "")
            _poison.append("CUDA reports CUDA_ERROR_ILLEGAL_ADDRESS.")
        _check_context()
        return super().open(plan)


def _check_context():
    if _poison:
        raise BackendError(_poison[0])
