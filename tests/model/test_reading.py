import numpy as np
import onnx
import pytest

from tacticopt import InputError
from tacticopt.model.reading import read_model
from tests import cases


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("lfs_pointer", "git lfs pull"),
        ("truncated_file", r"not a whole ONNX model \(\d+ bytes\)"),
        ("missing_weights", "missing_weights.data"),
    ],
)
def test_broken_files_are_refused_with_their_cause(model, name, words):
    with pytest.raises(InputError, match=words):
        read_model(model(name))


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "0 bytes"), (b"PK\x03\x04...", "PyTorch"), (b"ftrt....", "TensorRT engine")],
)
def test_other_formats_are_recognised(tmp_path, content, words):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=words):
        read_model(tmp_path / "m.onnx")


@pytest.mark.parametrize("location", ["../w.data", "/etc/w.data", "..\\w.data", "C:\\w.data"])
def test_weights_outside_the_models_folder_are_refused(tmp_path, location):
    proto = cases.dense(np.random.default_rng(0))
    cases.detach_weights(proto, location)
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="outside its folder"):
        read_model(tmp_path / "m.onnx")


def test_external_weights_are_part_of_the_identity_and_must_be_whole(model):
    path = model("external_data")
    before = read_model(path)
    weights = path.with_suffix(".data")
    weights.write_bytes(weights.read_bytes()[::-1])
    after = read_model(path)
    assert before.weight_files == ("external_data.data",)
    assert after.sha256 != before.sha256
    assert (after.file_sha256, after.graph_sha256) == (before.file_sha256, before.graph_sha256)
    weights.write_bytes(b"short")
    with pytest.raises(InputError, match="has 5 bytes"):
        read_model(path)


def test_the_graphs_hash_ignores_weights_and_nothing_else(tmp_path):
    def graph_hash(seed, operator="Tanh"):
        proto = cases.dense(np.random.default_rng(seed))
        proto.graph.node[-1].op_type = operator
        onnx.save(proto, tmp_path / "m.onnx")
        return read_model(tmp_path / "m.onnx").graph_sha256

    assert graph_hash(0) == graph_hash(1) != graph_hash(0, "Relu")


def test_roles_and_precisions(model):
    assert [spec.table_rows for spec in read_model(model("token_ids")).inputs] == [50, None, 2]
    assert [s.holds_shape for s in read_model(model("shape_tensor_input")).inputs] == [False, True]
    assert read_model(model("nms_output")).outputs[0].selection == "nms"
    assert read_model(model("nonzero_output")).outputs[0].selection is None
    assert read_model(model("already_fp16")).precision == "fp16"
    assert read_model(model("qdq_int8")).quantized == "int8"
