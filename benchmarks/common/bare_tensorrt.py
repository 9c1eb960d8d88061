"""An engine of fixed shapes under plain TensorRT and cuda-bindings. It imports no tacticopt.

Usage: python -m benchmarks.common.bare_tensorrt MODULE ENGINE INPUTS.npz OUTPUTS.npz
MODULE is tensorrt or tensorrt_rtx.
"""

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


def use_first_gpu() -> None:
    checked(cu.cuInit(0))
    checked(cu.cuCtxSetCurrent(checked(cu.cuDevicePrimaryCtxRetain(0))))


class Bare:
    def __init__(self, trt: Any, logger: Any, engine: Path, runtime_cache: Path | None) -> None:
        """Deserializes and creates a context, and does nothing else."""
        self._engine = trt.Runtime(logger).deserialize_cuda_engine(engine.read_bytes())
        self._arguments = []
        if runtime_cache:
            config = self._engine.create_runtime_config()
            self._cache = config.create_runtime_cache()
            self._cache.deserialize(runtime_cache.read_bytes())
            config.set_runtime_cache(self._cache)
            self._arguments.append(config)
        self._context = self._engine.create_execution_context(*self._arguments)
        self._tensors: dict[str, tuple[np.ndarray, Any]] = {}

    def run(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        self.stream = checked(cu.cuStreamCreate(1))
        for index in range(self._engine.num_io_tensors):
            name = self._engine.get_tensor_name(index)
            dtype = self._engine.get_tensor_dtype(name).name.lower().replace("float", "float32")
            host = np.zeros(tuple(self._engine.get_tensor_shape(name)), dtype)
            host[...] = inputs.get(name, 0)
            address = checked(cu.cuMemAlloc(host.nbytes))
            checked(cu.cuMemcpyHtoD(address, host.ctypes.data, host.nbytes))
            self._context.set_tensor_address(name, int(address))
            self._tensors[name] = host, address
        checked(cu.cuCtxSynchronize())
        self._context.execute_async_v3(int(self.stream))
        checked(cu.cuStreamSynchronize(self.stream))
        for host, address in self._tensors.values():
            checked(cu.cuMemcpyDtoH(host.ctypes.data, address, host.nbytes))
        return {name: host for name, (host, _) in self._tensors.items() if name not in inputs}

    def capture(self) -> Any:
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        checked(cu.cuStreamBeginCapture(self.stream, mode))
        self._context.execute_async_v3(int(self.stream))
        return checked(cu.cuGraphInstantiate(checked(cu.cuStreamEndCapture(self.stream)), 0))

    def close(self) -> None:
        self._context = None
        self._arguments.clear()
        self._cache = self._engine = None
        for _, address in self._tensors.values():
            cu.cuMemFree(address)


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    module, engine, inputs, outputs = sys.argv[1:]
    tensorrt = import_module(module)
    use_first_gpu()
    quiet = tensorrt.Logger(tensorrt.Logger.ERROR)
    bare = Bare(tensorrt, quiet, Path(engine), None)
    np.savez(outputs, **bare.run(dict(np.load(inputs))))
    bare.close()
