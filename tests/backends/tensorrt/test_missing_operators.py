"""An operator that the real TensorRT-RTX lacks is refused by its node, before any candidate."""

import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.backends.preparation import prepare_and_build, prepare_and_inspect
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tests import cases, spellings
from tests.backends.sources import source_of
from tests.cases import FLOAT, constant, node, value


def out_of_order(rng):
    result = cases.unknown_operator(rng)
    result.graph.node.reverse()
    return result


def in_a_function(rng):
    result = spellings.local_functions(rng)
    result.functions[0].node[1].op_type = "Mystery"
    return result


def constant_nonzero(rng):
    """How old PyTorch exports spell `arange`."""
    nodes = [
        node("NonZero", ["ones"], "range"),
        node("Cast", ["range"], "positions", to=FLOAT),
        node("Add", ["x", "positions"], "y"),
    ]
    ones = constant("ones", np.ones(4))
    return cases.model(nodes, [value("x", [1, 4])], [value("y", [1, 4])], [ones])


def nonzero_of_a_shape(rng):
    result = constant_nonzero(rng)
    result.graph.node.insert(0, node("Shape", ["x"], "size"))
    result.graph.node.insert(1, node("ConstantOfShape", ["size"], "ones", value=constant("", [1])))
    del result.graph.initializer[:]
    return result


def unread_nonzero(rng):
    result = cases.dense(rng)
    result.graph.node.append(node("NonZero", ["x"], "unread"))
    return result


@pytest.fixture
def inspect(rtx, tmp_path):
    builder = TensorRTBuilder(rtx, None)
    return lambda case: prepare_and_inspect(
        builder, source_of(cases.write(case, tmp_path), builder, tmp_path)
    )


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (out_of_order, "'y_node', operator Mystery.*--plugin"),
        (in_a_function, "'y_node.*', operator Mystery.*--plugin"),
        (spellings.scanned_rows, "'y_node', operator Scan.*--plugin"),
        (cases.nonzero_output, "no kernel for node 'indices_node', operator NonZero.*--backend"),
        (cases.nms_output, "no kernel for node 'selected_node', operator NonMax.*--backend"),
    ],
)
def test_it_is_refused_with_its_own_node(inspect, case, words):
    with pytest.raises(InputError, match=f"(?s){words}"):
        inspect(case)


@pytest.mark.parametrize("case", [constant_nonzero, nonzero_of_a_shape, unread_nonzero])
def test_one_that_reads_no_data_or_that_no_output_needs_builds(case, rtx, tmp_path):
    builder = TensorRTBuilder(rtx, None)
    source = source_of(cases.write(case, tmp_path), builder, tmp_path)
    assert prepare_and_inspect(builder, source) == []
    prepare_and_build(builder, source, {"precision": "tf32"}, tmp_path)
    assert (tmp_path / "model.engine").stat().st_size


def test_rtx_refuses_a_plugin_and_advises_none(rtx, inspect, tmp_path):
    with pytest.raises(InputError, match=r"takes no plugins, so one needs --backend tensorrt"):
        inspect(cases.unknown_operator)
    (plugin := tmp_path / "libops.so").touch()
    path, builder = cases.write(cases.unknown_operator, tmp_path), TensorRTBuilder(rtx, None)
    with pytest.raises(InputError, match="takes no plugins") as raised:
        source_of(path, builder, tmp_path, plugins=[plugin])
    assert raised.value.cure.startswith("Use --backend tensorrt")
