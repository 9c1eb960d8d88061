"""A record with every field filled, whose true figures are known."""

import math
from dataclasses import replace

import numpy as np

from tacticopt.core.records.recipe import Recipe, Tactic
from tacticopt.core.records.record import (
    Accuracy,
    Baseline,
    Effort,
    Evidence,
    Outcome,
    OutputError,
    Record,
    Trial,
)
from tacticopt.core.records.request import Request, Served, Target
from tacticopt.core.records.tensors import ModelInfo, ShapeRange
from tacticopt.core.records.timing import Conditions, Lane, Layer, Overheads, Race
from tacticopt.measure.statistics import estimate, speedup, verdict
from tacticopt.store.names import NameVersion

HOSTILE = (
    '</svg></title></pre>"\'><script>window.hit=1</script><img src=x onerror="window.hit=1">'
    "$\\frac{$ {{ 7*7 }} #010200 \u202e\x07名" + "W" * 120
)
LANES_MS = {"trial 9 graph": 0.8, "trial 0 graph": 1.0, "trial 1 plain": 2.5, "trial 1 graph": 2.0}
EXPERT = {"precision": "fp16", "averaging": 8, "workspace": "default"}


def trial(number, ms, error=1e-3, origin="optuna", output="y", settings=None, **fields):
    accuracy = Accuracy(0.01, (OutputError(output, "l2", error, "has NaN" * (error == math.inf)),))
    return Trial(
        number,
        EXPERT | (settings or {}),
        "passed" if accuracy.passed else "rejected",
        origin,
        build_s=20.0,
        screening_ms={"graph": ms, "plain": 1.25 * ms},
        accuracy=accuracy,
        **fields,
    )


def confirmation(loads=8):
    rng, lanes = np.random.default_rng(0), {}
    for name, ms in LANES_MS.items():
        samples = ms * rng.lognormal(0, 0.003, (loads, 1)) * rng.lognormal(0, 0.005, (loads, 72))
        samples[0, 5] *= 3
        figures = tuple(map(float, np.median(samples, axis=1)))
        lanes[name] = Lane(tuple(map(tuple, samples.tolist())), figures)
    rounds = tuple(2 * (load == 2) for load in range(loads))
    conditions = tuple(Conditions(1980 - 200 * n, 3201, ("heat",) * n, 0, 45, 190) for n in rounds)
    return Race(lanes, conditions, repeated_rounds=1, disturbed_rounds=1, disturbances=rounds)


def full_record(odd=""):
    """`odd` goes into every name that a model or a library chooses."""
    race, route = confirmation(), f"-fuse{odd}"
    figures = {name: lane.figures for name, lane in race.lanes.items()}
    over = {name: speedup(own, figures["trial 9 graph"]) for name, own in figures.items()}
    recipe = Recipe((f"softmax{odd}",), (f"stem{odd}",), {f"conv{odd}": Tactic("0x1", "", "hmma")})
    trials = (
        trial(0, 1.0, origin="expert"),
        trial(1, 2.0, 0.0, "default", settings={"precision": "tf32", "averaging": 1}),
        trial(2, 0.7, 0.2, output=f"y{odd}", settings={"precision": "int8"}),
        trial(3, 0.9, math.inf, settings={"precision": "bf16"}),
        Trial(4, EXPERT | {"workspace": "1KiB"}, "failed", "optuna", failure=f"No room{odd}"),
        trial(5, 1.04, origin="repeat"),
        trial(6, 0.9, settings={route: "on"}),
        replace(trial(7, 1.0, settings={"averaging": 16}), status="rejected", excess="too big"),
        trial(8, 0.95, origin="survey", recipe=Recipe(tactics={})),
        trial(9, 0.8, origin="splice", recipe=recipe, engine_bytes=1 << 20),
    )
    layers = {
        "trial 9 graph": (
            Layer(f"conv{odd} + relu", 0.6, "Convolution", "fp16", f"hmma{odd}"),
            Layer("gemm", 0.15, "Gemm", "fp16", "wide_tile"),
            Layer("pool", 0.05, "Pooling", "fp16", "pooling"),
        ),
        "trial 0 graph": (
            Layer(f"conv{odd}", 0.6, "Convolution", "fp16", "sgemm"),
            Layer("relu", 0.1, "Activation", "fp16"),
            Layer("gemm", 0.25, "Gemm", "fp16", "narrow_tile"),
            Layer("pool", 0.05, "Pooling", "fp16", "pooling"),
        ),
    }

    def baseline(number, lane):
        settings = trials[number].settings | {"cuda_graph": lane.endswith("graph")}
        latency = estimate(figures[lane])
        return Baseline(number, settings, "eligible", latency, over[lane], verdict(over[lane]))

    plain, graph, fp16 = (over[f"trial {n}"].value for n in ("1 plain", "1 graph", "0 graph"))
    latency = estimate(figures["trial 9 graph"])
    outcome = Outcome(
        trial=9,
        lane="trial 9 graph",
        baseline=None,
        settings=EXPERT | {"cuda_graph": True},
        latency_ms=latency,
        median_ms=latency.value,
        overheads=Overheads(0.004, 0.02, 0.01),
        baselines={"expert": baseline(0, "trial 0 graph"), "default": baseline(1, "trial 1 plain")},
        gains={"cuda_graph": plain / graph, "precision": graph / fp16, "tactics": fp16},
        race=None,
        confirmation=race,
        served_ms=(0.5, 1.7),
        layers=layers,
    )
    served = (Served({f"x{odd}": (1, 16)}, 0.75), Served({f"x{odd}": (8, 16)}, 0.25))
    return Record(
        created="2026-01-03T02:00:00+00:00",
        model=ModelInfo(f"net{odd}.onnx", "a" * 64, "a" * 64, "b" * 64, (), 9, (), (), (), "fp32"),
        model_path=f"models/net{odd}.onnx",
        request=Request({f"x{odd}": ShapeRange((1, 16), (1, 16), (8, 16))}, served=served),
        target=Target("tensorrt", "10.16.0", f"GPU{odd}", 132, "linux", "x86_64"),
        environment={"driver": f"580{odd}", "pcie_width": None},
        engine_file="model.engine",
        cache_file="timing.cache",
        plugins=(),
        outcome=outcome,
        accuracy=trial(9, 0.8, output=f"y{odd}").accuracy,
        evidence=Evidence("ONNX Runtime", made_up_inputs=True, input_sets=3),
        effort=Effort(600.0, None, 300.0, "budget", 7),
        trials=trials,
        notices=(f"The GPU was throttled{odd}.",),
    )


VERSIONS = (
    NameVersion("key", "gen-0001", "2026-01-01T02:00:00+00:00", 1.0, "first", "old weights"),
    NameVersion("key", "gen-0002", "2026-01-03T02:00:00+00:00", 0.8, "second", "old weights"),
    NameVersion("other", "gen-0001", "2026-02-09T02:00:00+00:00", 0.84, "third", "new weights"),
)
