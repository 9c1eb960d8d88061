"""INT8 engines of the zoo's models on the GPU: their speed, and their error beside its simulation.

Usage: python -m benchmarks quantization FOLDER NAME ... [OPTIONS]
FOLDER is from `prepare_zoo`. Each engine is judged on sets that did not calibrate it.
"""

import argparse
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.common.commands import require_gpu
from benchmarks.common.quantizing import Subject, subject
from tacticopt.accuracy.gate import Gate
from tacticopt.backends.choice import BackendChoice, choose_backend
from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.protocol import EngineFiles
from tacticopt.backends.timers import loaded_timer
from tacticopt.core.records.knobs import CUDA_GRAPH, PRECISION, Settings
from tacticopt.core.records.recipe import NO_RECIPE, PLAIN_QDQ, Recipe
from tacticopt.gpu.lock import device_lock
from tacticopt.measure.race import RacePlan, run_race
from tacticopt.measure.statistics import speedup
from tacticopt.quantization.simulation import Simulation
from tacticopt.reference.outputs import compute_reference
from tacticopt.report.summary import format_ratio
from tacticopt.rewrites.pipeline import rewritten_graph

FP16 = "FP16"


def variants(model: Subject, arguments: argparse.Namespace) -> dict[str, tuple[Settings, Recipe]]:
    settings = model.settings
    found = {FP16: ({**settings, PRECISION: "fp16"}, NO_RECIPE), "INT8": (settings, NO_RECIPE)}
    for count in arguments.left_out:
        groups = model.analysis.most_harmful_first(settings)[:count]
        nodes = tuple(node for group in groups for node in group.nodes)
        found[f"INT8, {count} groups left out"] = settings, Recipe(unquantized=nodes)
    if arguments.forms and "quantize_attention" in settings:
        found["INT8, with attention"] = {**settings, "quantize_attention": True}, NO_RECIPE
    return found


def compare(model: Subject, choice: BackendChoice, arguments: argparse.Namespace) -> None:
    builder = choice.builder(runtime := choice.runtime())
    source, plans = model.source, {}
    expected = compute_reference(source.path, model.unseen, made_up=False)
    l2 = partial(Gate(source.model.outputs, {}, 1.0).judge, expected[:1])

    def judge(name: str, folder: Path, settings: Settings) -> list:
        cache = folder / runtime.cache_file if runtime.cache_file else None
        launched = {**settings, CUDA_GRAPH: True}
        plans[name] = EngineFiles(
            folder / runtime.engine_file, cache, launched, source.model.outputs
        )
        with closing(runtime.open(plans[name])) as session:
            found = [session.run(arrays) for arrays in model.unseen]
            session.save_cache()
        print(f"  {name}: {model.accuracy(expected, found)}")
        return found

    for name, (settings, recipe) in variants(model, arguments).items():
        (folder := source.scratch / name).mkdir()
        calibrated = replace(source, calibration=model.analysis.calibration_file(settings))
        with device_lock(runtime.device_id):
            prepare_and_build(builder, calibrated.for_engine(), settings, folder, recipe=recipe)
            found = judge(name, folder, settings)
        if name != FP16:
            own = model.analysis.calibration(settings)
            graph = rewritten_graph(source, settings)
            simulation = Simulation(graph, folder / "simulation.onnx", "int8", own, PLAIN_QDQ)
            nodes = {site.node for site in own.without(recipe.unquantized)}
            (simulated,) = map(list, simulation.outputs([nodes], model.unseen[:1]))
            errors = l2(found[:1]).worst.error, l2(simulated).worst.error
            print("    L2 on one set {:.4f}, and {:.4f} in simulation".format(*errors))
    workload = [(model.unseen[0], 1.0)]
    loaders = {n: partial(loaded_timer, runtime, p, workload, "median") for n, p in plans.items()}
    with device_lock(runtime.device_id):
        lanes = run_race(loaders, RacePlan(measured_against=FP16), runtime.conditions).lanes
    for name in (each for each in lanes if each != FP16):
        print(f"  {name}: {format_ratio(speedup(lanes[FP16].figures, lanes[name].figures))} FP16")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument("--left-out", type=int, nargs="*", default=[], metavar="GROUPS")
    parser.add_argument("--forms", action="store_true", help="also with attention quantized")
    parser.add_argument("--tactic-sources")
    arguments = parser.parse_args()
    require_gpu()
    choice = BackendChoice(choose_backend("auto"))
    library, sources = choice.runtime().library, arguments.tactic_sources
    for name in arguments.names:
        print(f"{name} on {library.title}")
        with subject(arguments.folder, name, library, tactic_sources=sources) as model:
            compare(model, choice, arguments)
