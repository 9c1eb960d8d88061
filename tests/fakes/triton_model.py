"""A model for Triton's Python back end that takes TensorRT's place, with ONNX Runtime.

Like a real back end, it runs the requests of a batch as one. It logs each batch's size.
"""

import json
import os
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        config, folder = json.loads(arguments["model_config"]), Path(__file__).parent
        options = onnxruntime.SessionOptions()
        if threads := config["parameters"].get("intra_op_thread_count"):
            options.intra_op_num_threads = int(threads["string_value"])
        self.session = onnxruntime.InferenceSession(str(folder / "model.onnx"), options)
        self.inputs = [each["name"] for each in config["input"]]
        self.outputs = [each["name"] for each in config["output"]]
        self.is_batched = config["max_batch_size"] > 0
        self.log = os.open(folder.parent / "batches.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def execute(self, requests):
        given = [
            [triton.get_input_tensor_by_name(request, name).as_numpy() for request in requests]
            for name in self.inputs
        ]
        joined = dict(zip(self.inputs, map(np.concatenate, given), strict=True))
        outputs = self.session.run(self.outputs, joined)
        ends = np.cumsum([len(array) for array in given[0]])
        os.write(self.log, b"%d\n" % ends[-1])
        parts = [np.split(each, ends[:-1]) if self.is_batched else [each] for each in outputs]
        return [
            triton.InferenceResponse(list(map(triton.Tensor, self.outputs, own)))
            for own in zip(*parts, strict=True)
        ]
