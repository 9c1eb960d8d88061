"""A refused operator is traced to where it comes from."""

from dataclasses import replace

import pytest

from tacticopt import InputError
from tacticopt.backends.cpu.builder import CpuBuilder
from tacticopt.backends.preparation import prepare_and_inspect
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.build.unsupported import cure_for_unparsed
from tacticopt.model.reading import read_model
from tests import cases
from tests.backends.sources import source_of
from tests.dynamic_shapes import foreign

EVERYWHERE = [
    ("com.microsoft", "NhwcConv", "before that optimizer"),
    ("", "EfficientNMS_TRT", "TensorRT's own plugins.*--backend tensorrt"),
    ("TRT", "BatchedNMSDynamic_TRT", "TensorRT's own plugins"),
    ("trt.plugins", "Mine", "A TensorRT plugin.*--plugin"),
    ("ai.onnx.contrib", "DecodeImage", "onnxruntime-extensions"),
    ("org.pytorch.aten", "ATen", "PyTorch's exporter"),
    ("mmdeploy", "grid_sampler", "custom library defines grid_sampler of mmdeploy.*--plugin"),
]


def cure(builder, domain, operator, folder):
    path = cases.write(foreign(domain, operator), folder)
    with pytest.raises(InputError) as raised:
        prepare_and_inspect(builder, source_of(path, builder, folder))
    return raised.value.cure


@pytest.mark.parametrize(
    ("domain", "operator", "words"),
    [
        *EVERYWHERE,
        ("com.microsoft.nchwc", "ReorderInput", "before that optimizer, or use --backend cpu"),
        ("", "MemcpyToHost", "before that optimizer"),
        ("com.microsoft", "MatMulNBits", "Give the float model"),
        ("ai.onnx.ml", "Normalizer", "--backend cpu"),
    ],
)
def test_on_tensorrt(rtx, tmp_path, domain, operator, words):
    found = cure(TensorRTBuilder(rtx, None), domain, operator, tmp_path)
    assert all(part in found for part in words.split(".*"))
    assert "--plugin" not in found or not domain.startswith("com.microsoft")


@pytest.mark.parametrize(("domain", "operator", "words"), EVERYWHERE)
def test_on_the_cpu(tmp_path, domain, operator, words):
    found = cure(CpuBuilder(1), domain, operator, tmp_path)
    assert all(part in found for part in words.split(".*"))


def test_only_the_refused_operator_is_blamed(model):
    operators = {"operators": ("Gelu", "Mine", "Scan")}
    custom = ("com.microsoft::Gelu", "example::Mine")
    info = replace(read_model(model("plain")), custom_operators=custom, **operators)
    assert cure_for_unparsed(info, "operator Mine").startswith("A custom library")
    assert "optimizer" not in cure_for_unparsed(info, "operator Scan")
