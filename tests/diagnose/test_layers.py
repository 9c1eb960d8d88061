import json

import numpy as np
import onnxruntime
import pytest

from tacticopt.backends.tensorrt.run.profiler import join_layers
from tacticopt.core.records.timing import Layer
from tacticopt.data.shapes.resolve import ShapeOptions, resolve_shapes
from tacticopt.data.synthetic import make_inputs
from tacticopt.diagnose.profile import Profile, attach_nodes, compare, layer_findings
from tacticopt.diagnose.subgraphs import SubgraphExtractor
from tacticopt.diagnose.subjects import header_bytes
from tacticopt.model.reading import read_model
from tests import cases


def described(name, reads, writes, **fields):
    tensors = {"Inputs": [{"Format/Datatype": reads}], "Outputs": [{"Format/Datatype": writes}]}
    return {"Name": name, **tensors, **fields}


def test_both_ways_in_which_tensorrt_describes_a_layer():
    half = "Channel major FP16 format where channel % 8 == 0"
    listed = [
        described(
            "a + b", "Row major linear FP32", half, TacticName="sm80_xmma", TacticValue="0x1"
        ),
        described(
            "c_myl0_1", "BFloat16", "Float", Metadata="[ONNX Layer: c[0]]\x1f[ONNX Layer: d]"
        ),
        described("e", "Float", "Float", TacticName="sm90_xmma_tf32f32"),
        "bare name",
    ]
    times = {"a + b": [1, 2, 9], "c_myl0_1": [1] * 6, "e": [3] * 3, "bare name": [0] * 3}
    assert join_layers(json.dumps({"Layers": listed}), times) == [
        Layer("a + b", 2, None, "fp16", "sm80_xmma"),
        Layer("c_myl0_1", 2, None, "bf16", None, ("c[0]", "d")),
        Layer("e", 3, None, "tf32", "sm90_xmma_tf32f32"),
        Layer("bare name", 0),
    ]


@pytest.mark.parametrize(
    ("layer", "nodes"),
    [
        (Layer("stem_node + active_node", 1), "stem active"),
        (Layer("PWN(PWN(active_node), features_node)", 1), "active features"),
        (Layer("{ForeignNode[huge_node...features_node]}", 1), "huge tamed features"),
        (Layer("node_of_huge", 1), "huge"),
        (Layer("x_myl0_0", 1, nodes=("x/low/cast", "stem_node")), "stem"),
        (Layer("features_nchwc", 1, kind="FusedMatMul"), "tamed features"),
        (Layer("Reformatting CopyNode for Input Tensor 0 to stem_node + active_node", 1), ""),
    ],
)
def test_layers_are_traced_to_their_nodes(model, layer, nodes):
    (attached,) = attach_nodes([layer], SubgraphExtractor(model("fp16_overflow")))
    assert attached.nodes == tuple(f"{name}_node" for name in nodes.split())


def test_one_heavy_layer_is_named_and_even_ones_are_not():
    even = [Layer(name, 1.0, nodes=(name,)) for name in "abcd"]
    assert not list(layer_findings(even))
    (finding,) = layer_findings([*even, Layer("big", 36.0, nodes=("conv9",))])
    assert "(nodes conv9) takes 90%" in finding.evidence


def test_engines_that_fuse_differently_are_compared_on_equal_ground():
    def engine(*layers):
        return Profile(
            "", 1, tuple(Layer(n, ms, None, p, None, tuple(n)) for n, ms, p in layers), ()
        )

    a = engine(("ab", 2, "fp16"), ("c", 1, "fp16"), ("d", 1, "fp16"))
    b = engine(("a", 1, "fp16"), ("bc", 1.5, "fp16"), ("d", 5, "fp32"))
    assert [(p.nodes, p.a_ms, p.b_ms, p.changes) for p in compare(a, b)] == [
        (("d",), 1, 5, ("precision",)),
        (("a", "b", "c"), 3, 2.5, ("fusion",)),
    ]


@pytest.mark.parametrize(
    ("name", "ends", "operators"),
    [
        ("fp16_overflow", ["active_node", "tamed_node"], ["Relu", "MatMul", "MatMul"]),
        ("external_data", ["hidden_node"], ["MatMul"]),
        ("if_branches", ["y_node"], ["If"]),
        ("token_ids", ["words_node", "scores_node"], ["Gather", "Add", "Transpose", "MatMul"]),
    ],
)
def test_an_excerpt_stands_alone_and_computes_what_the_model_did(
    model, tmp_path, name, ends, operators
):
    path = model(name)
    specs, extractor = read_model(path).inputs, SubgraphExtractor(path)
    inputs = make_inputs(specs, resolve_shapes(specs, ShapeOptions(cases.SHAPES.get(name)))[0])[0]
    chosen = [i for i in range(len(extractor.nodes)) if extractor.label(i) in ends]
    feeds, expected = extractor.extract(chosen, inputs, tmp_path / "excerpt.onnx")
    assert [
        node.op_type for node in SubgraphExtractor(tmp_path / "excerpt.onnx").nodes
    ] == operators
    outputs = onnxruntime.InferenceSession(str(tmp_path / "excerpt.onnx")).run(
        list(expected), feeds
    )
    for found, wanted in zip(outputs, expected.values(), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


HEADER = json.dumps({"task": "detect", "names": {"0": "pèrson"}}).encode()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (len(HEADER).to_bytes(4, "little") + HEADER + b"ftrt", 4 + len(HEADER)),
        (b"ftrt" + bytes(100), 0),
        ((8).to_bytes(4, "little") + b"\xff" * 100, 0),
        ((2).to_bytes(4, "little") + b"12ftrt", 0),
        (b"", 0),
    ],
)
def test_an_ultralytics_header_is_skipped_only_if_it_is_one(tmp_path, content, expected):
    (tmp_path / "yolo.engine").write_bytes(content)
    assert header_bytes(tmp_path / "yolo.engine") == expected
