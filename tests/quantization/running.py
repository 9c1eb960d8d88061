"""Running a quantized graph, and its error."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tests.networks import pictures

SETS = [{"image": pictures(4, seed)} for seed in range(8)]


def run(path, arrays=SETS[0]):
    raised = onnx.version_converter.convert_version(onnx.load(path), 21)
    return ReferenceEvaluator(raised).run(None, arrays)[0]


def error(path, original):
    return np.linalg.norm(run(path) - run(original)) / np.linalg.norm(run(original))
