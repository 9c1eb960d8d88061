"""An operator that the real TensorRT-RTX lacks is refused by its node, before any candidate."""

import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.backends.tensorrt.builder import TensorRTBuilder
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


@pytest.fixture
def inspect(rtx, tmp_path):
    builder = TensorRTBuilder(rtx, None)
    return lambda case: builder.inspect(source_of(cases.write(case, tmp_path), builder, tmp_path))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (out_of_order, "'y_node', operator Mystery"),
        (in_a_function, "'y_node.*', operator Mystery"),
        (spellings.scanned_rows, "'y_node', operator Scan"),
        (cases.nonzero_output, "no kernel for node 'indices_node', operator NonZero"),
        (cases.nms_output, "no kernel for node 'selected_node', operator NonMaxSuppression"),
    ],
)
def test_it_is_refused_with_its_own_node(inspect, case, words):
    with pytest.raises(InputError, match=f"(?s){words}.*--plugin"):
        inspect(case)


def test_one_that_reads_no_data_is_left_to_the_builder(inspect):
    assert inspect(constant_nonzero) == []
