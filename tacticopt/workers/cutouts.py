"""A worker's part in timing a layer's forms: building a cut-out, and timing its engines."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import closing
from statistics import median

import numpy as np

from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.protocol import Builder, Runtime, Session
from tacticopt.core.records.tensors import Arrays, TensorSpec
from tacticopt.measure.sampling import launches_within, warm_up
from tacticopt.workers.job_specs import CutoutJob

_ROUNDS = 5
_ROUND_MS = 2.0
# Rounding explains a tenth of this between two forms. TensorRT gets a few fusions wrong.
_MOST_DIFFERENCE = 0.03


def build(builder: Builder, runtime: Runtime, job: CutoutJob) -> None:
    """On the cache of the layer as it is written, so that its neighbours cost nothing again."""
    plan, cache = job.plan, job.cache.read_bytes() if job.cache else b""
    source = job.source.for_engine()
    prepare_and_build(builder, source, plan.settings, plan.engine.parent, cache, job.recipe)
    # A cache that the build has not written holds kernels, which the first load compiles.
    if plan.cache and not plan.cache.exists():
        if job.cache:
            shutil.copyfile(job.cache, plan.cache)
        with closing(runtime.open(plan)) as session:
            session.save_cache()


def noise_for(specs: tuple[TensorSpec, ...]) -> Arrays:
    """Masks and indices get ones."""
    # Of a prime length, so that it repeats along no axis.
    block = np.random.default_rng(0).standard_normal(65537)
    shapes = ((spec, tuple(int(dim or 0) for dim in spec.dims)) for spec in specs)
    return {
        spec.name: np.resize((block if "float" in spec.dtype else np.ones(1)).astype(spec.dtype), s)
        for spec, s in shapes
    }


def time_alike(sessions: Mapping[str, Session], inputs: Arrays) -> dict[str, float]:
    """Each engine's median in rounds that take turns, unless it disagrees with the first engine."""
    expected, timers = None, dict[str, tuple[Callable[[int], list[float]], int]]()
    for name, session in sessions.items():
        outputs = session.run(inputs)
        expected = expected or outputs
        if all(_agree(outputs[key], expected[key]) for key in expected):
            session.prepare(inputs)
            timers[name] = session.time, launches_within(_ROUND_MS, warm_up(session.time), most=20)
    rounds = [{name: median(time(n)) for name, (time, n) in timers.items()} for _ in range(_ROUNDS)]
    return {name: median(each[name] for each in rounds) for name in timers}


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    """Where the noise has left the expected values finite."""
    step = expected.size // 65536 | 1
    found, expected = (each.ravel()[::step].astype(np.float64) for each in (found, expected))
    is_finite = np.isfinite(expected)
    difference = np.linalg.norm(found[is_finite] - expected[is_finite])
    return bool(difference <= _MOST_DIFFERENCE * np.linalg.norm(expected[is_finite]))
