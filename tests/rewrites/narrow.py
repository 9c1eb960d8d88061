"""Models with narrower input and output types, and inputs for them."""

import onnx
import onnx.parser
import onnxruntime

from tests.networks import save

PIXELS = {"input_types": "uint8", "preprocess": "imagenet"}
NARROW = {**PIXELS, "output_types": "fp16"}


def written(text, folder, opset=17):
    header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
    return save(onnx.parser.parse_model(f"{header} {text}"), folder)


def run(path, arrays):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return dict(
        zip([o.name for o in session.get_outputs()], session.run(None, arrays), strict=True)
    )
