from tacticopt.model.node_names import read_with_node_names
from tests.networks import residual_network, save


def test_nameless_nodes_get_labels_of_their_own(tmp_path):
    built = residual_network()
    for each in built.graph.node:
        each.name = "" if each.op_type == "Relu" else "same"
    names = [each.name for each in read_with_node_names(save(built, tmp_path)).graph.node]
    assert names == [each.output[0] for each in built.graph.node]
