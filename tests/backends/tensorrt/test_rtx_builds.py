"""Real TensorRT-RTX, which parses and builds with no GPU."""

from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import pytest

from tacticopt import BackendError, InputError
from tacticopt.backends.preparation import (
    prepare_and_build,
    prepare_and_inspect,
    prepare_graph,
)
from tacticopt.backends.tensorrt.build import parsing
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.build.configure import Configurator
from tacticopt.backends.tensorrt.build.parsing import parse
from tacticopt.core.records.formats import engine_names
from tacticopt.core.records.recipe import Recipe
from tacticopt.core.records.request import Request
from tacticopt.quantization.calibration import Calibrator, Method
from tacticopt.rewrites.decompose import decompose
from tests import cases
from tests.backends.sources import source_of
from tests.gpu.reference import reference
from tests.networks import attention_block, residual_network, save, tokens
from tests.rewrites.operators import EVERY, NODES, one_node

# RTX lacks the operators of the first two, and asks the GPU about the third.
UNBUILDABLE = ("nonzero_output", "nms_output", "qdq_int8")


@pytest.fixture
def builder(rtx):
    return TensorRTBuilder(rtx, None)


@pytest.fixture
def build(builder, tmp_path):
    def run(source, **settings):
        prepare_and_build(builder, source, settings, tmp_path)
        return (tmp_path / "model.engine").read_bytes()

    return run


@pytest.mark.parametrize("name", [c.__name__ for c in cases.VALID if c.__name__ not in UNBUILDABLE])
def test_every_offered_precision_builds_an_engine_of_its_own(builder, build, model, tmp_path, name):
    source = source_of(model(name), builder, tmp_path)
    prepare_and_inspect(builder, source)
    precisions = builder.offer(source.model, source.request).knob("precision").values
    assert len({build(source, precision=precision) for precision in precisions}) == len(precisions)


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_merged_projections_are_offered_and_built(builder, build, model, tmp_path, precision):
    source = source_of(model("attention"), builder, tmp_path)
    values = builder.offer(source.model, source.request).knob("merge_projections").values
    assert len({build(source, precision=precision, merge_projections=v) for v in values}) == 2


def test_a_range_of_shapes_builds(builder, build, model, tmp_path):
    path = model("open_batch")
    plans = {
        build(source_of(path, builder, tmp_path, dims=[dim]), precision="fp16")
        for dim in ("batch=4", "batch=1:4:8")
    }
    assert len(plans) == 2


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_a_dimension_that_is_declared_as_0_is_dynamic(builder, build, tmp_path, precision):
    x, y = (cases.value(name, [0, 4]) for name in "xy")
    path = save(cases.model([cases.node("Relu", ["x"], "y")], [x], [y]), tmp_path)
    source = source_of(path, builder, tmp_path)
    assert source.request.shapes["x"].opt == (1, 4)
    prepare_and_inspect(builder, source)
    assert build(source, precision=precision)


def test_the_timing_knobs_are_left_out_because_they_change_nothing(builder, build, model, tmp_path):
    source = source_of(model("unnamed_dims"), builder, tmp_path)
    plain = build(source, precision="fp16")
    for name, value in (
        ("avg_timing_iterations", 8),
        ("optimization_level", 5),
        ("tiling", "full"),
    ):
        assert build(source, precision="fp16", **{name: value}) == plain
        with pytest.raises(InputError, match="does not time"):
            builder.offer(source.model, source.request).knob(name)


def test_settings_reach_the_real_configuration(rtx):
    config = rtx.trt.Builder(rtx.logger).create_builder_config()
    settings = {"precision": "fp32", "workspace": "64MiB", "aux_streams": 2}
    Configurator(rtx, config).apply({**settings, "target_architecture": "current"}, Request())
    assert not config.get_flag(rtx.trt.BuilderFlag.TF32)
    assert config.get_memory_pool_limit(rtx.trt.MemoryPoolType.WORKSPACE) == 64 << 20
    assert (config.max_aux_streams, config.get_compute_capability(0).name) == (2, "CURRENT")


def test_a_setting_that_tensorrt_ignores_is_caught(rtx):
    config = rtx.trt.Builder(rtx.logger).create_builder_config()
    with pytest.raises(BackendError, match="optimization_level = -1, and reads back 3"):
        Configurator(rtx, config).apply({"precision": "tf32", "optimization_level": -1}, Request())


def test_an_unknown_operator_is_refused_with_its_node(builder, model, tmp_path):
    with pytest.raises(InputError, match=r"(?s)'y_node', operator Mystery.*org\.example.*--plugin"):
        prepare_and_inspect(builder, source_of(model("unknown_operator"), builder, tmp_path))


def test_a_failed_build_gives_tensorrts_own_words(builder, build, model, tmp_path):
    with pytest.raises(BackendError, match="indices_node"):
        build(source_of(model("nonzero_output"), builder, tmp_path), precision="tf32")


def test_labels_are_true_to_the_model(builder, model, tmp_path):
    def precisions(name):
        source = source_of(model(name), builder, tmp_path)
        return builder.offer(source.model, source.request).knob("precision").values

    assert precisions("plain") == ("fp16", "bf16", "tf32")
    assert precisions("already_fp16") == ("fp16",)
    assert precisions("qdq_int8") == ("int8",)
    (notice,) = prepare_and_inspect(builder, source_of(model("float64_io"), builder, tmp_path))
    assert "float32" in notice


def test_a_plugin_that_does_not_load_is_named(rtx, tmp_path):
    (tmp_path / "plugin.so").write_text("not a library")
    with pytest.raises(InputError, match=r"plugin\.so"):
        rtx.load_plugins([str(tmp_path / "plugin.so")])


def test_every_layout_of_profiles_builds(builder, build, model, tmp_path):
    source = source_of(model("open_batch"), builder, tmp_path, serve=["batch=1@3", "batch=8"])
    values = builder.offer(source.model, source.request).knob("profiles").values
    assert len({build(source, precision="fp16", profiles=v) for v in values}) == len(values) > 3


def test_nodes_kept_in_fp32_and_a_folded_stem_build(builder, tmp_path):
    source = source_of(save(residual_network(), tmp_path), builder, tmp_path)
    plans = set()
    for fold, kept in ((False, ()), (True, ()), (True, ("stem_node", "sum0_node"))):
        settings = {"precision": "fp16", "fold_stem": fold}
        prepare_and_build(builder, source, settings, tmp_path, recipe=Recipe(kept))
        plans.add((tmp_path / "model.engine").read_bytes())
    assert len(plans) == 3


def test_an_activation_that_the_parser_refuses_in_bf16_stays_fp32(builder, build, tmp_path):
    network = residual_network()
    for node in network.graph.node:
        node.op_type = "HardSwish" if node.op_type == "Relu" else node.op_type
    source = source_of(save(network, tmp_path), builder, tmp_path)
    assert build(source, precision="bf16") != build(source, precision="tf32")


def test_a_model_quantized_for_a_processor_is_told_to_come_as_floats(builder, tmp_path):
    nodes = [onnx.helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"])]
    nodes += [cases.node("DequantizeLinear", ["q", "scale", "zero"], "y")]
    proto = cases.model(nodes, [cases.value("x", [2, 4])], [cases.value("y", [2, 4])])
    with pytest.raises(InputError, match="Give the float model"):
        prepare_and_inspect(builder, source_of(save(proto, tmp_path), builder, tmp_path))


@pytest.mark.parametrize("name", ["Gemm", "grouped heads", "past", "Swish"])
def test_an_operator_without_a_kernel_is_decomposed(builder, build, tmp_path, name):
    source = source_of(save(one_node(*NODES[name]), tmp_path), builder, tmp_path)
    prepare_and_inspect(builder, source)
    assert len({build(source, precision=each) for each in ("tf32", "fp16", "bf16")}) == 3


@pytest.mark.parametrize("name", ["rotary", "RMS", "layer", "Gelu"])
def test_what_an_older_parser_gets_instead_builds(builder, build, tmp_path, name):
    decompose(save(one_node(*NODES[name]), tmp_path), path := tmp_path / "spelled.onnx", EVERY)
    source = source_of(path, builder, tmp_path)
    assert build(source, precision="fp16") != build(source, precision="tf32")


def test_a_scan_and_layers_without_bf16_kernels_cost_no_precision(builder, build, tmp_path):
    proto = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        main (float[1,4,4,4] x, float[2] start, float[3,2] rows)
            => (float[1,4,8,8] y, float[2] total, float[3,2] sums) {
            a = Conv(x, w)
            b = Mish(a)
            y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(b, w_up)
            total, sums = Scan(start, rows) <num_scan_inputs=1,
                body = step (float[2] s, float[2] r) => (float[2] t, float[2] u) {
                    t = Add(s, r)
                    u = Identity(t)
                }>
        }""")
    kernels = {"w": (4, 4, 1, 1), "w_up": (4, 4, 4, 4)}
    proto.graph.initializer.extend(cases.constant(n, np.ones(s)) for n, s in kernels.items())
    source = source_of(save(proto, tmp_path), builder, tmp_path)
    assert len({build(source, precision=each) for each in ("tf32", "fp16", "bf16")}) == 3


def test_an_input_that_is_also_an_output_gets_its_range_of_shapes(builder, build, tmp_path):
    x, y = (cases.value(name, ["batch", 4]) for name in "xy")
    path = save(cases.model([cases.node("Relu", ["x"], "y")], [x], [y, x]), tmp_path)
    sources = (source_of(path, builder, tmp_path, dims=[f"batch=1:2:{n}"]) for n in (4, 8))
    assert len({build(source, precision="fp16") for source in sources}) == 2


def test_a_plan_tells_the_names_of_an_input_that_is_an_output(
    builder, build, tmp_path, monkeypatch
):
    state, y = (cases.value(name, [2, 4]) for name in ("state", "y"))
    path = save(cases.model([cases.node("Relu", ["state"], "y")], [state], [y, state]), tmp_path)
    source, plan = source_of(path, builder, tmp_path), tmp_path / "model.engine"
    assert b"__state" not in build(source, precision="fp16")
    assert engine_names(source.model, plan) == {"state": ("state", "state__passthrough")}
    monkeypatch.setattr(parsing, "echoed", lambda model: [])
    build(source, precision="fp16")
    assert engine_names(source.model, plan) == {"state": ("__state", "state")}


@pytest.mark.parametrize("knobs", [{}, {"quantize_attention": True}])
def test_every_int8_form_parses_with_its_types(rtx, builder, tmp_path, knobs):
    """RTX builds 8 bits only with a GPU."""
    path = save(attention_block(), tmp_path)
    smoothed = Calibrator(path, [{"x": tokens(4)}]).calibration(Method(alpha=0.5))
    source = source_of(path, builder, tmp_path)
    source = replace(source, calibration=smoothed.write(tmp_path / "calibration.json"))
    graph = prepare_graph(builder, source, {"precision": "int8+fp16", **knobs})
    network = parse(rtx, builder._new_builder(()), graph, source)
    layers = list(map(network.get_layer, range(network.num_layers)))
    results = [each.get_output(0) for each in layers if each.type == rtx.trt.LayerType.DEQUANTIZE]
    # Four weights and two activations, and then attention's four operands.
    assert [each.dtype for each in results] == [rtx.trt.float32] * (10 if knobs else 6)


@pytest.mark.parametrize(("operator", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_a_recurrent_layer_behind_a_linear_one_builds_in_fp16(
    builder, build, tmp_path, operator, gates
):
    shapes = {"a": (32, 32), "b": (32,), "w": (1, 16 * gates, 32), "r": (1, 16 * gates, 16)}
    shapes["state"] = (1, 4, 16)
    nodes = [
        cases.node("MatMul", ["x", "a"], "product"),
        cases.node("Add", ["product", "b"], "sum"),
        cases.node("Relu", ["sum"], "steps"),
        cases.node(operator, ["steps", "w", "r", "", "", "state"], "y", hidden_size=16),
    ]
    weights = [cases.constant(name, np.full(shape, 0.01, "f")) for name, shape in shapes.items()]
    ends = [cases.value("x", [5, 4, 32])], [cases.value("y", [5, 1, 4, 16])]
    source = source_of(save(cases.model(nodes, *ends, weights), tmp_path), builder, tmp_path)
    assert build(source, precision="fp16") != build(source, precision="tf32")


@pytest.mark.parametrize("further", [[], ["", "lengths"]], ids=["no state", "lengths"])
def test_a_recurrent_layer_that_fp16_would_break_stays_fp32(builder, build, tmp_path, further):
    operator, rows = ("LSTM", 64) if further else ("GRU", 48)
    weights = [cases.constant(name, np.full((1, rows, 16), 0.01)) for name in "wr"]
    weights += [cases.constant("lengths", [5, 4, 3, 2], np.int32)] * bool(further)
    nodes = [cases.node(operator, ["x", "w", "r", *further], "y", hidden_size=16)]
    ends = [cases.value("x", [5, 4, 16])], [cases.value("y", [5, 1, 4, 16])]
    source = source_of(save(cases.model(nodes, *ends, weights), tmp_path), builder, tmp_path)
    assert build(source, precision="fp16")


@pytest.mark.parametrize("has_loop", [True, False])
def test_two_elus_beside_a_loop_are_decomposed_and_build(builder, build, tmp_path, has_loop):
    rng = np.random.default_rng(0)
    first = cases.node("LSTM", ["x", "w", "r"], "steps", hidden_size=16)
    nodes = [first if has_loop else cases.node("Unsqueeze", ["x", "axis"], "steps")]
    nodes += [cases.node("Elu", ["steps"], "once", alpha=0.5), cases.node("Elu", ["once"], "y")]
    weights = [cases.weight(rng, name, (1, 64, 16)) for name in "wr"]
    ends = [cases.value("x", [5, 2, 16])], [cases.value("y", [5, 1, 2, 16])]
    given = weights if has_loop else [cases.constant("axis", [1], np.int64)]
    source = source_of(save(cases.model(nodes, *ends, given), tmp_path), builder, tmp_path)
    assert build(source, precision="tf32")
    graph = prepare_graph(builder, source, {"precision": "tf32"})
    assert ("Elu" in {node.op_type for node in onnx.load(graph).graph.node}) != has_loop
    x = {"x": 3 * rng.standard_normal((5, 2, 16), "f")}
    found, expected = (reference(path, x)["y"] for path in (graph, source.path))
    np.testing.assert_allclose(found, expected, atol=1e-6)
