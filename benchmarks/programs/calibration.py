"""The simulated INT8 error of the zoo's models, by calibration method. It needs no GPU.

Usage: python -m benchmarks calibration FOLDER NAME ... [--ranking]
FOLDER is from `prepare_zoo`. The graphs are those that TensorRT 8.5 gets.
"""

import argparse
from pathlib import Path

from benchmarks.common.quantizing import Subject, subject
from tacticopt.backends.tensorrt.library import Release
from tacticopt.core.records.recipe import PLAIN_QDQ
from tacticopt.quantization.simulation import Simulation
from tacticopt.quantization.sites import saving_of
from tacticopt.rewrites.pipeline import rewritten_graph


def print_accuracy(model: Subject) -> None:
    calibration = model.analysis.calibration(model.settings)
    for method, error in calibration.errors.items():
        print(f"  {method:<72}{error:.3f}{'  chosen' * (method == calibration.method)}")
    graph, path = rewritten_graph(model.source, model.settings), model.source.scratch / "all.onnx"
    simulation = Simulation(graph, path, "int8", calibration, PLAIN_QDQ)
    choices = [(), {site.node for site in calibration.sites}]
    expected, found = map(list, simulation.outputs(choices, model.unseen))
    print(f"  Every node in INT8: {model.accuracy(expected, found)}")


def print_ranking(model: Subject) -> None:
    analysis, settings = model.analysis, model.settings
    calibration, groups = analysis.calibration(settings), analysis.most_harmful_first(settings)
    for count in (each for each in (0, 1, 4, 16) if each < len(groups)):
        nodes = {node for group in groups[:count] for node in group.nodes}
        kept = saving_of(calibration.without(nodes)) / saving_of(calibration.sites)
        error = analysis.simulated_error(settings, nodes)
        print(
            f"  {count:>2} of {len(groups)} groups left out: {error:.3f}, {kept:.0%} of the saving"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument("--ranking", action="store_true", help="also leave out the worst groups")
    arguments = parser.parse_args()
    for name in arguments.names:
        print(name)
        with subject(arguments.folder, name, Release("tensorrt", "8.5")) as model:
            print_accuracy(model)
            if arguments.ranking:
                print_ranking(model)
