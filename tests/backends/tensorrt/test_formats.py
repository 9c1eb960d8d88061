import math

import numpy as np
import pytest

from tacticopt.backends.tensorrt.run.buffers import pack, strides_of, unpack
from tacticopt.core.records.formats import FORMATS
from tests.fakes.formats import subscripts


@pytest.mark.parametrize("word", FORMATS)
@pytest.mark.parametrize("channels", [1, 3, 35])
def test_each_element_goes_where_tensorrt_looks_for_it(word, channels):
    layout = FORMATS[word]
    channels = min(channels, 4) if word == "dla_hwc4" else channels
    shape = (2, channels, *(3, 2, 5)[layout.axis + 1 :])
    array = np.arange(1, math.prod(shape) + 1, dtype=layout.dtypes[0]).reshape(shape)
    memory = np.full(math.prod(layout.padded(shape, array.itemsize)), np.nan, array.dtype)
    pack(array, layout, memory)
    np.testing.assert_array_equal(memory[subscripts(word.upper(), shape, array.itemsize)], array)
    assert np.count_nonzero(memory) == array.size
    np.testing.assert_array_equal(unpack(memory, layout, shape), array)


def test_a_channels_last_array_has_the_format_unless_that_pads():
    array = np.zeros((2, 4, 5, 3), "f").transpose(0, 3, 1, 2)
    assert strides_of(FORMATS["hwc"], array.shape, 4) == array.strides
    assert strides_of(FORMATS["hwc8"], array.shape, 4) is None
    assert strides_of(FORMATS["chw32"], (2, 32, 4, 5), 4) is None
