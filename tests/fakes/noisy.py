"""A back end that picks tactics as TensorRT does: the least min-of-averages over noisy times.

Nothing in it takes real time. Builds, loads and launches advance a clock in a file, which the
driver and its workers share, so budgets are tested without depending on the machine's speed.
"""

import faulthandler
import json
import os
import signal
import time
from collections import ChainMap
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime

from tacticopt.backends.protocol import Built
from tacticopt.backends.tensorrt import knobs
from tacticopt.core.errors import BackendError
from tacticopt.core.records.knobs import Capabilities, Knob
from tacticopt.core.records.request import Target
from tacticopt.core.records.timing import Conditions, Layer, Overheads
from tacticopt.workers import jobs

# 20 layers with 6 tactics each, whose true costs lie up to 25% apart.
COSTS_MS = 0.01 * (1 + 0.25 * np.random.default_rng(0).random((20, 6)))
SPEED = {"fp32": 2.2, "tf32": 1.8, "fp16": 1.0}
LAUNCH_MS = 0.04
TRANSFERS_MS = 0.03
BUILD_S = 20.0


def gpu_uuid(device=0):
    """As long as a real one, which fills the whole name of its lock's file."""
    return f"GPU-00000000-0000-0000-0000-{device:012}"


def pick_tactics(averaging, min_find, random):
    timings = COSTS_MS[..., None, None] * random.lognormal(0, 0.25, (20, 6, min_find, averaging))
    return timings.mean(axis=3).min(axis=2).argmin(axis=1)


def true_ms(engine, cuda_graph):
    plan = json.loads(Path(engine).read_text())
    kernels = COSTS_MS[np.arange(20), plan["tactics"]].sum() * SPEED[plan["precision"]]
    kernels *= plan["handicap"]
    return float(kernels + (0 if cuda_graph else LAUNCH_MS))


@dataclass(frozen=True)
class NoisyBackend:
    folder: str
    # What goes wrong in the build with each number, counted from 1.
    faults: dict[str, str] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=lambda: {"fp16": 1e-3})
    has_min_find: bool = True
    # Like RTX: no timing, so equal engines, built several at a time.
    deterministic: bool = False
    can_capture: bool = True
    fits_at_once: int = 99
    # How much longer each load takes.
    load_s: float = 0.0
    device: int = 0
    version: str = "0.0"
    # Engines that are built now are so many times slower.
    handicap: float = 1.0
    # The precisions whose engines race, each with how many of a load's calls go by for a wrong one.
    races: dict[str, int] = field(default_factory=dict)
    has_aux_streams: bool = False
    # Once, when whole calls are timed.
    crashes_in_calls: bool = False

    def runtime(self):
        jobs.time = SimpleNamespace(monotonic=self.now)
        return NoisyRuntime(self)

    def builder(self, runtime):
        return NoisyBuilder(self)

    def note(self, log, line):
        with Path(self.folder, log).open("a") as file:
            file.write(f"{line}\n")

    def lines(self, log):
        path = Path(self.folder, log)
        return path.read_text().splitlines() if path.exists() else []

    def spend(self, seconds):
        self.note("clock", seconds)

    def now(self):
        return sum(map(float, self.lines("clock")))

    @property
    def builds(self):
        return [json.loads(line) for line in self.lines("builds")]


class NoisyBuilder:
    def __init__(self, backend):
        self.backend = backend

    def offer(self, model, request):
        backend = self.backend
        precision = Knob(
            "precision", "", ("fp16", "tf32"), "tf32", "fp16", ("fp16", "tf32"), ("fp32",)
        )
        timing = [knobs.MIN_FIND] * backend.has_min_find + [knobs.AVERAGING]
        streams = [replace(knobs.AUX_STREAMS, values=("auto",), leads=(), fallbacks=(0,))]
        others = [*streams * backend.has_aux_streams, knobs.WORKSPACE, knobs.GRAPH]
        return Capabilities(
            (precision, *([] if backend.deterministic else timing), *others),
            accuracy_knob="precision",
            has_expert=True,
            builds_vary=not backend.deterministic,
            repeat_best=not backend.has_min_find,
            has_timing_cache=not backend.deterministic,
            parallel_builds=3 if backend.deterministic else 1,
            steadying={"aux_streams": 0} if backend.has_aux_streams else {},
        )

    def graph_form(self, source, settings, recipe):
        return None

    def unparsed_operators(self):
        return None

    def inspect_graph(self, graph, source):
        return []

    def reference_settings(self, model):
        return {"precision": "fp32"}

    def merge_caches(self, caches):
        if not all(cache.startswith(b"{") for cache in caches):
            raise BackendError("It refuses the timing cache.")
        return json.dumps(dict(ChainMap(*map(json.loads, caches)))).encode()

    def build_engine(self, graph, source, settings, folder, timing_cache, recipe):
        backend = self.backend
        facts = {"pid": os.getpid(), "device": backend.device, "replays": bool(timing_cache)}
        backend.note("builds", json.dumps({**settings, **facts}))
        number = len(backend.builds)
        suffer(backend.faults.get(str(number)) or backend.faults.get("all"))
        backend.spend(BUILD_S)
        tactics = pick_tactics(
            settings.get("avg_timing_iterations", 1),
            settings.get("min_timing_iterations", 1),
            np.random.default_rng(0 if backend.deterministic else number),
        )
        timings = {"tactics": tactics.tolist(), "build": number} | json.loads(timing_cache or "{}")
        # The weights travel with the engine, as they do with a real one.
        plan = {"model": source.path.read_bytes().hex(), "precision": settings["precision"]}
        plan |= {"tactics": timings["tactics"], "handicap": backend.handicap}
        (folder / "model.engine").write_text(json.dumps(plan))
        (folder / "timing.cache").write_text(json.dumps(timings))
        return Built(BUILD_S)


def suffer(fault):
    if fault == "segfault":
        faulthandler.disable()
        os.kill(os.getpid(), signal.SIGSEGV)
    elif fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "hang":
        time.sleep(3600)
    elif fault == "memory":
        raise MemoryError
    elif fault == "refusal":
        raise BackendError("Could not find any implementation for node conv1.")
    elif fault == "disk":
        raise OSError(28, "No space left on device")


class NoisyRuntime:
    engine_file = "model.engine"
    cache_file = "timing.cache"
    idles_quietly = True
    loading_threads = 1

    def __init__(self, backend):
        self.backend = backend
        self.target = Target("tensorrt", backend.version, "Noisy GPU", 10, "Linux", "x86_64", "9.0")
        self.device_id = gpu_uuid(backend.device)
        self.random = np.random.default_rng(1)
        self.loaded = 0

    def open(self, plan):
        if self.loaded >= self.backend.fits_at_once:
            raise BackendError("CUDA reports CUDA_ERROR_OUT_OF_MEMORY.")
        self.backend.spend(self.backend.load_s)
        return NoisySession(self, plan)

    def conditions(self):
        return Conditions()

    def environment(self):
        return {}


@lru_cache(4)
def _session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(bytes.fromhex(model), options)


class NoisySession:
    def __init__(self, runtime, plan):
        self.runtime = runtime
        self.backend = runtime.backend
        self.opened, self.calls = plan, 0
        self.plan = json.loads(plan.engine.read_text())
        self.has_graph = bool(plan.settings.get("cuda_graph")) and self.backend.can_capture
        self.luck = runtime.random.lognormal(0, 0.004)
        self.kernels_ms = true_ms(plan.engine, cuda_graph=True)
        self.spent_s = 0.1
        self.backend.note("loads", self.backend.device)
        runtime.loaded += 1

    def new_context(self):
        return self.runtime.open(self.opened)

    def run(self, inputs):
        session, self.calls = _session_of(self.plan["model"]), self.calls + 1
        error = self.backend.errors.get(self.plan["precision"], 0.0)
        period = self.backend.races.get(self.plan["precision"])
        if period and self.calls % period == 0 and self.opened.settings.get("aux_streams") != 0:
            error = 0.2
        names = [output.name for output in session.get_outputs()]
        outputs = session.run(names, inputs)
        return {name: output * (1 + error) for name, output in zip(names, outputs, strict=True)}

    def prepare(self, inputs, plainly=False):
        is_graph = self.has_graph and not plainly
        self.level = (self.kernels_ms + (0 if is_graph else LAUNCH_MS)) * self.luck
        return is_graph

    def time(self, launches):
        samples = self.level * self.runtime.random.lognormal(0, 0.003, launches)
        self.spent_s += samples.sum() / 1000
        return samples.tolist()

    def time_queued(self, launches):
        return [sample * 0.9 for sample in self.time(launches)]

    def replay(self, calls, plainly=False, with_transfers=False):
        """Only with buckets does a graph outlive a change of shape."""
        if with_transfers and self.backend.crashes_in_calls and not self.backend.lines("crashed"):
            self.backend.note("crashed", "")
            raise BackendError("The worker died of SIGSEGV.")
        shapes = {tuple(array.shape for array in call.values()) for call in calls}
        plainly = plainly or (len(shapes) > 1 and not self.opened.buckets)
        samples = []
        for call in calls:
            self.prepare(call, plainly)
            samples += self.time(1)
        return [sample + TRANSFERS_MS * with_transfers for sample in samples]

    def overheads(self):
        return Overheads(0.005, 0.02, 0.01)

    def layers(self, launches):
        noise = self.runtime.random.lognormal(0, 0.005, len(COSTS_MS))
        return [
            Layer(f"layer {n}", float(COSTS_MS[n, tactic] * noise[n]), tactic=f"kernel {tactic}")
            for n, tactic in enumerate(self.plan["tactics"])
        ]

    def memory_bytes(self):
        """It has no device."""

    def save_cache(self):
        """Its cache is written by the build."""

    def close(self):
        self.runtime.loaded -= 1
        self.backend.spend(self.spent_s)
