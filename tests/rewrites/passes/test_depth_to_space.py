import pytest

from tacticopt.rewrites.applying import describe_model
from tests.cases import value
from tests.networks import save
from tests.rewrites.applying import checked


def upsampling(g, kernel, stride, **attributes):
    weight = g.random(4, 3, *kernel)
    y = g("ConvTranspose", "x", weight, g.random(3), strides=stride, **attributes)
    return g.model([value("x", [2, 4, 5, 7])], (g("Relu", y), 4))


@pytest.mark.parametrize("block", [2, 3])
def test_patches_that_do_not_overlap_become_a_convolution(tmp_path, g, block):
    model = upsampling(g, [block] * 2, [block] * 2)
    assert list(checked(tmp_path, model, "subpixel_conv")) == ["Conv", "Relu", "DepthToSpace"]


@pytest.mark.parametrize(
    ("kernel", "stride", "attributes"),
    [
        ([4, 4], [2, 2], {}),
        ([2, 3], [2, 3], {}),
        ([2, 2], [2, 2], {"pads": [0, 0, 1, 1]}),
        ([2, 2], [2, 2], {"output_padding": [1, 1]}),
        ([2, 2], [2, 2], {"dilations": [2, 2]}),
    ],
)
def test_other_transposed_convolutions_do_not_match(tmp_path, g, kernel, stride, attributes):
    path = save(upsampling(g, kernel, stride, **attributes), tmp_path)
    assert not describe_model(path).rewrites["subpixel_conv"]
