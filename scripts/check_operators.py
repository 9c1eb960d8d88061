"""Check with ONNX's node tests that what builds in FP32 also builds in FP16 and BF16.

Usage: python scripts/check_operators.py [PATTERN]

Needs TensorRT-RTX, and no GPU. Only cases whose graph the pipeline changes are built, and of those
only the ones whose name matches PATTERN. Each is tried as it comes, and with every input but the
first as a constant. The exit status is 1 if a precision is lost.
"""

import argparse
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from tacticopt import TacticoptError
from tacticopt.backends.preparation import prepare_and_build, prepare_graph
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.library import import_library
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.request import Request
from tacticopt.model.graph import all_nodes
from tacticopt.model.reading import read_model

LOWER = ("fp16", "bf16")


def models(pattern: str) -> Iterator[tuple[str, onnx.ModelProto]]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    for case in cases:
        if "_expanded" in case.name or not re.search(pattern, case.name):
            continue
        assert case.model is not None
        assert case.data_sets is not None
        graph, arrays = case.model.graph, case.data_sets[0][0]
        if not all(isinstance(array, np.ndarray | np.generic) for array in arrays):
            continue
        given = [(value, np.asarray(a)) for value, a in zip(graph.input, arrays, strict=True)]
        # Axes, shapes and the like are constants in any exported model.
        floats = [at for at, (_, array) in enumerate(given) if not at or array.dtype.kind == "f"]
        for label, free in {"": floats, **({" with constants": [0]} if floats[1:] else {})}.items():
            model = onnx.ModelProto()
            model.CopyFrom(case.model)
            del model.graph.input[:]
            for position, (value, array) in enumerate(given):
                if position in free:
                    model.graph.input.append(value)
                else:
                    model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
            yield case.name + label, model


def operators(path: Path) -> list[str]:
    return [node.op_type for node in all_nodes(onnx.load(path, load_external_data=False).graph)]


def failure(builder: TensorRTBuilder, source: BuildInput, precision: str) -> str:
    try:
        prepare_and_build(builder, source, {"precision": precision}, source.scratch)
    except TacticoptError as error:
        return " ".join(error.cause.split())
    return ""


def check(builder: TensorRTBuilder, name: str, path: Path) -> str:
    """Print each failure that counts, and return the case's outcome."""
    try:
        source = BuildInput(path, read_model(path), Request(), (), path.parent)
    except TacticoptError:
        return "not a model that tacticopt takes"
    if any(None in spec.dims for spec in source.model.inputs):
        return "has an open or empty input, and no shapes for it"
    graphs = {
        each: prepare_graph(builder, source, {"precision": each}) for each in ("tf32", *LOWER)
    }
    changed = [each for each in LOWER if operators(graphs[each]) != operators(path)]
    if not changed:
        return "unchanged"
    lost = {each: why for each in changed if (why := failure(builder, source, each))}
    if not lost:
        return "built"
    if why := failure(builder, source, "tf32"):
        if graphs["tf32"] != path:
            print(f"{name}, decomposed, does not build in FP32: {why}", flush=True)
        return "does not build in FP32"
    for precision, why in lost.items():
        print(f"{name} loses {precision}: {why}", flush=True)
    return "lost a precision"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    pattern = parser.parse_args().pattern
    builder = TensorRTBuilder(import_library("tensorrt-rtx", "tensorrt_rtx"), None)
    outcomes: Counter[str] = Counter()
    for name, model in models(pattern):
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, path := Path(folder) / "case.onnx")
            outcomes[check(builder, name, path)] += 1
    for outcome, count in outcomes.most_common():
        print(f"{count:5} {outcome}")
    return int(outcomes["lost a precision"] > 0)


if __name__ == "__main__":
    sys.exit(main())
