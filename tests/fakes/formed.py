"""The layered back end, on which a convolution's time depends on how it is written."""

from dataclasses import dataclass, replace

import onnx

from tacticopt import BackendError
from tacticopt.backends.tensorrt import knobs
from tacticopt.core.records.timing import Layer
from tests.fakes import layered
from tests.fakes.noisy import suffer

USUAL_MS = 0.01
# By the input channels of a group, for a convolution that has groups.
GROUPED_MS = {4: 0.1, 8: 0.012, 32: 0.02}


@dataclass(frozen=True)
class FormedBackend(layered.LayeredBackend):
    # What goes wrong with groups of 32 channels: in every engine, or only in a whole model's.
    fault_at_32: str | None = None
    spares_cutouts: bool = False

    def runtime(self):
        super().runtime()
        return _Runtime(self)

    def builder(self, runtime):
        return _Builder(self)

    @property
    def cutouts(self):
        return self.lines("cutouts")

    def has_fault(self, model, fault):
        is_spared = self.spares_cutouts and model.graph.name == "layer"
        return self.fault_at_32 == fault and 32 in _widths(model).values() and not is_spared


class _Builder(layered._Builder):
    def offer(self, model, request):
        offer = super().offer(model, request)
        return replace(offer, knobs=(*offer.knobs, knobs.LAYER_FORMS))

    def build_engine(self, graph, source, settings, folder, timing_cache, recipe):
        if (model := onnx.load(graph)).graph.name == "layer":
            self.backend.note("cutouts", recipe.forms.get("layer", "as written"))
        if self.backend.has_fault(model, "refusal"):
            suffer("refusal")
        if self.backend.has_fault(model, "full"):
            raise BackendError("CUDA reports CUDA_ERROR_OUT_OF_MEMORY.")
        return super().build_engine(graph, source, settings, folder, timing_cache, recipe)


class _Runtime(layered._Runtime):
    def open(self, plan):
        return _Session(self, plan)

    def environment(self):
        return {"max_clock_mhz": 1000, "max_memory_clock_mhz": 1000, "memory_bus_bits": 64}


class _Session(layered._Session):
    def __init__(self, runtime, plan):
        super().__init__(runtime, plan)
        self.model = onnx.load_from_string(bytes.fromhex(self.plan["model"]))
        self.kernels_ms = self.plan["handicap"] * sum(layer.ms for layer in self.layers(1))

    def run(self, inputs):
        factor = 2 if self.backend.has_fault(self.model, "wrong") else 1
        return {name: factor * output for name, output in super().run(inputs).items()}

    def layers(self, launches):
        return [
            Layer(f"{name} + relu", GROUPED_MS.get(width, USUAL_MS), precision="fp16")
            for name, width in _widths(self.model).items()
        ]


def _widths(model):
    """For each convolution, the input channels of a group, or None if it has just one."""
    weights = {each.name: each.dims for each in model.graph.initializer}
    return {
        node.name: weights[node.input[1]][1] if groups > 1 else None
        for node in model.graph.node
        if node.op_type == "Conv"
        for groups in [next((each.i for each in node.attribute if each.name == "group"), 1)]
    }
