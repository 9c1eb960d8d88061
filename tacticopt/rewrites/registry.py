"""The graph rewrites, as data. A cached search reads this table, so it imports no onnx."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

from tacticopt.core.records.knobs import Knob, Settings
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import ModelInfo, accepted_range

if TYPE_CHECKING:
    import onnx_ir as ir


class Rewrite(Protocol):
    """A module of `passes`."""

    def matches(self, model: "ir.Model") -> bool:
        """Whether the canonical form has the pattern. Weights have only a type and a shape here."""

    def apply(self, model: "ir.Model", request: Request) -> None:
        """In place, through `editing.Replacement`. The pipeline removes what is left unused."""


# Given the model, the request and the back end's name: why the rewrite is not worth a build.
WhyNot = Callable[[ModelInfo, Request, str], str | None]


@dataclass(frozen=True)
class RewriteSpec:
    # Stored in records and typed in `--set`, so it never changes.
    knob: str
    module: str
    help: str
    # Completes "the model has no ...".
    pattern: str
    # False for an approximation, which is blamed first when the accuracy gate fails.
    exact: bool = True
    why_not: WhyNot | None = None
    # False for those that come first, and do part or all of the canonical form's work themselves.
    needs_canonical: bool = True

    def load(self) -> Rewrite:
        return cast(Rewrite, import_module(f"{__package__}.passes.{self.module}"))

    def as_knob(self) -> Knob:
        return Knob(
            self.knob,
            self.help,
            (False, True),
            default=False,
            leads=(True,),
            is_structural=True,
            is_bundled=True,
            is_exact=self.exact,
        )

    def why_absent(self, model: ModelInfo, request: Request, backend: str) -> str | None:
        if self.why_not and (reason := self.why_not(model, request, backend)):
            return reason
        unchecked = model.unchecked_rewrites.get(self.knob)
        return (
            None
            if model.rewrites.get(self.knob)
            else unchecked or f"the model has no {self.pattern}"
        )


def _unless_classic(model: ModelInfo, request: Request, backend: str) -> str | None:
    return None if backend == "tensorrt" else "TensorRT-RTX does that itself"


def _unless_rtx(model: ModelInfo, request: Request, backend: str) -> str | None:
    return None if backend == "tensorrt-rtx" else "it is known to help on TensorRT-RTX only"


def _unless_rtx_at_one_shape(model: ModelInfo, request: Request, backend: str) -> str | None:
    has_range = any(each.min != each.max for each in request.shapes.values())
    return _unless_rtx(model, request, backend) or ("it needs fixed shapes" if has_range else None)


def _unless_rtx_with_one_range(model: ModelInfo, request: Request, backend: str) -> str | None:
    ranges = (zip(each.min, each.max, strict=True) for each in request.shapes.values())
    has_more = any(sum(low != high for low, high in each) > 1 for each in ranges)
    reason = "it needs all sizes of an input but one fixed" if has_more else None
    return _unless_rtx(model, request, backend) or reason


def _unless_rtx_and_dense(model: ModelInfo, request: Request, backend: str) -> str | None:
    pruned = "the weights are pruned 2:4" if model.has_sparse_weights else None
    return _unless_rtx(model, request, backend) or pruned


def _unless_picture_is_fixed(model: ModelInfo, request: Request, backend: str) -> str | None:
    pictures = (
        accepted_range(spec, request.shapes) for spec in model.inputs if len(spec.dims) == 4
    )
    is_fixed = any(each.min[1:] == each.max[1:] for each in pictures)
    return None if is_fixed else "no input is a picture of fixed height and width"


# In the order in which they are applied.
REWRITES: tuple[RewriteSpec, ...] = (
    RewriteSpec(
        "drop_aliases",
        "identity_elimination",
        "Identity elimination: read a shared weight directly",
        "weight that is read through an Identity",
        why_not=_unless_classic,
        needs_canonical=False,
    ),
    RewriteSpec(
        "fold_constants",
        "constant_folding",
        "Constant folding, with the sizes that the request fixes written into the graph",
        "shape arithmetic or computed constant",
        needs_canonical=False,
    ),
    RewriteSpec(
        "fold_scales",
        "scale_folding",
        "BatchNorm and scale folding: move constant scales and shifts into the weights",
        "BatchNorm or constant scale after a layer with weights",
    ),
    RewriteSpec(
        "subpixel_conv",
        "depth_to_space",
        "Sub-pixel convolution: ConvTranspose as a 1x1 Conv and DepthToSpace",
        "ConvTranspose whose kernel is as large as its stride",
    ),
    RewriteSpec(
        "merge_convs",
        "merge_convolutions",
        "Horizontal fusion: one convolution for like ones that read the same tensor",
        "like convolutions that read one tensor",
    ),
    RewriteSpec(
        "simplify_attention",
        "simplify_attention",
        "Attention simplification: one scale, one key transpose, no empty mask or inner NaN guard",
        "attention block that can be simplified",
    ),
    RewriteSpec(
        "prune_tokens",
        "token_pruning",
        "Token pruning: compute the last layers only for the token that is read",
        "layers whose result is read for one token only",
    ),
    RewriteSpec(
        "channels_last",
        "channels_last",
        "Channels-last layout: go between pictures and tokens with no copy",
        "move between pictures and tokens that needs a copy",
        why_not=_unless_rtx_with_one_range,
    ),
    RewriteSpec(
        "fuse_silu",
        "fuse_silu",
        "SiLU fusion: compute a product and its SiLU on two axes, where they are one kernel",
        "SiLU after a MatMul on three or more axes",
        why_not=_unless_rtx,
    ),
    RewriteSpec(
        "align_channels",
        "align_channels",
        "Channel alignment: pad the weights, so that inner tensors have a multiple of 8 channels",
        "inner tensor whose channels can be padded to a multiple of 8",
        why_not=_unless_rtx_and_dense,
    ),
    RewriteSpec(
        "fold_stem",
        "space_to_depth",
        "Space-to-depth stem: turn the first convolution's stride into channels",
        "strided convolution on a picture",
        why_not=_unless_picture_is_fixed,
    ),
    RewriteSpec(
        "merge_shortcuts",
        "merge_shortcuts",
        "Shortcut fusion: one convolution for the sum of two pointwise ones",
        "sum of two pointwise convolutions",
        why_not=_unless_classic,
    ),
    RewriteSpec(
        "sequence_first",
        "sequence_first",
        "Sequence-first layout: write Q, K and V where the fused attention kernel reads them",
        "attention block between projections",
        why_not=_unless_rtx_at_one_shape,
    ),
    RewriteSpec(
        "merge_projections",
        "fuse_qkv",
        "Fused QKV: compute an attention block's query, key and value with one MatMul",
        "attention block with separate query, key and value projections",
        why_not=_unless_rtx,
    ),
    RewriteSpec(
        "tanh_gelu",
        "tanh_gelu",
        "Tanh GELU: approximate the erf in GELU by tanh",
        "GELU in its erf form",
        exact=False,
    ),
)


def rewrites_in(settings: Settings) -> list[RewriteSpec]:
    return [spec for spec in REWRITES if settings.get(spec.knob)]


def unchecked_notices(model: ModelInfo) -> list[str]:
    """One notice for each reason why rewrites could not be looked for."""
    knobs: dict[str, list[str]] = {}
    for knob, reason in model.unchecked_rewrites.items():
        knobs.setdefault(reason, []).append(knob)
    return [
        f"Graph rewrites left out: {'all' if len(names) == len(REWRITES) else ', '.join(names)}, "
        f"since {reason}."
        for reason, names in knobs.items()
    ]
