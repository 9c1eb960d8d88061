"""A user's layer precisions, among the layers that a weakly typed TensorRT fuses."""

import re
from itertools import cycle

import pytest

from tacticopt.backends.tensorrt.run.runtime import TIMING_CACHE_FILE
from tacticopt.core.records.recipe import Recipe
from tests.networks import fusing_chain, pictures, residual_network, save

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_classic")]

NODES = [node.name for node in fusing_chain().graph.node]


@pytest.fixture(scope="module")
def timing_caches():
    """One cache after another, so that each kernel is timed only once."""
    return [b""]


@pytest.fixture
def precisions_under(built, timing_caches, tmp_path):
    """Builds an accurate engine, and returns the precisions of the kernels that run each node."""

    def build(proto, rules, precision="fp16", sets=None, tolerance=1e-2):
        path, settings = save(proto, tmp_path), {"precision": precision}
        _, accuracy, layers = built(
            path, settings, Recipe(), sets, timing_caches[-1], layer_precisions=rules
        )
        timing_caches.append((tmp_path / TIMING_CACHE_FILE).read_bytes())
        assert accuracy.worst.error < tolerance, accuracy
        kernels = [each for each in layers if not each.name.startswith("Reformat")]
        return {
            node.name: {
                each.precision.replace("tf32", "fp32")
                for each in kernels
                if re.search(rf"\b{node.name}\b", each.name)
            }
            for node in proto.graph.node
        }

    return build


@pytest.mark.parametrize(
    ("rules", "narrow", "wide"),
    [
        (["up0*=fp16", "middle0*=fp32"], "up0_node", "middle0_node"),
        (["down0*=fp16", "a1*=fp32"], "down0_node", "a1_node"),
        (["*=fp16", "stem*=fp32"], "up0_node", "stem_node"),
        (["*=fp16", "down0*=fp32"], "up0_node", "down0_node"),
    ],
    ids=str,
)
def test_layers_that_would_fuse_keep_their_own_precisions(precisions_under, rules, narrow, wide):
    found = precisions_under(residual_network(), rules)
    assert (found[narrow], found[wide]) == ({"fp16"}, {"fp32"})


# These two only lay data out, and may have no kernel.
@pytest.mark.parametrize("node", [each for each in NODES if each[:-5] not in ("joined", "flat")])
def test_a_lone_fp32_node_runs_so(precisions_under, node):
    assert precisions_under(fusing_chain(), [f"{node}=fp32"])[node] == {"fp32"}


@pytest.mark.parametrize("turns", ["16 32", "32 16", "16 - 32", "- 32 16", "32 16 -", "32 - 16"])
def test_no_fp32_node_runs_in_fp16_when_the_types_take_turns(precisions_under, turns):
    bits = dict(zip(NODES, cycle(turns.split())))
    found = precisions_under(fusing_chain(), [f"{n}=fp{b}" for n, b in bits.items() if b != "-"])
    assert set().union(*(found[node] for node in NODES if bits[node] == "32")) == {"fp32"}
    assert {"fp16"} in found.values()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("node", ["up0_node", "down0_node", "logits_node"])
def test_a_named_node_leaves_its_neighbours_in_int8(precisions_under, node, precision):
    rules = [f"{node}={precision}", "middle1_node=fp32"]
    sets = [{"image": pictures(4, seed)} for seed in range(4)]
    found = precisions_under(residual_network(), rules, "int8+fp16", sets, tolerance=0.03)
    assert found[node] == {precision}
    assert "int8" in found["up1_node"] & found["down1_node"]
