"""Ordinary models as different exporters spell them. Each docstring gives the right behaviour."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tacticopt.core.records.build_input import BuildInput
from tacticopt.data.shapes.resolve import ShapeOptions
from tacticopt.request.resolve import Options, resolve
from tacticopt.rewrites.applying import describe_model
from tests import cases
from tests.cases import BOOL, FLOAT, INT64, constant, dense, model, node, value, weight

# Dynamic dimensions.


def _any_size(rng, free):
    result = cases.convolution(rng, free)
    result.graph.output[0].type.tensor_type.ClearField("shape")
    return result


def minus_one_dims(rng):
    """A size of -1 is an open one."""
    return _any_size(rng, -1)


# Weights.


def weights_as_inputs(rng):
    """IR 3 and opset 7 list the weights among the inputs, where nobody feeds them."""
    result = dense(rng)
    result.graph.input.append(value("w", [16, 16]))
    result.ir_version, result.opset_import[0].version = 3, 7
    return result


def weights_in_nodes(rng):
    """Constant nodes hold weights too: as a tensor, as a list, and outside raw_data."""
    listed = helper.make_tensor("", FLOAT, [16, 16], rng.normal(0, 0.25, 256).tolist())
    return model(
        [
            node("Constant", [], "w", value=listed),
            node("Constant", [], "b", value_floats=rng.normal(size=16).tolist()),
            node("Constant", [], "target", value_ints=[8, 8]),
            node("MatMul", ["x", "w"], "hidden"),
            node("Add", ["hidden", "b"], "sum"),
            node("Reshape", ["sum", "target"], "y"),
        ],
        [value("x", [4, 16])],
        [value("y", [8, 8])],
    )


def weights_in_a_subfolder(rng):
    """One file a tensor, with no offset and no length, below the model's folder."""
    return dense(rng)


def linked_weights(rng):
    """As a model cache keeps them: the model and its weights are links to files called by hash."""
    return dense(rng)


def _lookup(rng, nodes, table, ids="ids"):
    return model(
        [*nodes, node("Gather", ["table", ids], "rows"), node("MatMul", ["rows", "w"], "y")],
        [value("ids", [4, 32], INT64)],
        [value("y", [4, 32, 16])],
        [*table, weight(rng, "w", (16, 16))],
    )


def table_in_halves(rng):
    """Ids span a table that is stored in FP16 and cast."""
    stored = weight(rng, "stored", (40, 16), dtype=np.float16)
    return _lookup(rng, [node("Cast", ["stored"], "table", to=FLOAT)], [stored])


def tied_table(rng):
    """Ids span a table that is another layer's weight, transposed."""
    return _lookup(rng, [node("Transpose", ["head"], "table")], [weight(rng, "head", (16, 40))])


def offset_ids(rng):
    """Positions that the model shifts by 2, as BART does, stay inside their table."""
    stored = [weight(rng, "table", (42, 16)), constant("two", 2, np.int64)]
    return _lookup(rng, [node("Add", ["ids", "two"], "shifted")], stored, "shifted")


# Masks.


def _attending(rng, nodes, mask, stored=()):
    return model(
        [
            node("MatMul", ["x", "w"], "scores"),
            *nodes,
            node("Softmax", ["masked"], "attention", axis=-1),
            node("MatMul", ["attention", "x"], "y"),
        ],
        [value("x", [2, 8, 16]), mask],
        [value("y", [2, 8, 16])],
        [weight(rng, "w", (16, 8)), *stored],
    )


def padding_mask(rng):
    """True means 'ignore' and fills with -inf, so a made-up mask must leave something false."""
    nodes = [node("Where", ["src_key_padding_mask", "never", "scores"], "masked")]
    mask = value("src_key_padding_mask", [2, 1, 8], BOOL)
    return _attending(rng, nodes, mask, [constant("never", -np.inf)])


def additive_mask(rng):
    """A float mask that is added to the scores."""
    nodes = [node("Add", ["scores", "attention_mask"], "masked")]
    return _attending(rng, nodes, value("attention_mask", [2, 1, 8]))


# Control flow.


def _body(nodes, inputs, outputs):
    return helper.make_graph(nodes, "body", inputs, outputs)


def counted_loop(rng):
    """The body reads an outer weight, and carries its state in FP32."""
    body = _body(
        [
            node("MatMul", ["state", "w"], "product"),
            node("Tanh", ["product"], "next"),
            node("Identity", ["go"], "go_on"),
        ],
        [value("turn", [], INT64), value("go", [], BOOL), value("state", [4, 16])],
        [value("go_on", [], BOOL), value("next", [4, 16])],
    )
    return model(
        [node("Loop", ["turns", "always", "x"], "y", body=body)],
        [value("x", [4, 16])],
        [value("y", [4, 16])],
        [weight(rng, "w", (16, 16)), constant("turns", 3, np.int64), constant("always", 1, bool)],
    )


def elementwise_loop(rng):
    """TensorRT 8 builds this loop without cuBLAS."""
    result = counted_loop(rng)
    body = result.graph.node[0].attribute[0].g
    body.node[0].CopyFrom(node("Mul", ["state", "w"], "product"))
    result.graph.initializer[0].CopyFrom(weight(rng, "w", (4, 16), std=1.0))
    return result


def scanned_rows(rng):
    """A Scan stacks what its body gives for each row."""
    body = _body(
        [node("MatMul", ["row", "w"], "product"), node("Tanh", ["product"], "out")],
        [value("row", [4, 16])],
        [value("out", [4, 16])],
    )
    return model(
        [node("Scan", ["x"], "y", body=body, num_scan_inputs=1)],
        [value("x", [3, 4, 16])],
        [value("y", [3, 4, 16])],
        [weight(rng, "w", (16, 16))],
    )


def local_functions(rng):
    """Modules exported as functions: their tables are found and their products lowered."""
    inner = _lookup(rng, [], [weight(rng, "table", (40, 16))])
    names = ["ids", "table", "w"]
    function = helper.make_function(
        "modules", "Embed", names, ["y"], inner.graph.node, inner.opset_import
    )
    del inner.graph.node[:]
    inner.graph.node.append(node("Embed", names, "y", domain="modules"))
    inner.functions.append(function)
    inner.opset_import.append(helper.make_opsetid("modules", 1))
    return inner


def unsorted_nodes(rng):
    """Graph editors append nodes out of order, which TensorRT and ONNX Runtime both accept."""
    result = dense(rng)
    result.graph.node.reverse()
    return result


# Shape arithmetic, and the graph's edges.


def float_shape_arithmetic(rng):
    """A size of 4099, halved in floats, would be rounded in FP16."""
    return model(
        [
            node("MatMul", ["x", "w"], "hidden"),
            node("Shape", ["hidden"], "rows", end=1),
            node("Cast", ["rows"], "real", to=FLOAT),
            node("Mul", ["real", "half"], "halved"),
            node("Floor", ["halved"], "floored"),
            node("Cast", ["floored"], "end", to=INT64),
            node("Slice", ["hidden", "start", "end", "start"], "y"),
        ],
        [value("x", ["rows", 16])],
        [value("y", ["fewer", 16])],
        [weight(rng, "w", (16, 16)), constant("half", 0.5), constant("start", [0], np.int64)],
    )


def computed_size_input(rng):
    """The values of `count` decide a shape, though by way of more than moves and sums."""
    return model(
        [
            node("MatMul", ["x", "w"], "hidden"),
            node("Abs", ["count"], "positive"),
            node("ReduceMax", ["positive"], "end"),
            node("Slice", ["hidden", "start", "end", "start"], "y"),
        ],
        [value("x", [4, 16]), value("count", [1], INT64)],
        [value("y", ["rows", 16])],
        [weight(rng, "w", (16, 16)), constant("start", [0], np.int64)],
    )


def unused_input(rng):
    """An input that nothing reads is still accepted."""
    result = dense(rng)
    result.graph.input.append(value("token_type_ids", [4, 16], INT64))
    return result


def spelled_out_domain(rng):
    """'ai.onnx' is the default domain."""
    result = dense(rng)
    result.opset_import[0].domain = "ai.onnx"
    return result


def recent_opset(rng):
    """What torch's newer exporter writes by default."""
    result = dense(rng)
    result.ir_version, result.opset_import[0].version = 10, 20
    return result


def newest_versions(rng):
    """What the onnx package writes by default, often before ONNX Runtime reads it."""
    result = dense(rng)
    result.ir_version = onnx.IR_VERSION + 1
    result.opset_import[0].version = onnx.defs.onnx_opset_version()
    return result


def newest_versions_linked(rng):
    """The same from a model cache."""
    return newest_versions(rng)


def opset_6(rng):
    """Early exports broadcast by attribute, in operators that ONNX Runtime has dropped."""
    stored = [weight(rng, "w", (16, 16)), weight(rng, "b", (16,))]
    return model(
        [node("Gemm", ["x", "w", "b"], "hidden", broadcast=1), node("Tanh", ["hidden"], "y")],
        [value("x", [4, 16]), value("w", [16, 16]), value("b", [16])],
        [value("y", [4, 16])],
        stored,
        opset=6,
        ir_version=3,
    )


ALL = [
    case
    for name, case in list(globals().items())
    if getattr(case, "__module__", None) == __name__ and not name.startswith("_")
]
# What a user must add for a case to be searched.
OPTIONS = {
    "minus_one_dims": {"shapes": "x:2x3x16x24"},
    "float_shape_arithmetic": {"shapes": "x:4099x16"},
    "computed_size_input": {"shapes": "count:3"},
}
# Its parser takes no Scan without a state.
NOT_ON_TENSORRT = {"scanned_rows"}


def write(case, folder):
    """As `cases.write`, with the weights laid out as the case says."""
    path = cases.write(case, folder)
    is_linked = case in (linked_weights, newest_versions_linked)
    if not is_linked and case is not weights_in_a_subfolder:
        return path
    proto = case(np.random.default_rng(0))
    (tensor,) = proto.graph.initializer
    location = "linked.onnx_data" if is_linked else "weights/w"
    files = {folder / location: tensor.raw_data}
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    files[path] = proto.SerializeToString()
    for number, (file, content) in enumerate(files.items()):
        file.unlink(missing_ok=True)
        file.parent.mkdir(exist_ok=True)
        if is_linked:
            (blob := folder.parent / "blobs" / f"{number:040}").parent.mkdir(exist_ok=True)
            file.symlink_to(blob)
        file.write_bytes(content)
    return path


def source_of(case, builder, folder, **options):
    """What a search would build the case from."""
    (folder / "models").mkdir(exist_ok=True)
    path = write(case, folder / "models")
    info, shapes = describe_model(path), ShapeOptions(**OPTIONS.get(case.__name__, {}))
    return BuildInput(
        path, info, resolve(Options(shapes, **options), info, builder).request, (), folder
    )
