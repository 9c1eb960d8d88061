"""Each layer's least time, by the GPU's arithmetic and memory."""

import numpy as np
import pytest

from tacticopt.backends.layer_costs import with_costs
from tacticopt.core.records.request import Target
from tacticopt.core.records.timing import Layer
from tacticopt.gpu.limits import Limits
from tacticopt.rewrites.forms.applying import timed_graph
from tests import cases
from tests.networks import save

H100 = Target("tensorrt", "10.0", "H100", 132, "Linux", "x86_64", "9.0")
CLOCKS = {"max_clock_mhz": 1830, "max_memory_clock_mhz": 2619, "memory_bus_bits": 5120}
# 4 x 32 x 8 x 8 outputs, each of 16 x 3 x 3 products.
MULTIPLICATIONS, WEIGHTS = 8192 * 144, 32 * 144


@pytest.fixture
def graph(tmp_path):
    weight = cases.weight(np.random.default_rng(0), "w", (32, 16, 3, 3))
    nodes = [cases.node("Conv", ["x", "w"], "conv"), cases.node("Relu", ["conv"], "relu")]
    ends = [cases.value("x", [4, 16, 10, 10])], [cases.value("relu", [4, 32, 8, 8])]
    return timed_graph(save(cases.model(nodes, *ends, [weight]), tmp_path), {})


def test_an_h100s_limits_are_those_of_its_data_sheet():
    limits = Limits.of(H100, CLOCKS)
    # 989 TFLOPS in FP16, at two operations a multiplication, and 3.35 TB/s.
    assert 2e3 * limits.multiplications == pytest.approx(989e12, rel=0.01)
    assert 1e3 * limits.memory_bytes == pytest.approx(3.35e12, rel=0.01)


@pytest.mark.parametrize("unknown", CLOCKS)
def test_a_gpu_that_does_not_tell_its_clocks_has_no_limits(unknown):
    assert Limits.of(H100, CLOCKS | {unknown: None}) is None


@pytest.mark.parametrize(
    ("limits", "precision", "floor_ms"),
    [
        (Limits(MULTIPLICATIONS, 1e12), "fp16", 1.0),
        (Limits(MULTIPLICATIONS, 1e12), "tf32", 2.0),
        (Limits(MULTIPLICATIONS, 1e12), "int8", 0.5),
        (Limits(1e12, 2 * WEIGHTS + 1000), "fp16", 1.0),
    ],
)
def test_the_tighter_limit_counts(graph, limits, precision, floor_ms):
    layer = Layer("conv_node + relu_node", 4.0, precision=precision, tensor_bytes=1000)
    (costed,) = with_costs([layer], graph, limits, {})
    assert (costed.floor_ms, costed.share_of_limit) == pytest.approx((floor_ms, floor_ms / 4))


def test_of_the_layers_that_a_form_makes_only_the_slowest_has_the_nodes_work(graph):
    layers = [
        Layer(name, ms, precision="fp16", nodes=("conv_node",)) for name, ms in [("a", 1), ("b", 2)]
    ]
    costed = with_costs(layers, graph, Limits(MULTIPLICATIONS, 1e12), {"conv_node": "windows:4"})
    assert [(each.floor_ms, each.form) for each in costed] == [
        (None, "windows:4"),
        (1, "windows:4"),
    ]
