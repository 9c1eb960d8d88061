import pytest

from tacticopt.rewrites.applying import describe_model
from tests.cases import value
from tests.networks import save
from tests.rewrites.applying import checked
from tests.rewrites.examples import GELUS, Graph

INPUTS = [value("x", [4, 64])]


@pytest.mark.parametrize("spelling", GELUS)
def test_every_spelling_gives_the_same_few_nodes(tmp_path, g, spelling):
    model = g.model(INPUTS, (GELUS[spelling](g, "x"), 2))
    counts = checked(tmp_path, model, "tanh_gelu", tolerance=5e-4)
    assert counts == {"Mul": 6, "Add": 2, "Tanh": 1}


@pytest.mark.parametrize(("form", "is_rewritten"), [("none", True), ("tanh", False)])
def test_the_operator_is_rewritten_unless_it_is_approximate(tmp_path, rng, form, is_rewritten):
    g = Graph(rng, opset=20)
    model = g.model(INPUTS, (g("Gelu", "x", approximate=form), 2))
    assert ("Tanh" in checked(tmp_path, model, "tanh_gelu", tolerance=5e-4)) == is_rewritten


@pytest.mark.parametrize(("divisor", "gated"), [(1.0, "x"), (2**0.5, "other")])
def test_another_use_of_erf_is_no_gelu(tmp_path, g, divisor, gated):
    y = g("Mul", gated, g("Add", g("Erf", g("Div", "x", divisor)), 1.0))
    model = g.model([*INPUTS, value("other", [4, 64])], (y, 2))
    assert not describe_model(save(model, tmp_path)).rewrites["tanh_gelu"]
