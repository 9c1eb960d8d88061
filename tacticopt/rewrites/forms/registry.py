"""The forms, as data. A cached search reads this table, so it imports no onnx."""

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:
    import onnx_ir as ir


class Form(Protocol):
    """A module of this package."""

    def values(self, node: "ir.Node") -> Sequence[int]:
        """Those worth trying on this node, the likeliest first. No weight is read."""

    def apply(self, node: "ir.Node", value: int) -> None:
        """In place, through `editing.Replacement`. The caller removes what is left unused."""


# By module. Records hold these names, so they never change.
FORMS = {
    "wider_groups": "Groups merged to N channels each, with block-diagonal weights",
    "windows": "Gathered windows and one batched product, with N outputs a window",
    "phases": "ConvTranspose as a convolution for each phase",
    "upsampled": "Nearest upsampling and a convolution as one convolution at the low resolution",
    "folded": "N neighbouring positions of a narrow convolution folded into its channels",
    "aligned": "A convolution's channels padded to a multiple of N",
    "summed_branches": "Parallel convolutions whose results are added, as one kernel",
    "shifted_sums": "One pointwise product for all taps, and a sum of shifted maps",
    "split_sum": "A long sum for few outputs, split into N groups",
    "vector_product": "Convolutions of a map with one position as plain products",
    "staged_mean": "The mean of a large feature map in two stages",
    "moments": "InstanceNormalization from the moments of its convolution's windows",
    "unrolled": "An LSTM with its steps written out",
    "frames": "A 3-D convolution along time alone as a 2-D one",
    "padded_heads": "Attention with its heads padded to N values, so that it is one kernel",
}


def load_form(name: str) -> Form:
    return cast(Form, import_module(f"{__package__}.{name}"))
