"""Small models, spelled in ONNX's text format."""

import numpy as np
import onnx
import onnx.parser


def noise(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype("f")


def spelled(folder, graph, **constants):
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> model {graph}')
    for name, given in constants.items():
        array = np.asarray(given)
        array = array.astype("f") if array.dtype == float else array
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(proto, path := folder / "model.onnx")
    return path
