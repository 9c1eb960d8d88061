"""The noisy back end, with all that the later stages of a search act on.

Its engines are the real rewrites of the model, computed by ONNX's own evaluator, in which FP16
overflows and 8 bits round as they do on a GPU. Their times follow from what was rewritten.
"""

import json
import math
import pickle
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tacticopt import BackendError
from tacticopt.backends.call_knobs import SHAPE_BUCKETS, why_no_buckets
from tacticopt.backends.protocol import Built, GraphForm
from tacticopt.backends.tensorrt import knobs
from tacticopt.backends.tensorrt.routes import read_routes, spell_route
from tacticopt.core.arrays.padding import Padder, padded
from tacticopt.core.records.knobs import Capabilities, Knob
from tacticopt.core.records.profiles import choose_profile, layouts, profiles_of, with_buckets
from tacticopt.core.records.recipe import Tactic
from tacticopt.core.records.tensors import ShapeRange
from tacticopt.core.serial import from_json, to_json
from tacticopt.rewrites import registry
from tests.fakes.noisy import (
    BUILD_S,
    COSTS_MS,
    LAUNCH_MS,
    NoisyBackend,
    NoisyBuilder,
    NoisyRuntime,
    NoisySession,
    suffer,
)

# What each tactic costs when it is timed alone, which is not quite its cost in the engine.
ALONE_MS = COSTS_MS * np.random.default_rng(1).lognormal(0, 0.15, COSTS_MS.shape)
QUANTIZABLE = {"int8": ("stem", "depthwise", "convolution", "product", "residual", "attention")}
# By the type of a node's first input. A stem is quantized for nothing.
NODE_COSTS = {"fp32": 2.0, "fp16": 1.0, "int8": 0.5, "int8 stem": 1.5}
ROUTE_GAINS = {"-fuse=on": 0.9, "-tile=big": 0.95, "-tile=odd": 1.2}
ROUTES = [("-fuse", "on|off", "off"), ("-tile", "small|big|odd", "small"), ("-idle", "a|b", "a")]
MIB = 1 << 20


@dataclass(frozen=True)
class LayeredBackend(NoisyBackend):
    steers_tactics: bool = False
    has_routes: bool = False
    # Layers that do not take the tactic that they are given.
    stubborn: tuple[str, ...] = ()
    parallel_builds: int = 1
    # Offers the graph rewrites that match, each of which multiplies the time by this.
    rewrite_gains: dict[str, float] = field(default_factory=dict)
    # An engine is wrong at this batch size.
    broken_batch: dict[str, int] = field(default_factory=dict)
    # Nodes that have no kernel below FP32, and whether a failed build names them.
    without_kernels: tuple[str, ...] = ()
    names_nodes: bool = True
    refit_fault: str | None = None
    # Nodes that go wrong in FP16 where they fuse with the Add behind them.
    misfused: tuple[str, ...] = ()
    misfuses_only_in_forms: bool = False
    # Any form multiplies the time by this.
    form_gain: float = 1.0
    kept_graphs_error: float = 0.0
    bucket_profiles: int = 0
    # Offers BF16, whose engines cannot be loaded.
    has_broken_bf16: bool = False

    def runtime(self):
        super().runtime()
        return _Runtime(self)

    def builder(self, runtime):
        return _Builder(self)


class _Builder(NoisyBuilder):
    def offer(self, model, request):
        precision = replace(
            super().offer(model, request).knob("precision"),
            on_request=("int8+fp16", "int8"),
            is_structural=True,
        )
        if self.backend.has_broken_bf16:
            values = ("fp16", "bf16", "tf32")
            precision = replace(precision, values=values, leads=values, second_choices=values[1:])
        ways = layouts(request)
        profiles = Knob("profiles", "", ways, "wide", leads=ways[1:3], is_structural=True)
        workspace = replace(knobs.WORKSPACE, values=("default", "16MiB"), leads=("16MiB",))
        rewrites = [
            spec.as_knob()
            for spec in registry.REWRITES
            if spec.knob in self.backend.rewrite_gains and model.rewrites.get(spec.knob)
        ]
        launch = [knobs.GRAPH, *([] if why_no_buckets(model, request) else [SHAPE_BUCKETS])]
        launch += [knobs.OWN_PROFILES] * bool(self.backend.bucket_profiles)
        return Capabilities(
            (precision, profiles, *rewrites, knobs.ATTENTION_QDQ, workspace, *launch),
            accuracy_knob="precision",
            has_expert=True,
            has_timing_cache=True,
            mixes_precisions=True,
            steers_tactics=self.backend.steers_tactics,
            quantizable=QUANTIZABLE,
            has_routes=self.backend.has_routes,
            memory_knob="workspace",
            bucket_profiles=self.backend.bucket_profiles,
            parallel_builds=self.backend.parallel_builds,
        )

    def routes(self, request):
        options = [
            {"option": name, "allowed_values": f"{name}=[{values}]", "default_value": default}
            for name, values, default in ROUTES
        ]
        return read_routes(json.dumps({"tuner_options": options}), request.knobs)

    def graph_form(self, source, settings, recipe):
        return GraphForm(True, QUANTIZABLE)

    def refit(self, graph, source, settings, folder, earlier):
        plan = json.loads(earlier.engine.read_text())
        if self.backend.refit_fault == "refusal":
            raise BackendError("It could not refit the engine.")
        if self.backend.refit_fault != "stale weights":
            model = _fused(onnx.load(graph), self.backend.misfused)
            plan["model"] = model.SerializeToString().hex()
        (folder / "model.engine").write_text(json.dumps(plan))
        (folder / "timing.cache").write_bytes(earlier.cache.read_bytes())
        return Built()

    def build_engine(self, graph, source, settings, folder, timing_cache, recipe):
        backend = self.backend
        backend.note("builds", json.dumps({**settings, "replays": bool(timing_cache)}))
        suffer(backend.faults.get(str(len(backend.builds))))
        backend.spend(BUILD_S)
        is_sound = backend.misfuses_only_in_forms and not recipe.forms
        model = _fused(onnx.load(graph), () if is_sound else backend.misfused)
        for name, kind in _kinds(model).items() if backend.without_kernels else ():
            if name in backend.without_kernels and kind != "fp32":
                reason = f"Could not find any implementation for node {name} + (Unnamed Layer* 3)."
                raise BackendError(f"It could not build the engine: {reason * backend.names_nodes}")
        ranked = ALONE_MS.argsort(axis=1)
        survey = {
            f"layer {n}": tuple(Tactic(str(t), "here") for t in row) for n, row in enumerate(ranked)
        }
        wanted = {n: t for n, t in (recipe.tactics or {}).items() if n not in backend.stubborn}
        gains = [gain for knob, gain in backend.rewrite_gains.items() if settings.get(knob)]
        gains += [backend.form_gain] * bool(recipe.forms)
        plan = {
            "model": model.SerializeToString().hex(),
            "precision": "fp16",
            "handicap": _cost(model) * math.prod([*_route_gains(settings), *gains]),
            "tactics": [int(wanted.get(name, own[0]).id) for name, own in survey.items()],
            "profiles": to_json(
                with_buckets(profiles_of(source.request, settings), recipe.profiles)
            ),
            "settings": {name: settings.get(name) for name in ("precision", "workspace")},
        }
        (folder / "model.engine").write_text(json.dumps(plan))
        (folder / "timing.cache").write_text("{}")
        unheeded = tuple(name for name in recipe.tactics or () if name in backend.stubborn)
        return Built(BUILD_S, survey if recipe.tactics is not None else {}, unheeded)


def _fused(model, misfused):
    """A wrong fusion adds the node's result twice. An output, like any other reader, splits it."""
    graph, kinds = model.graph, _kinds(model) if misfused else {}
    for node in (each for each in graph.node if each.name in misfused):
        readers = [each for each in graph.node if node.output[0] in each.input]
        if kinds[node.name] == "fp16" and [each.op_type for each in readers] == ["Add"]:
            readers[0].op_type = "Sum"
            readers[0].input.append(node.output[0])
    return model


def _route_gains(settings):
    return [ROUTE_GAINS.get(word, 1.0) for word in spell_route(settings).split()]


def _cost(model):
    return float(np.mean([NODE_COSTS[kind] for kind in _kinds(model).values()]))


def _kinds(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    halves = {v.name for v in graph.value_info if v.type.tensor_type.elem_type == 10}
    quantized = {n.output[0] for n in graph.node if n.op_type == "DequantizeLinear"}

    def kind(node):
        if node.input[0] in quantized:
            return "int8 stem" if node.name.startswith("stem") else "int8"
        return "fp16" if node.input[0] in halves else "fp32"

    heavy = [node for node in graph.node if node.op_type in ("Concat", "Conv", "Gemm", "MatMul")]
    return {node.name or node.output[0]: kind(node) for node in heavy}


@lru_cache(maxsize=8)
def _evaluator(model):
    parsed = onnx.load_from_string(bytes.fromhex(model))
    # It has no DequantizeLinear older than opset 19.
    if any(node.op_type == "DequantizeLinear" for node in parsed.graph.node):
        parsed = onnx.version_converter.convert_version(parsed, 21)
    return ReferenceEvaluator(parsed)


@lru_cache(maxsize=256)
def _evaluated(model, pickled_inputs):
    """The evaluator is slow, and a search repeats most of its calls."""
    evaluator = _evaluator(model)
    with np.errstate(all="ignore"):
        outputs = evaluator.run(None, pickle.loads(pickled_inputs))
    return dict(zip(evaluator.output_names, outputs, strict=True))


class _Runtime(NoisyRuntime):
    def open(self, plan):
        if plan.settings["precision"] == "bf16":
            raise BackendError("It could not compile the engine's kernels.")
        return _Session(self, plan)


class _Session(NoisySession):
    def __init__(self, runtime, plan):
        super().__init__(runtime, plan)
        self.profiles = [from_json(dict[str, ShapeRange], p) for p in self.plan["profiles"]]

    def run(self, inputs):
        try:
            outputs = _evaluated(self.plan["model"], pickle.dumps(dict(inputs)))
        except IndexError as error:
            raise BackendError(f"It could not run the engine: {error}") from error
        broken = self.backend.broken_batch.get(self.plan["settings"]["precision"])
        factor = 2 if len(next(iter(inputs.values()))) == broken else 1
        if self.opened.buckets and self.has_graph:
            factor *= 1 + self.backend.kept_graphs_error
        return {name: factor * output for name, output in outputs.items()}

    def prepare(self, inputs, plainly=False):
        is_graph = self.has_graph and not plainly
        inputs = padded(inputs, Padder(self.opened.buckets).place(inputs), {})
        shapes = {name: array.shape for name, array in inputs.items()}
        profile = self.profiles[choose_profile(self.profiles, shapes)]
        # Kernels suit the optimum, and a range of shapes costs something by itself.
        batch = len(next(iter(inputs.values())))
        misfit = math.prod(
            (1 + 0.2 * abs(math.log(batch / r.opt[0]))) * (1 if r.min == r.max else 1.1)
            for r in profile.values()
        )
        kernels_ms = self.kernels_ms * math.sqrt(batch) * misfit
        self.level = (kernels_ms + (0 if is_graph else LAUNCH_MS)) * self.luck
        return is_graph

    def memory_bytes(self):
        scratch = 100 if self.plan["settings"]["workspace"] == "default" else 16
        return len(self.profiles) * scratch * MIB
