"""Which layers join an FP32 layer's kernel."""

from types import SimpleNamespace

import pytest

from tacticopt.backends.tensorrt.build.layer_precisions import widen_fusions

# Each layer's type and inputs, by its output.
HEAD = {
    "pooled": ("REDUCE", "x"),
    "product": ("MATRIX_MULTIPLY", "pooled"),
    "biased": ("ELEMENTWISE", "product"),
    "hidden": ("ACTIVATION", "biased"),
    "scores": ("MATRIX_MULTIPLY", "hidden"),
}
NORM = {
    "product": ("MATRIX_MULTIPLY", "x"),
    "sum": ("ELEMENTWISE", "product x"),
    "mean": ("REDUCE", "sum"),
    "centred": ("ELEMENTWISE", "sum mean"),
}
KERNEL = {"product", "biased", "hidden"}


def layer(output, kind, inputs):
    read = [SimpleNamespace(name=name) for name in inputs.split()]
    return SimpleNamespace(
        type=SimpleNamespace(name=kind),
        num_inputs=len(read),
        get_input=read.__getitem__,
        num_outputs=1,
        get_output=lambda _: SimpleNamespace(name=output),
    )


@pytest.mark.parametrize(
    ("network", "given", "wide"),
    [
        *((HEAD, {name: "fp32"}, KERNEL) for name in sorted(KERNEL)),
        (HEAD, {"product": "fp32", "biased": "fp16"}, KERNEL),
        (HEAD, {"product": "fp16", "hidden": "fp32"}, KERNEL - {"product"}),
        (HEAD | {"pooled": ("DEQUANTIZE", "x")}, {"hidden": "fp32"}, KERNEL - {"product"}),
        (HEAD, {"pooled": "fp32", "scores": "fp32"}, {"pooled", "scores"}),
        (HEAD, {"biased": "fp16"}, set()),
        (NORM, {"centred": "fp32"}, {"centred"}),
    ],
)
def test_an_fp32_layers_kernel_is_fp32_and_no_other(network, given, wide):
    layers = {name: layer(name, *rest) for name, rest in network.items()}
    found = widen_fusions([*layers.values()], {id(layers[name]): given[name] for name in given})
    named = {name: found[id(each)] for name, each in layers.items() if id(each) in found}
    assert named == given | dict.fromkeys(wide, "fp32")
