"""Each array library as the tests of device arrays need it."""

import importlib
from contextlib import contextmanager

import numpy as np
import pytest

from tests.fakes.driver import OnDevice, aligned, to_host


class StandIn:
    def put(self, array):
        return OnDevice(aligned(array))

    def get(self, array):
        return to_host(array)

    def transposed(self, array):
        return OnDevice(array.array.T)

    def sliced(self, array, rows):
        return OnDevice(array.array[rows])

    @contextmanager
    def context(self):
        yield


class Torch(StandIn):
    def __init__(self):
        self.torch = pytest.importorskip("torch")
        self.kind = self.torch.Tensor

    def put(self, array):
        return self.torch.from_numpy(array).cuda()

    def get(self, array):
        return array.cpu().numpy()

    def transposed(self, array):
        return array.T

    def sliced(self, array, rows):
        return array[rows]

    def stream(self):
        return self.torch.cuda.Stream()

    def write_late(self, target, source, stream):
        """Copies on the stream, after enough other work that a launch elsewhere would run first."""
        with self.torch.cuda.stream(stream):
            self.torch.cuda._sleep(100_000_000)
            target.copy_(source)


class CuPy(Torch):
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        self.kind = self.cupy.ndarray

    def put(self, array):
        return self.cupy.asarray(array)

    def get(self, array):
        return array.get()

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def write_late(self, target, source, stream):
        self.ballast = self.cupy.cuda.alloc(1 << 30)
        for _ in range(100):
            self.ballast.memset_async(0, 1 << 30, stream)
        target.data.copy_from_device_async(source.data, source.nbytes, stream)


class Unknown(CuPy):
    """CuPy behind nothing but the CUDA array interface."""

    def put(self, array):
        return Disguised(super().put(array))

    def get(self, array):
        return self.cupy.asarray(array).get()

    def transposed(self, array):
        return Disguised(array.hidden.T)

    def sliced(self, array, rows):
        return Disguised(array.hidden[rows])


class Disguised:
    def __init__(self, hidden):
        self.hidden = hidden
        self.__cuda_array_interface__ = hidden.__cuda_array_interface__


class PyCuda(Torch):
    def __init__(self):
        self.cu = pytest.importorskip("pycuda.driver")
        self.gpuarray = importlib.import_module("pycuda.gpuarray")
        self.kind = self.gpuarray.GPUArray

    def put(self, array):
        return self.gpuarray.to_gpu(np.asarray(array))

    def get(self, array):
        return array.get()

    def stream(self):
        return self.cu.Stream(1)

    def write_late(self, target, source, stream):
        self.ballast = self.cu.mem_alloc(1 << 30)
        for _ in range(100):
            self.cu.memset_d8_async(self.ballast, 0, 1 << 30, stream)
        self.cu.memcpy_dtod_async(target.ptr, source.ptr, source.nbytes, stream)

    @contextmanager
    def context(self):
        self.cu.init()
        self.cu.Device(0).retain_primary_context().push()
        try:
            yield
        finally:
            self.cu.Context.pop()
