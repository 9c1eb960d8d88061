"""Run our TensorRT code against the names of one version's real bindings, and report as JSON.

Usage: python -m tests.backends.tensorrt.exercise_api MODULE BACKEND. It is a process of its
own because only one version can be imported at a time.
"""

import importlib
import json
import sys
import tempfile
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from onnx import TensorProto, helper, parser

from tacticopt import BackendError, InputError
from tacticopt.backends.preparation import prepare_and_build, prepare_and_inspect
from tacticopt.backends.protocol import EngineFiles
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.library import Library
from tacticopt.backends.tensorrt.run.loaded import refit_from_network, refits_from_files
from tacticopt.backends.tensorrt.run.runtime import TensorRTRuntime
from tacticopt.core.records.recipe import Recipe
from tacticopt.core.serial import to_json
from tacticopt.data.synthetic import make_inputs
from tacticopt.quantization.calibration import calibrate
from tests import cases, spellings
from tests.backends.sources import source_of
from tests.fakes.driver import HostDriver
from tests.fakes.tensorrt import StandIn
from tests.networks import attention_block, residual_network, save, tokens

FEATURES = {
    "sparsity": {"sparsity": True},
    "version": {"version_compatible": True},
    "no lean runtime": {"version_compatible": True, "exclude_lean_runtime": True},
    "ampere": {"hardware_compatibility": "ampere+"},
    "same": {"hardware_compatibility": "sameComputeCapability"},
    "refit": {"refit": True},
    "strip": {"strip_weights": True},
    "stream": {"weight_budget": "50%"},
    "format": {"input_formats": "hwc"},
    "fp32 layer": {"layer_precisions": "stem_node=fp32"},
    "fp16 layer": {"layer_precisions": "stem_node=fp16"},
    "dla": {"dla_core": 1, "gpu_fallback": True},
    "third dla": {"dla_core": 2},
    "preview": {"preview": "+profileSharing0806"},
    "embed": {"embed_plugins": True},
}
MIXES = {
    "fp32 activation": ["up0*=fp16", "middle0*=fp32"],
    "fp32 activation behind an addition": ["down0*=fp16", "a1*=fp32"],
    "fp32 convolution": ["*=fp16", "stem*=fp32"],
    "fp32 convolution before an addition": ["*=fp16", "down0*=fp32"],
}
_ENUM_SETTINGS = ("hardware_compatibility_level", "default_device_type")


def exercise(module, backend, folder):
    driver = HostDriver()
    trt = StandIn(importlib.import_module(module), driver)
    library = Library(backend, trt)
    builder, runtime = TensorRTBuilder(library, driver), TensorRTRuntime(library, driver)

    def source(case, **options):
        return source_of(cases.write(case, folder), builder, folder, **options)

    convolution = source(cases.unnamed_dims)
    offer = builder.offer(convolution.model, convolution.request)
    defaults = {knob.name: knob.default for knob in offer.knobs}
    configs = {}
    for knob in offer.knobs:
        for value in (*knob.values, *knob.fallbacks):
            prepare_and_build(builder, convolution, {**defaults, knob.name: value}, folder)
            config = trt.configs[-1]
            plain = {k: v for k, v in vars(config).items() if isinstance(v, int | dict)}
            configs[f"{knob.name}={value}"] = {
                **{name: str(setting) for name, setting in plain.items()},
                "flags": sorted(config.flags),
                "network": trt.networks[-1].flags,
                "tiling": str(getattr(config, "tiling_optimization_level", None)),
                "model": Path(json.loads((folder / "model.engine").read_text())["path"]).name,
                "cache": config.cache and config.cache.fake.given.decode(),
            }

    if offer.has_timing_cache:
        assert builder.merge_caches([b"ptrt one", b"ptrt two"]) == b"ptrt one two"

    runs = (
        source(cases.open_batch, dims=["batch=1:2:4"]),
        source(cases.open_batch, serve=["batch=1", "batch=3"]),
        source(cases.shape_tensor_input),
        source(cases.nonzero_output),
    )
    for each in runs:
        if not (library.is_rtx and "NonZero" in each.model.operators):
            prepare_and_inspect(builder, each)
        prepare_and_build(
            builder,
            each,
            {**defaults, "profiles": "exact" if each.request.served else "wide"},
            folder,
        )
        settings = {"cuda_graph": True, "specialization": "eager"}
        (folder / "cache").write_bytes(b"")
        with closing(
            runtime.open(EngineFiles(folder / "model.engine", folder / "cache", settings))
        ) as session:
            specs, ranges = session.interface()
            assert each.request.served or ranges == each.request.shapes
            inputs = make_inputs(specs, each.request.shapes)[0]
            assert session.memory_bytes() > 1 << 20
            session.run(inputs)
            session.save_cache()
            assert [layer.precision for layer in session.layers(2)][-1] == "fp16"
    with suppress(InputError):
        prepare_and_inspect(builder, source(cases.unknown_operator))

    for kind, name in (
        ("IOutputAllocator", "__init__"),
        ("IProfiler", "report_layer_time"),
        ("ILogger", "log"),
    ):
        assert hasattr(getattr(trt.real, kind), name)
    return {
        "knobs": {knob.name: knob.values for knob in offer.knobs},
        "notices": offer.notices,
        "repeat_best": offer.repeat_best,
        "configs": configs,
        "steered": offer.steers_tactics and _steer(builder, convolution, defaults, folder, trt),
        "repaired": _trace_and_unfuse(builder, source(cases.fp16_overflow), folder, trt),
        "in_fp32": _keep_in_fp32(builder, source(cases.fp16_overflow), folder, trt),
        "mixes": {name: _mix(builder, folder, trt, rules) for name, rules in MIXES.items()},
        "restates": _restates(builder, folder, trt),
        "routes": offer.has_routes and _route(builder, convolution, defaults, folder, trt),
        "features": {
            name: _feature(runtime, builder, folder, own) for name, own in FEATURES.items()
        },
        "refitted_layers": refits_from_files(library) or _refit_layers(trt.real),
        "typings": _typings(builder, source, folder, trt),
        "direct": library.is_rtx or _direct(builder, convolution, defaults, folder, trt),
        "four_bits": {
            kind: _four_bits(builder, folder, trt, kind) for kind in ("INT4", "FLOAT4E2M1")
        },
        "prefers_aot": library.takes_plugins
        and _prefers_aot(builder, convolution, folder, library),
        "used": sorted(trt.used),
        "loads_plugins": hasattr(trt.real.IPluginRegistry, "load_library")
        and hasattr(trt.real, "get_plugin_registry"),
    }


def _mix(builder, folder, trt, rules):
    """The nodes that get FP32 under these layer precisions, and each cast with its reader."""
    path = save(residual_network(), folder)
    source = source_of(path, builder, folder, features={"layer_precisions": rules})
    knobs = builder.offer(source.model, source.request).knobs
    prepare_and_build(builder, source, {knob.name: knob.default for knob in knobs}, folder)
    layers = [layer.fake for layer in trt.networks[-1].layers]
    makers = {layer.get_output(0).name: layer for layer in layers}
    wide = [each.name for each in layers if each.precision == trt.real.DataType.FLOAT]
    casts = [
        f"{name} {makers[name].output_type.name} to {cast.output_type.name} for {reader.name}"
        for reader in layers
        for read in map(reader.get_input, range(reader.num_inputs))
        if (cast := makers.get(read.name)) and cast.type.name == "IDENTITY"
        for name in [cast.get_input(0).name]
    ]
    return [[name for name in wide if not name.startswith("(")], casts]


def _feature(runtime, builder, folder, features):
    """What a build and a load set for the features, or why they were refused."""
    trt, path = runtime.library.trt, save(residual_network(), folder)
    trt.dla_cores = 2
    # No library at all, so it fails if it ever reaches the process's own loader.
    libraries = [path] * ("embed_plugins" in features)
    try:
        source = source_of(path, builder, folder, features=features, plugins=libraries)
        source = replace(source, plugins=tuple(map(str, libraries)))
        if not (runtime.library.is_rtx and "input_formats" in features):
            prepare_and_inspect(builder, source)
    except InputError as error:
        return error.cause
    settings = {
        knob.name: knob.default for knob in builder.offer(source.model, source.request).knobs
    }
    prepare_and_build(builder, source, settings, folder)
    config, network = trt.configs[-1], trt.networks[-1]
    plan = EngineFiles(folder / "model.engine", None, settings, (), source.plugins)
    plan = replace(plan, features=source.request.features)
    runtime.open(plan).close()
    if "refit" in features and hasattr(trt.real, "OnnxParserRefitter"):
        prepare_and_build(builder, source, settings, folder, refits=plan)
    found = [*(config.flags - {"TF32"}), *network.parser_flags, *config.previews]
    found += [getattr(config, n).name for n in _ENUM_SETTINGS if hasattr(config, n)]
    found += [f"core {core}" for core in [trt.engines[-1].dla_core] if core is not None]
    layers = (layer.fake for layer in network.layers if layer.fake.precision is not None)
    found += [f"{layer.name} {layer.precision.name}" for layer in layers]
    built_from = Path(network.path).name
    found += ["fp16 graph"] * ("dla_core" in features and built_from.startswith("fp16-"))
    found += ["strong"] * _is_strong(trt)
    found += [trt.engines[-1].get_tensor_format("image").name] * ("input_formats" in features)
    try:
        runtime.open(EngineFiles(plan.engine, None, settings)).close()
    except BackendError as error:
        runtime.open(EngineFiles(plan.engine, None, settings, allows_host_code=True)).close()
        found.append("host code" if "--allow-host-code" in error.cure else error.cure)
    return sorted(found)


def _direct(builder, source, settings, folder, trt):
    """The flag, and the tensors whose format was stated, which alone it holds for."""
    prepare_and_build(builder, source, {**settings, "direct_io": True}, folder)
    stated = [
        end.allowed_formats
        for end in trt.networks[-1].ends.values()
        if hasattr(end, "allowed_formats")
    ]
    return ["DIRECT_IO" in trt.configs[-1].flags, stated]


def _four_bits(builder, folder, trt, kind):
    """The precisions, whether the network is strongly typed, and its flags. Or else the cure."""
    weights = helper.make_tensor("q", getattr(TensorProto, kind), [16, 16], [1] * 256)
    model = parser.parse_model("""<ir_version: 11, opset_import: ["": 23]>
        four (float[4, 16] x) => (float[4, 16] y) <float scale = {0.5}> {
            w = DequantizeLinear(q, scale)
            y = MatMul(x, w)
        }""")
    model.graph.initializer.append(weights)
    (path := folder / f"{kind}.onnx").write_bytes(model.SerializeToString())
    try:
        source = source_of(path, builder, folder)
    except InputError as error:
        return error.cure
    knob = builder.offer(source.model, source.request).knob("precision")
    prepare_and_build(builder, source, {"precision": knob.expert}, folder)
    return [knob.values, _is_strong(trt), sorted(trt.configs[-1].flags - {"TF32"})]


def _prefers_aot(builder, source, folder, library):
    """Before and after a Python plugin is loaded."""
    flag = getattr(library.trt.NetworkDefinitionCreationFlag, "PREFER_AOT_PYTHON_PLUGINS", None)
    if flag is None:
        return None
    (module := folder / "own_plugin.py").touch()
    found = []
    for plugins in ((), (str(module),)):
        prepare_and_build(builder, replace(source, plugins=plugins), {"precision": "tf32"}, folder)
        found.append(bool(library.trt.networks[-1].flags & 1 << int(flag)))
    return found


def _refit_layers(real):
    """The weights that reach a refitter, through the real conversions in both directions."""
    kernel, given = np.arange(1, 4, dtype="f"), {}

    class Layer:
        name, type = "conv", real.LayerType.CONVOLUTION

    class Convolution(Layer):
        bias = real.Weights().numpy()

    Convolution.kernel = real.Weights(kernel).numpy()

    def set_weights(name, role, array):
        assert real.Weights(array).size == array.size
        given[role.name] = array.tolist()
        return True

    wanted = ["conv"] * 2, [real.WeightsRole.KERNEL, real.WeightsRole.BIAS]
    refitter = SimpleNamespace(
        get_all=lambda: wanted, set_weights=set_weights, refit_cuda_engine=lambda: True
    )
    trt = SimpleNamespace(Refitter=lambda *_: refitter, IConvolutionLayer=Convolution)
    network = SimpleNamespace(num_layers=1, get_layer=lambda index: Layer())
    refit_from_network(SimpleNamespace(trt=trt, logger=None), None, network)
    return given


def _is_strong(trt):
    flag = getattr(trt.real.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    return flag is not None and trt.networks[-1].flags == 1 << int(flag)


def _typings(builder, source, folder, trt):
    """For each kind of build: whether its network is strongly typed, and its precision flags."""
    plain, sets = save(attention_block(), folder), [{"x": tokens(4)}]
    ranges = calibrate(plain, sets).write(folder / "calibration.json")
    calibrated = replace(source_of(plain, builder, folder), calibration=ranges)
    ruled = source_of(plain, builder, folder, features={"layer_precisions": ["q_node=fp32"]})
    ruled = replace(ruled, calibration=ranges)
    attention = source(cases.plain)
    attention = replace(attention, model=replace(attention.model, operators=("Attention",)))
    builds = {
        "fp32 model": (calibrated, "fp16"),
        "fp16 model": (source(cases.already_fp16), "fp16"),
        "attention": (attention, "fp16"),
        "fp8": (calibrated, "fp8+fp16"),
        "a rule": (ruled, "fp16"),
        "a rule and int8": (ruled, "int8+fp16"),
    }
    found = {}
    for name, (own, precision) in builds.items():
        if precision in builder.offer(own.model, own.request).knob("precision").named_values:
            prepare_and_build(builder, own, {"precision": precision}, folder)
            found[name] = [_is_strong(trt), sorted(trt.configs[-1].flags - {"TF32"})]
    return found


def _steer(builder, source, settings, folder, trt):
    survey = prepare_and_build(
        builder, source, settings, folder, b"ptrt full", Recipe(tactics={})
    ).survey
    wanted = {layer: tactics[1] for layer, tactics in survey.items()}
    wanted["gone"] = replace(next(iter(wanted.values())), place=f"0x{0:032}")
    built = prepare_and_build(
        builder, source, settings, folder, b"ptrt full", Recipe(tactics=wanted)
    )
    return {
        "ranked": sorted({" ".join(t.kernel for t in tactics) for tactics in survey.values()}),
        "forced": sorted(
            set(json.loads((folder / "model.engine").read_text())["kernels"].values())
        ),
        "cache": (folder / "timing.cache").read_text(),
        "unheeded": built.unheeded,
        "by_cache": "EDITABLE_TIMING_CACHE" in trt.configs[-1].flags_before_the_cache,
    }


def _keep_in_fp32(builder, source, folder, trt):
    prepare_and_build(builder, source, {"precision": "fp16"}, folder, recipe=Recipe(("huge_node",)))
    layers = (layer.fake for layer in trt.networks[-1].layers)
    return [layer.name for layer in layers if layer.precision is not None]


def _trace_and_unfuse(builder, source, folder, trt):
    found = []
    for recipe in (Recipe(traced=("huge",)), Recipe(barriers=("huge_node",))):
        built = prepare_and_build(builder, source, {"precision": "fp16"}, folder, recipe=recipe)
        network = trt.networks[-1]
        outputs = [network.get_output(at).name for at in range(network.num_outputs)]
        found.append([outputs, sum("barrier" in layer.fake.name for layer in network.layers) > 0])
        assert not built.unguarded
    return found


def _restates(builder, folder, trt):
    prepare_and_inspect(builder, spellings.source_of(spellings.weights_in_nodes, builder, folder))
    return trt.networks[-1].is_restated


def _route(builder, source, settings, folder, trt):
    prepare_and_build(builder, source, {**settings, "-fuse": "off", "-other": "default"}, folder)
    return [trt.configs[-1].build_route, to_json(builder.routes(source.request))]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(exercise(*sys.argv[1:], Path(scratch))))
