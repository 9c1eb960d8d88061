"""The process that finds shapes on which ONNX Runtime runs a model.

Its arguments are: MODEL PROBE [PLUGIN ...]. It prints `opened`, then the index of the first shapes
in the PROBE file that run.
"""

import json
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnxruntime

from tacticopt.core.children import become_child
from tacticopt.core.serial import from_json
from tacticopt.core.tensors import Shape, TensorSpec
from tacticopt.data.resizing import set_at
from tacticopt.reference.ort_session import open_given_model

_FATAL_ONLY = 4


@dataclass(frozen=True)
class Probe:
    inputs: tuple[TensorSpec, ...]
    points: tuple[dict[str, Shape], ...]


def main(model: str, probe_file: str, *plugins: str) -> None:
    answer = become_child()
    probe = from_json(Probe, json.loads(Path(probe_file).read_bytes()))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _FATAL_ONLY
    for plugin in plugins:
        options.register_custom_ops_library(plugin)
    new_session = partial(
        onnxruntime.InferenceSession, sess_options=options, providers=["CPUExecutionProvider"]
    )
    session = open_given_model(Path(model), options, new_session)
    os.write(answer, b"opened ")
    for index, point in enumerate(probe.points):
        with suppress(Exception):  # ONNX Runtime's errors share no base class
            if any(each.size for each in session.run(None, set_at(point, probe.inputs, None))):
                os.write(answer, str(index).encode())
                break
    # Skip ONNX Runtime's teardown, which is slow for a large model.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
