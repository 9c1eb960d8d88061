"""One node without a kernel must not cost a model its precision."""

import pytest

from tacticopt.tuning.strategy.stages.precision_fallback import _named_in
from tests.networks import fragile_chain, pictures, residual_network, save


def probes(record):
    return [trial for trial in record.trials if trial.origin == "mixed"]


@pytest.mark.parametrize(("names_nodes", "most_probes"), [(True, 1), (False, 6)])
def test_the_node_is_found_by_name_or_by_bisection(
    search, layered, tmp_path, names_nodes, most_probes
):
    backend = layered(without_kernels=("t3_node",), names_nodes=names_nodes)
    result = search(backend, trials=16, path=save(fragile_chain(8, None), tmp_path))
    assert result.settings["precision"] == "fp16"
    assert result.record.winner.recipe.fp32_nodes == ("t3_node",)
    assert len(probes(result.record)) <= most_probes


def test_a_repaired_build_is_then_made_accurate(search, layered, tmp_path):
    backend = layered(without_kernels=("t1_node",))
    record = search(backend, trials=24, path=save(fragile_chain(6, 4), tmp_path)).record
    assert record.winner.recipe.fp32_nodes == ("t1_node", "t5_node")


def test_a_node_without_an_8_bit_kernel_is_left_out(search, layered, tmp_path):
    backend, path = layered(without_kernels=("up0_node",)), save(residual_network(), tmp_path)
    options = {"inputs": {"image": pictures(16)}, "precision": "int8", "tolerance": 0.1}
    result = search(backend, trials=8, path=path, **options)
    assert result.settings["precision"] == "int8"
    assert "up0_node" in result.record.winner.recipe.unquantized


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ("Could not find any implementation for node /up/Conv_1 + /Relu.", ["/up/Conv_1", "/Relu"]),
        ("cannot parse node '/Conv/node1', operator Mul", ["/Conv"]),
        ("for node {ForeignNode[/up/Conv.../Relu]}.", ["/up/Conv", "/up/Conv_1", "/Relu"]),
        ("Internal error.", []),
    ],
)
def test_names_are_read_from_tensorrts_messages(message, named):
    assert _named_in(message, ["/Conv", "/up/Conv", "/up/Conv_1", "/Relu", "/Add"]) == named
