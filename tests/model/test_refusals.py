"""What is no usable model is refused with its cause and its cure."""

import gzip
import io
import pickle
import random
import zipfile

import numpy as np
import onnx
import pytest
from google.protobuf import json_format, text_format
from onnx import TensorProto, helper

import tacticopt
from tacticopt import InputError
from tacticopt.backends.preparation import prepare_and_build
from tacticopt.model.reading import read_model
from tests import cases, spellings
from tests.cases import constant, node, value

DENSE = cases.dense(np.random.default_rng(0))


def zipped(name):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"")
    return data.getvalue()


# A protocol buffer with a name as its first field, as Caffe's and TensorFlow's have.
NAMED_MESSAGE = b"\n\x07AlexNet\xa2\x06\x07\n\x05conv1"
OTHER_FILES = [
    ("m.onnx", b"", "is empty"),
    ("m.onnx", zipped("archive/data.pkl"), "is a PyTorch checkpoint.*torch.onnx.export"),
    ("m.zip", zipped("model.onnx"), "Unpack it"),
    ("m.onnx", gzip.compress(b"model", mtime=0), "Unpack it"),
    ("m.onnx", pickle.dumps({}, 2), "pickle"),
    ("m.onnx", pickle.dumps({}, 5), "pickle"),
    ("m.onnx", b'\x08\0\0\0\0\0\0\0{"w":{}}', "safetensors"),
    ("m.onnx", b"GGUF\x03\0\0\0", "GGUF"),
    ("m.h5", b"\x89HDF\r\n\x1a\n", "Keras.*tf2onnx"),
    ("m.onnx", b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
    ("m.onnx", b'\x10\0\0\0{"task": "pose"}ftrt\0', "TensorRT engine"),
    ("m.onnx", b"\n\n<!DOCTYPE html><html>", "web page"),
    ("m.onnx", text_format.MessageToString(DENSE).encode(), "as text"),
    ("m.onnx", json_format.MessageToJson(DENSE).encode(), "as text"),
    ("m.onnx", onnx.printer.to_text(DENSE).encode(), "as text"),
    ("m.uff", b"\x08\x01\x10\x01\x22\x06\n\x04main", "UFF.*tf2onnx"),
    ("m.caffemodel", NAMED_MESSAGE, "Caffe"),
    ("deploy.prototxt", b'name: "AlexNet"\nlayer {}', "Caffe"),
    ("saved_model.pb", NAMED_MESSAGE, "TensorFlow"),
    ("m.PLAN", bytes(64), "TensorRT engine"),
    ("m.onnx.data", bytes(64), "Give the .onnx file"),
]


@pytest.mark.parametrize(("name", "content", "words"), OTHER_FILES, ids=[f[2] for f in OTHER_FILES])
def test_another_kind_of_file_is_named(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"(?s){words}"):
        read_model(tmp_path / name)


@pytest.mark.parametrize("name", ["m.pb", "m.pt", "m.engine", "m"])
def test_a_model_is_known_by_its_content_whatever_its_name(tmp_path, name):
    (tmp_path / name).write_bytes(DENSE.SerializeToString())
    assert read_model(tmp_path / name).operators == ("MatMul", "Tanh")


def test_a_real_engine_is_named(rtx, tmp_path):
    from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder

    builder = TensorRTBuilder(rtx, None)
    source = spellings.source_of(spellings.recent_opset, builder, tmp_path)
    prepare_and_build(builder, source, {"precision": "tf32"}, tmp_path)
    with pytest.raises(InputError, match="is a TensorRT engine"):
        read_model((tmp_path / "model.engine").rename(tmp_path / "model.onnx"))


@pytest.mark.parametrize(
    ("head", "words"), [(zipped("a/data.pkl"), "PyTorch"), (b"\x08\x08", "2 GiB")]
)
def test_a_huge_file_is_refused_unread(tmp_path, monkeypatch, head, words):
    with (tmp_path / "m.onnx").open("wb") as sparse:
        sparse.write(head)
        sparse.truncate(3 << 30)
    monkeypatch.delattr("pathlib.Path.read_bytes")
    with pytest.raises(InputError, match=words):
        read_model(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").unlink()


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    whole = DENSE.SerializeToString()
    for size in range(len(whole)):
        (tmp_path / "m.onnx").write_bytes(whole[:size])
        with pytest.raises(InputError, match=rf"\({size} bytes\)"):
            read_model(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    "case",
    [cases.token_ids, cases.if_branches, cases.external_data, spellings.local_functions],
)
def test_a_changed_byte_gives_a_model_or_our_error(case, tmp_path):
    path = cases.write(case, tmp_path)
    whole, chance, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(400):
        data = bytearray(whole)
        # The nodes come before the weights, and the inputs after them.
        position = chance.randrange(-min(250, len(data)), min(400, len(data)))
        data[position] ^= 1 << chance.randrange(8)
        path.write_bytes(data)
        try:
            read_model(path)
        except InputError:
            refused += 1
    assert 50 < refused < 400


def _graph(nodes, output=None, declared=None):
    return cases.model(nodes, [declared or value("x", [4])], [output or value("y", [4])])


@pytest.mark.parametrize(
    ("proto", "words"),
    [
        (_graph([node("Add", ["x", "lost"], "y")]), "'y_node', operator Add, reads 'lost'"),
        (_graph([node("Relu", ["x"], "z")]), "an output reads 'y'"),
        (_graph([node("Add", ["x", "z"], "y"), node("Relu", ["y"], "z")]), "depends on itself"),
        (_graph([node("Relu", ["x"], "y")], onnx.ValueInfoProto(name="y")), "declare its type"),
        (_graph([node("Relu", ["x"], "y")], declared=value("x", None)), "declare its rank"),
        (
            _graph([node("Identity", ["x"], "y")], declared=value("x", [4], TensorProto.STRING)),
            "the type string",
        ),
        (
            _graph(
                [node("SequenceConstruct", ["x"], "y")],
                helper.make_tensor_sequence_value_info("y", TensorProto.FLOAT, [4]),
            ),
            "the type sequence",
        ),
    ],
)
def test_a_graph_that_cannot_be_an_engine_is_refused(tmp_path, proto, words):
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match=words):
        read_model(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("content", "words"),
    [(cases.lfs_pointer(np.random.default_rng(0)), "git lfs pull"), (bytes(1000), "reads 1024")],
    ids=["pointer", "cut"],
)
def test_weights_that_state_no_length_must_be_whole_too(tmp_path, content, words):
    path = spellings.write(spellings.weights_in_a_subfolder, tmp_path)
    (tmp_path / "weights" / "w").write_bytes(content)
    with pytest.raises(InputError, match=words):
        read_model(path)


def test_a_shape_of_terabytes_is_refused_before_anything_is_made(model, tmp_path):
    with pytest.raises(InputError, match="'x' at 9000000000x16 is larger than 16 GiB"):
        tacticopt.search(
            model("open_batch"), store=tmp_path / "s", backend="cpu", dims=["batch=1:1:9000000000"]
        )
    assert not (tmp_path / "s").exists()


def test_a_size_that_tracing_fixed_is_refused_in_onnx_runtimes_own_words(tmp_path):
    ends = [value("x", ["batch", 4])], [value("y", [8])]
    proto = cases.model([node("Reshape", ["x", "to"], "y")], *ends, [constant("to", [8], "i8")])
    onnx.save(proto, tmp_path / "m.onnx")
    with pytest.raises(InputError, match=r"(?s)y_node.*cannot be reshaped.*Tracing") as caught:
        tacticopt.search(tmp_path / "m.onnx", store=tmp_path / "s", backend="cpu")
    assert "onnxruntime::" not in caught.value.cause
