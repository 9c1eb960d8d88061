"""Applying graph rewrites to a model, and comparing its outputs before and after."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime

from tacticopt.core.records.request import Request
from tacticopt.data.shapes.resolve import ShapeOptions, resolve_shapes
from tacticopt.data.synthetic import make_inputs
from tacticopt.model.reading import read_model
from tacticopt.rewrites.applying import apply_rewrites
from tacticopt.rewrites.registry import REWRITES
from tests.networks import save


def request_for(path, shapes=None, **options):
    return Request(resolve_shapes(read_model(path).inputs, ShapeOptions(shapes, **options))[0])


def rewritten(path, *knobs, request=None):
    (folder := path.parent / "variants").mkdir(exist_ok=True)
    specs = [spec for spec in REWRITES if spec.knob in knobs]
    assert len(specs) == len(knobs)
    destination = folder / f"{path.stem}-{len(list(folder.glob('*.onnx')))}.onnx"
    apply_rewrites(path, destination, specs, request or Request())
    return destination


def run(path, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, inputs)


def assert_same(before, after, request=None, tolerance=1e-5, inputs=None):
    inputs = (
        inputs
        or make_inputs(read_model(before).inputs, (request or request_for(before)).shapes)[-1]
    )
    for expected, found in zip(run(before, inputs), run(after, inputs), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        gap = np.linalg.norm(found.astype("d") - expected)
        assert gap <= tolerance * np.linalg.norm(expected.astype("d"))


def checked(folder, model, *knobs, tolerance=1e-5, inputs=None, **shapes):
    """Rewrites a model, compares its outputs, and counts the result's operators."""
    path = save(model, folder)
    request = request_for(path, **shapes)
    result = rewritten(path, *knobs, request=request)
    assert_same(path, result, request, tolerance, inputs)
    return Counter(operators(result))


def operators(path):
    return [each.op_type for each in onnx.load(path, load_external_data=False).graph.node]
