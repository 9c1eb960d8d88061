"""TensorRT's objects without its libraries, held to the names of real bindings.

Enums and base classes are the real ones. Every other object refuses an attribute that the real
class of its name lacks, and notes the ones that were used. ONNX Runtime does the computing.
"""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime

from tacticopt.model.reading import read_model
from tests.fakes.driver import memory_at

_TYPES = {
    "float32": "FLOAT",
    "float64": "FLOAT",
    "float16": "HALF",
    "int64": "INT32",
    "bool": "BOOL",
    "uint8": "UINT8",
}
_NARROWED = {"float64": "float32", "int64": "int32"}
_CONSTRUCTED = ("Builder", "OnnxParser", "Runtime")


class Strict:
    """Forwards to `fake` only what the real class `kind` has."""

    def __init__(self, module, kind, fake):
        vars(self).update(_module=module, _kind=kind, fake=fake)

    def _check(self, name):
        if not hasattr(getattr(self._module.real, self._kind), name):
            raise AttributeError(f"{self._kind} has no {name} in {self._module.real.__version__}")
        self._module.used.add(name)

    def __getattr__(self, name):
        self._check(name)
        return getattr(self.fake, name)

    def __setattr__(self, name, value):
        self._check(name)
        setattr(self.fake, name, value)


class StandIn:
    """Takes the place of the `tensorrt` module."""

    def __init__(self, real, driver):
        self.real = real
        self.driver = driver
        self.used = set()
        self.refuses_capture = False
        # As the real TensorRT-RTX does.
        self.fails_to_profile_graphs = hasattr(real, "IRuntimeCache")
        self.configs = []
        self.runtime_configs = []

    def __getattr__(self, name):
        value = getattr(self.real, name)
        self.used.add(name)
        if name in _CONSTRUCTED:
            return lambda *arguments: self.make(name, *arguments)
        if name == "init_libnvinfer_plugins":
            return lambda logger, namespace: True
        return value

    def make(self, kind, *arguments):
        return Strict(self, kind, globals()[kind](self, *arguments))

    def plain(self, kind, **fields):
        return Strict(self, kind, SimpleNamespace(**fields))


class Builder:
    def __init__(self, module, logger):
        self.module = module

    def create_network(self, flags):
        return self.module.make("INetworkDefinition", flags)

    def create_builder_config(self):
        return self.module.make("IBuilderConfig")

    def create_optimization_profile(self):
        shapes = {}

        def remember(name, *corners):
            shapes[name] = corners

        return self.module.plain(
            "IOptimizationProfile", shapes=shapes, set_shape=remember, set_shape_input=remember
        )

    def build_serialized_network(self, network, config):
        return json.dumps({"path": network.fake.path, "shapes": config.fake.shapes}).encode()


class INetworkDefinition:
    def __init__(self, module, flags):
        self.module = module
        self.flags = flags

    def get_input(self, index):
        spec = self.inputs[index]
        return self.module.plain("ITensor", name=spec.name, is_shape_tensor=spec.holds_shape)


class OnnxParser:
    def __init__(self, module, network, logger):
        self.module = module
        self.network = network.fake
        self.num_errors = 0

    def parse_from_file(self, path):
        self.network.path = path
        self.network.inputs = read_model(Path(path)).inputs
        self.network.num_inputs = len(self.network.inputs)
        nodes = onnx.load(path, load_external_data=False).graph.node
        self.unknown = [index for index, node in enumerate(nodes) if node.domain]
        self.num_errors = len(self.unknown)
        return not self.unknown

    def parse(self, model, path):
        return self.parse_from_file(path)

    def get_error(self, index):
        return self.module.plain(
            "ParserError", node=lambda: self.unknown[index], desc=lambda: "no importer"
        )


class IBuilderConfig:
    def __init__(self, module):
        self.module = module
        module.configs.append(self)
        self.flags = {"TF32"}
        self.pools = {}
        self.sources = sum(1 << int(s) for s in module.real.TacticSource.__members__.values())
        self.shapes = {}
        self.capabilities = {}
        self.avg_timing_iterations = 1
        self.cache = None

    def set_flag(self, flag):
        self.flags.add(flag.name)

    def clear_flag(self, flag):
        self.flags.discard(flag.name)

    def get_flag(self, flag):
        return flag.name in self.flags

    def set_memory_pool_limit(self, pool, size):
        self.pools[pool.name] = size

    def get_memory_pool_limit(self, pool):
        return self.pools[pool.name]

    def set_tactic_sources(self, mask):
        self.sources = mask

    def get_tactic_sources(self):
        return self.sources

    def set_compute_capability(self, capability, index):
        self.capabilities[index] = capability

    def get_compute_capability(self, index):
        return self.capabilities[index]

    def add_optimization_profile(self, profile):
        self.shapes = profile.fake.shapes
        return 0

    def create_timing_cache(self, blob):
        parts = [blob]
        return self.module.plain(
            "ITimingCache",
            given=blob,
            serialize=lambda: b"ptrt" + b"".join(part[4:] for part in parts),
            combine=lambda other, ignore_mismatch: not parts.append(other.fake.given),
        )

    def set_timing_cache(self, cache, ignore_mismatch):
        self.cache = cache
        return True

    def get_timing_cache(self):
        return self.cache


class Runtime:
    def __init__(self, module, logger):
        self.module = module
        self.logger = logger

    def deserialize_cuda_engine(self, blob):
        try:
            return self.module.make("ICudaEngine", json.loads(bytes(blob)))
        except ValueError:
            self.logger.log(self.module.real.ILogger.Severity.ERROR, "Magic tag does not match")
            return None


class ICudaEngine:
    def __init__(self, module, plan):
        self.module = module
        self.trt = module.real
        self.plan = plan
        self.model = read_model(Path(plan["path"]))
        self.session = onnxruntime.InferenceSession(plan["path"])
        self.specs = {spec.name: spec for spec in (*self.model.inputs, *self.model.outputs)}
        self.num_io_tensors = len(self.specs)

    def get_tensor_name(self, index):
        return list(self.specs)[index]

    def get_tensor_dtype(self, name):
        return getattr(self.trt.DataType, _TYPES[self.specs[name].dtype])

    def get_tensor_location(self, name):
        locations = self.trt.TensorLocation
        return locations.HOST if self.specs[name].holds_shape else locations.DEVICE

    def get_tensor_mode(self, name):
        modes = self.trt.TensorIOMode
        return modes.INPUT if self.specs[name] in self.model.inputs else modes.OUTPUT

    def get_tensor_shape(self, name):
        return tuple(dim if isinstance(dim, int) else -1 for dim in self.specs[name].dims)

    def get_tensor_vectorized_dim(self, name):
        return -1

    def get_tensor_profile_shape(self, name, profile_index):
        return self.plan["shapes"][name]

    def get_tensor_profile_values(self, profile_index, name):
        return self.plan["shapes"][name]

    get_profile_shape_input = get_tensor_profile_values

    def create_engine_inspector(self):
        layers = [
            {"Name": name, "TacticName": "kernel", "Outputs": [{"Format/Datatype": "Half"}]}
            for name in self.layer_names()
        ]
        return self.module.plain(
            "EngineInspector", get_engine_information=lambda form: json.dumps({"Layers": layers})
        )

    def layer_names(self):
        return [node.name for node in onnx.load(self.plan["path"]).graph.node]

    def create_runtime_config(self):
        cache = SimpleNamespace(given=None, serialize=lambda: b"kernels")
        cache.deserialize = lambda blob: setattr(cache, "given", blob)
        config = self.module.plain(
            "IRuntimeConfig",
            cache=cache,
            create_runtime_cache=lambda: Strict(self.module, "IRuntimeCache", cache),
            set_runtime_cache=lambda cache: True,
        )
        self.module.runtime_configs.append(config.fake)
        return config

    def create_execution_context(self, runtime_config=None):
        return self.module.make("IExecutionContext", self)


class IExecutionContext:
    def __init__(self, module, engine):
        self.module = module
        self.engine = engine
        self.shapes = {s.name: engine.get_tensor_shape(s.name) for s in engine.model.inputs}
        self.addresses = {}
        self.allocators = {}
        self.profiler = None
        self.enqueue_emits_profile = True

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        return True

    def set_tensor_address(self, name, address):
        self.addresses[name] = address

    def set_output_allocator(self, name, allocator):
        self.allocators[name] = allocator

    def get_tensor_shape(self, name):
        if "found" in self.engine.specs[name].dims:
            return self.engine.get_tensor_shape(name)
        inputs = {
            spec.name: self.read(spec, self.shapes, self.addresses)
            if spec.holds_shape
            else np.zeros(self.shapes[spec.name], spec.dtype)
            for spec in self.engine.model.inputs
        }
        return self.engine.session.run([name], inputs)[0].shape

    def report_to_profiler(self):
        if not self.module.fails_to_profile_graphs:
            self.report()

    def report(self):
        for position, name in enumerate(self.engine.layer_names()):
            self.profiler.report_layer_time(name, 0.1 * (position + 1))

    def read(self, spec, shapes, addresses):
        dtype = np.dtype(_NARROWED.get(spec.dtype, spec.dtype))
        raw = memory_at(addresses[spec.name], math.prod(shapes[spec.name]) * dtype.itemsize)
        return raw.view(dtype).reshape(shapes[spec.name]).astype(spec.dtype)

    def execute_async_v3(self, handle):
        stream = self.module.driver.streams[handle]
        if stream.recording is not None and self.module.refuses_capture:
            return False
        # A captured launch keeps the shapes and addresses of its capture, as on a GPU.
        shapes, addresses = dict(self.shapes), dict(self.addresses)
        stream.enqueue(lambda: self.compute(shapes, addresses), milliseconds=0.5)
        if self.profiler and self.enqueue_emits_profile:
            self.report()
        return True

    def compute(self, shapes, addresses):
        model = self.engine.model
        inputs = {spec.name: self.read(spec, shapes, addresses) for spec in model.inputs}
        for spec, output in zip(model.outputs, self.engine.session.run(None, inputs), strict=True):
            data = output.astype(_NARROWED.get(spec.dtype, spec.dtype)).tobytes()
            address = addresses.get(spec.name)
            if allocator := self.allocators.get(spec.name):
                address = allocator.reallocate_output_async(spec.name, 0, len(data), 256, 0)
                allocator.notify_shape(spec.name, output.shape)
            memory_at(address, len(data))[:] = np.frombuffer(data, np.uint8)
