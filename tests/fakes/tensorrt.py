"""TensorRT's objects without its libraries, held to the names of real bindings.

Enums and base classes are the real ones. Every other object refuses an attribute that the real
class of its name lacks, and notes the ones that were used. ONNX Runtime does the computing.
"""

import json
import time
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime

from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.library import Library, import_library
from tacticopt.backends.tensorrt.run.runtime import TensorRTRuntime
from tacticopt.core.records.tensors import ModelInfo
from tacticopt.core.serial import from_json, to_json
from tacticopt.model.reading import read_model
from tests.fakes.driver import HostDriver, memory_at
from tests.fakes.formats import subscripts
from tests.fakes.tactics import choose_tactics

_TYPES = {
    "float32": "FLOAT",
    "float64": "FLOAT",
    "float16": "HALF",
    "int64": "INT32",
    "int32": "INT32",
    "bool": "BOOL",
    "uint8": "UINT8",
}
_NARROWED = {"float64": "float32", "int64": "int32"}
_LAYER_TYPES = {"Add": "ELEMENTWISE", "Conv": "CONVOLUTION", "Relu": "ACTIVATION"}
# The enum names a value by its oldest alias.
_FLAG_NAMES = {"WEIGHTLESS": "STRIP_PLAN"}
_CONSTRUCTED = ("Builder", "OnnxParser", "OnnxParserRefitter", "Refitter", "Runtime")
_ROUTES = [
    {"option": "-fuse", "allowed_values": "-fuse=[on | off]", "default_value": "on", "help": ""},
    {"option": "-depth", "allowed_values": "-depth=int32_t", "default_value": "3", "help": ""},
    {"help": "A heading"},
]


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
        self.networks = []
        self.contexts = []
        self.engines = []
        self.dla_cores = 0
        # For each output that an engine writes in place, the input.
        self.aliases = {}
        # The profiles whose tensor formats were asked for.
        self.formats_asked = set()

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
        self.logger = logger
        self.num_DLA_cores = module.dla_cores

    def get_plugin_registry(self):
        return self.module.plain("IPluginRegistry", load_library=lambda path: object())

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
        # An engine holds its weights, so it outlives the file that it was built from.
        path, model = Path(network.fake.path), onnx.load(network.fake.path)
        layers = [node.name for node in model.graph.node]
        flags = config.fake.flags
        has_runtime = "VERSION_COMPATIBLE" in flags and "EXCLUDE_LEAN_RUNTIME" not in flags
        if "STRIP_PLAN" in flags:
            for tensor in model.graph.initializer:
                tensor.raw_data = bytes(len(tensor.raw_data))
        ends = network.fake.ends.items()
        plan = {
            "flags": sorted(flags),
            "has_host_code": has_runtime or hasattr(config.fake, "plugins_to_serialize"),
            "formats": {
                each.name: getattr(each, "allowed_formats", 1).bit_length() - 1 for _, each in ends
            },
            "renamed": [[name.removeprefix("__"), e.name] for name, e in ends if name != e.name],
            "path": str(path),
            "model": model.SerializeToString().hex(),
            "info": to_json(read_model(path)),
            "profiles": config.fake.profiles,
            "kernels": choose_tactics(self.module, self.logger, config.fake, layers),
        }
        return json.dumps(plan).encode()


class INetworkDefinition:
    def __init__(self, module, flags):
        self.module = module
        self.flags = flags
        self.layers = []
        self.is_restated = False
        self.parser_flags = []
        # The inputs and outputs that have been asked for.
        self.ends = {}
        module.networks.append(self)

    @property
    def num_layers(self):
        return len(self.layers)

    def get_layer(self, index):
        return self.layers[index]

    def add_identity(self, tensor):
        self.add(f"cast of {tensor.name}", [tensor.name], f"{tensor.name} cast", "IDENTITY")
        return self.layers[-1]

    def add(self, name, inputs, output, kind):
        module, types = self.module, self.module.real.DataType

        def tensor(name):
            is_output = any(spec.name == name for spec in self.outputs)
            return module.plain(
                "ITensor", name=name, dtype=types.FLOAT, is_network_output=is_output
            )

        layer = module.plain(
            "ILayer",
            name=name,
            type=getattr(module.real.LayerType, kind),
            precision=None,
            output_type=None,
            num_inputs=len(inputs),
            num_outputs=1,
            get_input=lambda index: tensor(inputs[index]),
            get_output=lambda index: tensor(output),
            set_input=lambda index, read: inputs.__setitem__(index, read.name),
            set_output_type=lambda index, dtype: setattr(layer.fake, "output_type", dtype),
        )
        self.layers.append(layer)

    def get_input(self, index):
        spec = self.inputs[index]
        shape = tuple(size if isinstance(size, int) else -1 for size in spec.dims)
        # The real parser renames an input that is also an output.
        prefix = "__" if any(spec.name == each.name for each in self.outputs) else ""
        return self._end(prefix + spec.name, shape=shape, is_shape_tensor=spec.holds_shape)

    def get_output(self, index):
        return self._end(self.outputs[index].name)

    def _end(self, name, **fields):
        tensor = self.ends.setdefault(name, SimpleNamespace(name=name))
        vars(tensor).update(fields)
        return Strict(self.module, "ITensor", tensor)


class OnnxParser:
    def __init__(self, module, network, logger):
        self.module = module
        self.network = network.fake
        self.num_errors = 0

    def set_flag(self, flag):
        self.network.parser_flags.append(flag.name)

    def get_used_vc_plugin_libraries(self):
        return []

    def parse_from_file(self, path):
        self.network.path = path
        described = read_model(Path(path))
        self.network.inputs, self.network.outputs = described.inputs, described.outputs
        self.network.num_outputs = len(described.outputs)
        self.network.num_inputs = len(self.network.inputs)
        graph = onnx.load(path, load_external_data=False).graph
        nodes, stored = graph.node, {tensor.name for tensor in graph.initializer}
        # As the real parser does, it makes several layers of a node, and names only one.
        for node in nodes:
            inputs = [f"({name} of {node.name})" if name in stored else name for name in node.input]
            for name in set(inputs) - set(node.input):
                self.network.add(name, [], name, "CONSTANT")
            kind = _LAYER_TYPES.get(node.op_type, "SHUFFLE")
            self.network.add(node.name, inputs, f"({node.name})", kind)
            self.network.add(f"({node.name})", [f"({node.name})"], node.output[0], kind)
        self.unknown = [index for index, node in enumerate(nodes) if node.domain]
        self.num_errors = len(self.unknown)
        return not self.unknown

    def parse(self, model, path):
        self.network.is_restated = True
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
        self.profiles = []
        self.all_build_routes = json.dumps({"tuner_options": _ROUTES})
        self.capabilities = {}
        self.avg_timing_iterations = 1
        self.cache = None
        self.previews = {}

    def set_preview_feature(self, feature, is_on):
        self.previews[feature.name] = is_on

    def get_preview_feature(self, feature):
        return self.previews[feature.name]

    def set_flag(self, flag):
        self.flags.add(_FLAG_NAMES.get(flag.name, flag.name))

    def clear_flag(self, flag):
        self.flags.discard(flag.name)

    def get_flag(self, flag):
        return _FLAG_NAMES.get(flag.name, flag.name) in self.flags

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
        self.profiles.append(profile.fake.shapes)
        return len(self.profiles) - 1

    def create_timing_cache(self, blob):
        parts, edits = [blob], {}
        self.flags_before_the_cache = set(self.flags)
        return self.module.plain(
            "ITimingCache",
            given=blob,
            edits=edits,
            update=lambda key, value: edits.update({str(key): value.tacticHash}),
            serialize=lambda: b"ptrt" + b"".join(part[4:] for part in parts),
            combine=lambda other, ignore_mismatch: not parts.append(other.fake.given),
        )

    def set_timing_cache(self, cache, ignore_mismatch):
        self.cache = cache
        return True

    def get_timing_cache(self):
        return self.cache


class Runtime:
    engine_host_code_allowed = False
    DLA_core = None

    def __init__(self, module, logger):
        self.module = module
        self.logger = logger

    def deserialize_cuda_engine(self, blob):
        error = self.module.real.ILogger.Severity.ERROR
        try:
            plan = json.loads(bytes(blob))
        except ValueError:
            return self.logger.log(error, "Magic tag does not match")
        if plan["has_host_code"] and not self.engine_host_code_allowed:
            return self.logger.log(error, "Host code is not allowed")
        engine = self.module.make("ICudaEngine", plan)
        engine.fake.dla_core = self.DLA_core
        return engine


class Refitter:
    def __init__(self, module, engine, logger):
        self.engine, self.graph = engine.fake, None

    def refit_cuda_engine(self):
        if {"REFIT", "STRIP_PLAN"}.isdisjoint(self.engine.plan["flags"]):
            return False
        self.engine.plan["model"] = onnx.load(self.graph).SerializeToString().hex()
        self.engine.session = onnxruntime.InferenceSession(bytes.fromhex(self.engine.plan["model"]))
        return True


class OnnxParserRefitter:
    def __init__(self, module, refitter, logger):
        self.refitter = refitter.fake

    def refit_from_file(self, path):
        self.refitter.graph = path
        return True


class ICudaEngine:
    def __init__(self, module, plan):
        self.module = module
        self.trt = module.real
        self.plan = plan
        self.model = from_json(ModelInfo, plan["info"])
        self.session = onnxruntime.InferenceSession(bytes.fromhex(plan["model"]))
        # An input that is also an output has the parser's name, unless the output was renamed.
        moved = {name: new for name, new in plan["renamed"] if name != new}
        kept = {spec.name for spec in self.model.outputs} - moved.keys()
        own = {spec.name: f"__{spec.name}" for spec in self.model.inputs if spec.name in kept}
        self.echoed = {new: name for name, new in (own | moved).items()}
        inputs = tuple(replace(s, name=own.get(s.name, s.name)) for s in self.model.inputs)
        outputs = tuple(replace(s, name=moved.get(s.name, s.name)) for s in self.model.outputs)
        self.model = replace(self.model, inputs=inputs, outputs=outputs)
        self.num_optimization_profiles = max(1, len(plan["profiles"]))
        self.device_memory_size = self.device_memory_size_v2 = 1 << 20
        self.specs = {spec.name: spec for spec in (*self.model.inputs, *self.model.outputs)}
        self.num_io_tensors = len(self.specs)
        self.streamable_weights_size = 4000 * ("WEIGHT_STREAMING" in plan["flags"])
        module.engines.append(self)

    def serialize(self):
        return json.dumps(self.plan).encode()

    def run(self, names, inputs):
        names = names and [self.echoed.get(name, name) for name in names]
        return self.session.run(names, {self.echoed.get(n, n): a for n, a in inputs.items()})

    def get_tensor_name(self, index):
        return list(self.specs)[index]

    def get_aliased_input_tensor(self, name):
        return self.module.aliases.get(name)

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

    def get_tensor_format(self, name, profile_index=0):
        self.module.formats_asked.add(profile_index)
        return self.trt.TensorFormat(self.plan["formats"].get(name, 0))

    def get_tensor_profile_shape(self, name, profile_index):
        return self.plan["profiles"][profile_index][name]

    def get_tensor_profile_values(self, profile_index, name):
        return self.plan["profiles"][profile_index][name]

    get_profile_shape_input = get_tensor_profile_values

    def create_engine_inspector(self):
        layers = [
            {"Name": name, "TacticName": kernel, "Outputs": [{"Format/Datatype": "Half"}]}
            for name, kernel in self.plan["kernels"].items()
        ]
        return self.module.plain(
            "EngineInspector", get_engine_information=lambda form: json.dumps({"Layers": layers})
        )

    def layer_names(self):
        return list(self.plan["kernels"])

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
        self.first_run = self.last_run = None
        self.profiler = None
        self.enqueue_emits_profile = True
        self.profile = 0
        module.contexts.append(self)

    def set_optimization_profile_async(self, index, stream):
        self.profile = index
        return True

    def set_input_shape(self, name, shape):
        profiles = self.engine.plan["profiles"]
        if profiles and not self.engine.specs[name].holds_shape and shape:
            low, _, high = profiles[self.profile][name]
            if not all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True)):
                return False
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
        return self.engine.run([name], inputs)[0].shape

    def report_to_profiler(self):
        if not self.module.fails_to_profile_graphs:
            self.report()

    def report(self):
        for position, name in enumerate(self.engine.layer_names()):
            self.profiler.report_layer_time(name, 0.1 * (position + 1))

    def read(self, spec, shapes, addresses):
        dtype = np.dtype(_NARROWED.get(spec.dtype, spec.dtype))
        places = self.places(spec.name, shapes[spec.name], dtype)
        raw = memory_at(addresses[spec.name], (places.max(initial=-1) + 1) * dtype.itemsize)
        return np.asarray(raw.view(dtype)[places]).astype(spec.dtype)

    def places(self, name, shape, dtype):
        return subscripts(self.engine.get_tensor_format(name).name, shape, dtype.itemsize)

    def execute_async_v3(self, handle):
        stream = self.module.driver.streams[handle]
        if stream.recording is not None and self.module.refuses_capture:
            return False
        for output, source in self.module.aliases.items():
            if self.addresses[output] != self.addresses[source]:
                return False
        # As on TensorRT-RTX, the first launch on new shapes cannot be captured.
        if stream.recording is not None and self.shapes != self.last_run:
            return False
        self.last_run = dict(self.shapes)
        self.first_run = self.first_run or self.last_run
        # A captured launch keeps the shapes and addresses of its capture, as on a GPU.
        shapes, addresses = dict(self.shapes), dict(self.addresses)
        stream.enqueue(lambda: self.compute(shapes, addresses), milliseconds=0.5)
        if self.profiler and self.enqueue_emits_profile:
            self.report()
        return True

    def compute(self, shapes, addresses):
        model = self.engine.model
        inputs = {spec.name: self.read(spec, shapes, addresses) for spec in model.inputs}
        for spec, output in zip(model.outputs, self.engine.run(None, inputs), strict=True):
            dtype = np.dtype(_NARROWED.get(spec.dtype, spec.dtype))
            places = self.places(spec.name, output.shape, dtype)
            (laid_out := np.zeros(places.max(initial=-1) + 1, dtype))[places] = output
            data = laid_out.tobytes()
            address = addresses.get(spec.name)
            if allocator := self.allocators.get(spec.name):
                address = allocator.reallocate_output_async(spec.name, 0, len(data), 256, 0)
                allocator.notify_shape(spec.name, output.shape)
            memory_at(address, len(data))[:] = np.frombuffer(data, np.uint8)


@dataclass(frozen=True)
class StandInBackend:
    """The real builder and runtime for RTX, on the stand-in, for a search without processes."""

    faults = deterministic = False
    now = staticmethod(time.monotonic)

    def runtime(self):
        driver = HostDriver()
        real = import_library("tensorrt-rtx", "tensorrt_rtx").trt
        return TensorRTRuntime(Library("tensorrt-rtx", StandIn(real, driver)), driver)

    def builder(self, runtime):
        return TensorRTBuilder(runtime.library, runtime.driver)
