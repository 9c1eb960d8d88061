"""Runs an exported engine from its JSON file alone, with NumPy, TensorRT and cuda-bindings.

Usage: python run_engine.py ENGINE.json INPUTS.npz OUTPUTS.npz

It is a model for a service in any language. It leaves out CUDA graphs and buckets, which only make
calls faster, and refuses an engine that needs more than it does.
"""

import hashlib
import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver as cu


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        sys.exit(f"CUDA reports {result[0].name}.")
    return result[-1]


class Runner:
    def __init__(self, path: Path) -> None:
        self.about = about = json.loads(path.read_bytes())
        launch, tensors = about["launch"], about["inputs"] + about["outputs"]
        needs = [launch[key] for key in ("refit_from", "writes_inputs", "weight_budget")]
        needs += [each["format"] != "chw" or each.get("holds_shape") for each in tensors]
        if about["version"] != 1 or any(needs) or about["requires"]["plugins"]:
            sys.exit("This engine needs more than this example does.")
        files = {name: path.with_name(name).read_bytes() for name in about["files"]}
        for name, content in files.items():
            if hashlib.sha256(content).hexdigest() != about["files"][name]["sha256"]:
                sys.exit(f"{name} is not the file that was exported.")

        trt = import_module(about["requires"]["library"].replace("-", "_"))
        checked(cu.cuInit(0))
        checked(cu.cuCtxSetCurrent(checked(cu.cuDevicePrimaryCtxRetain(0))))
        self.stream = checked(cu.cuStreamCreate(0))
        self.logger = trt.Logger(trt.Logger.ERROR)
        self.runtime = trt.Runtime(self.logger)
        if launch["host_code"]:
            self.runtime.engine_host_code_allowed = True
        if launch["dla_core"] is not None:
            self.runtime.DLA_core = launch["dla_core"]
        plan = files[about["engine"]][launch["header_bytes"] :]
        self.engine = self.runtime.deserialize_cuda_engine(plan)
        if self.engine is None:
            sys.exit(f"The engine does not load here. It needs {about['requires']}.")

        self.configs = []
        if launch["runtime_cache"]:
            self.configs.append(config := self.engine.create_runtime_config())
            self.cache = config.create_runtime_cache()
            self.cache.deserialize(files[launch["runtime_cache"]])
            config.set_runtime_cache(self.cache)
            if launch["specialization"]:
                strategies = trt.DynamicShapesKernelSpecializationStrategy
                strategy = getattr(strategies, launch["specialization"].upper())
                config.dynamic_shapes_kernel_specialization_strategy = strategy
        # A new context is on profile 0, which takes every shape.
        self.context = self.engine.create_execution_context(*self.configs)
        if first := launch["first_launch"]:
            shapes = {each["name"]: each["shape"] for each in about["inputs"]} | first
            self.run({name: np.zeros(shape) for name, shape in shapes.items()})

    def run(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        arrays, outputs = {}, {}
        for each in self.about["inputs"]:
            name = each["name"]
            arrays[name] = np.asarray(inputs[name], each["dtype"], order="C")
            if -1 in tuple(self.engine.get_tensor_shape(name)):
                self.context.set_input_shape(name, arrays[name].shape)
        for each in self.about["outputs"]:
            shape = tuple(self.context.get_tensor_shape(each["name"]))
            if -1 in shape:
                sys.exit(f"{each['name']} needs an output allocator, or an input is out of range.")
            outputs[each["name"]] = np.empty(shape, each["dtype"])
        addresses = {}
        for name, array in (arrays | outputs).items():
            addresses[name] = int(checked(cu.cuMemAlloc(max(array.nbytes, 1))))
            self.context.set_tensor_address(name, addresses[name])
        for name, array in arrays.items():
            checked(cu.cuMemcpyHtoD(addresses[name], array.ctypes.data, array.nbytes))
        if not self.context.execute_async_v3(int(self.stream)):
            sys.exit("TensorRT could not run the engine.")
        checked(cu.cuStreamSynchronize(self.stream))
        for name, array in outputs.items():
            checked(cu.cuMemcpyDtoH(array.ctypes.data, addresses[name], array.nbytes))
        for address in addresses.values():
            checked(cu.cuMemFree(address))
        return outputs

    def close(self) -> None:
        """In this order, since each holds a bare pointer to the next."""
        self.context = None
        self.configs.clear()
        self.cache = self.engine = None


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    runner = Runner(Path(sys.argv[1]))
    np.savez(sys.argv[3], **runner.run(dict(np.load(sys.argv[2]))))
    runner.close()
