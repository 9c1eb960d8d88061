from tacticopt.rewrites.applying import describe_model
from tests.networks import residual_network, save
from tests.rewrites.applying import operators, rewritten


def test_shared_weights_are_read_directly(tmp_path):
    path = save(residual_network(), tmp_path)
    assert describe_model(path).rewrites["drop_aliases"]
    assert "Identity" not in operators(rewritten(path, "drop_aliases"))
