"""The simulation computes what the Q/DQ graph computes, and so can choose a calibration."""

import numpy as np
import pytest

from tacticopt.core.records.recipe import PLAIN_QDQ, Site
from tacticopt.quantization.calibration import (
    Calibrator,
    Method,
    calibrate,
    least_error_calibration,
    method_named,
)
from tacticopt.quantization.qdq import quantize_model
from tacticopt.quantization.simulation import Simulation
from tacticopt.quantization.sites import groups_of
from tests.cases import model, node, value, weight
from tests.networks import attention_block, pictures, residual_network, save, tokens
from tests.quantization.running import run

pytestmark = pytest.mark.usefixtures("reference_in_process")


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_each_choice_of_nodes_gives_the_outputs_of_its_own_graph(tmp_path, kind):
    path = save(residual_network(outlier=10), tmp_path)
    calibration = calibrate(path, sets := [{"image": pictures(4, seed)} for seed in range(2)])
    simulation = Simulation(path, tmp_path / "switched.onnx", kind, calibration, PLAIN_QDQ)
    left_out = [[], ["down0_node", "stem_node"], [site.node for site in calibration.sites]]
    choices = [{site.node for site in calibration.without(each)} for each in left_out]
    for nodes, found in zip(left_out, simulation.outputs(choices, sets), strict=True):
        quantize_model(path, result := tmp_path / "qdq.onnx", kind, calibration, nodes)
        for arrays, simulated in zip(sets, found, strict=True):
            noise = np.abs(run(result, arrays) - run(path, arrays)).max()
            assert np.abs(simulated["logits"] - run(result, arrays)).max() <= 0.2 * noise + 1e-5


def chosen(path, sets):
    calibrator = Calibrator(path, sets[1:])

    def error_of(calibration):
        quantize_model(path, result := path.with_name("qdq.onnx"), "int8", calibration.under({}))
        return np.median(np.abs(run(result, sets[0]) - run(path, sets[0])))

    best = least_error_calibration(calibrator, error_of)
    return best.method, error_of(best) / error_of(calibrator.calibration(Method()))


def test_an_outlier_channel_is_smoothed(tmp_path):
    sets = [{"x": tokens(4, seed)} for seed in range(4)]
    method, share = chosen(save(attention_block(outlier=50), tmp_path), sets)
    assert "SmoothQuant" in method
    assert share < 0.2


def test_a_loud_channel_between_convolutions_is_equalized_fully(tmp_path):
    sets = [{"image": pictures(16, seed)} for seed in range(3)]
    path = save(residual_network(batch=16, outlier=40), tmp_path)
    method, share = chosen(path, sets)
    assert method_named(method).equalization > 0.5
    assert share < 0.9


def test_a_rare_spike_is_clipped(tmp_path):
    rng = np.random.default_rng(0)
    tensors = [value("x", [4, 16, 32, 32])], [value("y", [4, 16, 32, 32])]
    built = model([node("Conv", ["x", "w"], "y")], *tensors, [weight(rng, "w", (16, 16, 1, 1))])
    sets = [{"x": rng.normal(size=(4, 16, 32, 32)).astype("f")} for _ in range(3)]
    sets[1]["x"][0, 0, 0, 0] = 200
    method, share = chosen(save(built, tmp_path), sets)
    assert not method.startswith("max")
    assert share < 0.2


def test_readers_of_one_tensor_leave_together_and_a_convolution_takes_its_residual():
    def site(name, kind, tensor, work=0.0, partner=None):
        return Site(name, kind, 0, 1.0, work, partner=partner, size=1.0, tensor=tensor)

    sites = [site("q", "product", "x", 5), site("k", "product", "x", 5)]
    sites += [site("conv", "convolution", "y", 7), site("sum", "residual", "y", partner="conv")]
    assert groups_of(sites) == [(("q", "k"), 10), (("conv",), 2007), (("sum",), 1000)]
    many = [site(f"n{number}", "product", f"t{number}", 1) for number in range(1000)]
    assert len(groups_of(many)) <= 80
    assert sum(group.saving for group in groups_of(many)) == 1000
