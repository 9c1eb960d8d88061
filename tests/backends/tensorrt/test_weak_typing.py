"""What TensorRT 8.5 to 10 are given, on the layers that RTX's parser makes of it."""

import copy
from types import SimpleNamespace

import onnx
import pytest

from tacticopt.backends.preparation import prepare_and_build, prepare_and_inspect, prepare_graph
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.build.configure import Configurator
from tacticopt.backends.tensorrt.build.layer_precisions import constrain_types
from tests.backends.sources import source_of
from tests.networks import save
from tests.rewrites.lowered import ANGLES, EXTREME, MASKS, SCORES, network


@pytest.fixture
def weak(rtx):
    library = copy.copy(rtx)
    library.strongly_typed = False
    return TensorRTBuilder(library, None)


class Layer:
    """Takes the constraints that a strongly typed layer would refuse."""

    def __init__(self, real, constrained):
        self._real = real
        self.set_output_type = lambda index, _: constrained.add(real.get_output(index).name)

    def __getattr__(self, name):
        return getattr(self._real, name)


def constrained_tensors(rtx, path):
    builder = rtx.trt.Builder(rtx.logger)
    real, found = rtx.create_network(builder), set()
    parser = rtx.trt.OnnxParser(real, rtx.logger)
    assert parser.parse_from_file(str(path))
    layers = [Layer(real.get_layer(index), found) for index in range(real.num_layers)]
    stand_in = SimpleNamespace(
        num_inputs=real.num_inputs,
        get_input=real.get_input,
        num_layers=len(layers),
        get_layer=layers.__getitem__,
    )
    flags = SimpleNamespace(PREFER_PRECISION_CONSTRAINTS="prefer")
    trt = SimpleNamespace(DataType=rtx.trt.DataType, BuilderFlag=flags)
    constrain_types(trt, stand_in, SimpleNamespace(set_flag=found.add), path, ())
    return found


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        (EXTREME["factor"], {"a", "b", "m"}),
        (f"{ANGLES['MatMul']}; s = Sin(a); m = Mul(h, s)", {"f", "c", "a", "s"}),
        (f"{SCORES} {MASKS['product']}; m = Softmax(a)", {"k", "k/clamped"}),
    ],
    ids=["constant", "angle", "mask"],
)
def test_guarded_nodes_become_layer_precisions(rtx, weak, tmp_path, body, wanted):
    source = source_of(save(network(body), tmp_path), weak, tmp_path)
    path = prepare_graph(weak, source, {"precision": "fp16", "workspace": "64MiB"})
    found = constrained_tensors(rtx, path)
    assert "prefer" in found
    assert found & {node.output[0] for node in onnx.load(path).graph.node} == wanted


def test_the_expert_keeps_the_plain_flag_and_its_build_names_the_nodes(
    rtx, weak, tmp_path, monkeypatch
):
    source = source_of(save(network(EXTREME["factor"]), tmp_path), weak, tmp_path)
    knobs = weak.offer(source.model, source.request).knobs
    expert = {knob.name: knob.expert for knob in knobs if knob.expert is not None}
    assert prepare_graph(weak, source, expert) == source.path
    # RTX has no FP16 flag to set.
    monkeypatch.setattr(Configurator, "apply", lambda *_: None)
    monkeypatch.setattr(weak._library, "create_network", rtx.create_network)
    assert prepare_and_build(weak, source, expert, tmp_path).unguarded == ("a", "b", "m")


def test_a_model_that_needs_no_guard_is_given_as_it_is(weak, model, tmp_path):
    source = source_of(model("plain"), weak, tmp_path)
    assert prepare_graph(weak, source, {"precision": "fp16", "workspace": "64MiB"}) == source.path
    assert not prepare_and_inspect(weak, source)


@pytest.mark.parametrize(("release", "lacks"), [((8, 5), True), ((8, 6), False)])
def test_only_the_oldest_parser_lacks_layer_normalization(rtx, release, lacks):
    library = copy.copy(rtx)
    library.is_rtx, library.release = False, release
    assert ("LayerNormalization" in library.unparsed_operators) is lacks
