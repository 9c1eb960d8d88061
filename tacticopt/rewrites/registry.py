"""The graph rewrites, as data. A cached search reads this table, so it imports no onnx."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

from tacticopt.core.knobs import Knob, Settings
from tacticopt.core.request import Request
from tacticopt.core.tensors import ModelInfo

if TYPE_CHECKING:
    import onnx_ir as ir


class Rewrite(Protocol):
    """A module of this package."""

    def matches(self, model: "ir.Model") -> bool:
        """Whether the model has the pattern. Large weights have only their type and shape here."""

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
    # The field of `ModelInfo` in which release 0.1.0 stored whether it matches.
    stored_as: str | None = None

    def load(self) -> Rewrite:
        return cast(Rewrite, import_module(f"{__package__}.{self.module}"))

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
        matched = model.rewrites.get(self.knob, getattr(model, self.stored_as or "", False))
        return None if matched else f"the model has no {self.pattern}"


def _unless_classic(model: ModelInfo, request: Request, backend: str) -> str | None:
    return None if backend == "tensorrt" else "TensorRT-RTX does that itself"


def _unless_rtx(model: ModelInfo, request: Request, backend: str) -> str | None:
    return None if backend == "tensorrt-rtx" else "it is known to help on TensorRT-RTX only"


# In the order in which they are applied.
REWRITES: tuple[RewriteSpec, ...] = (
    RewriteSpec(
        "drop_aliases",
        "identity_elimination",
        "Identity elimination: read a shared weight directly",
        "weight that is read through an Identity",
        why_not=_unless_classic,
        stored_as="has_aliases",
    ),
    RewriteSpec(
        "fold_stem",
        "space_to_depth",
        "Space-to-depth stem: turn the first convolution's stride into channels",
        "strided convolution on a picture of fixed size",
        stored_as="has_stem",
    ),
    RewriteSpec(
        "merge_projections",
        "fuse_qkv",
        "Fused QKV: compute an attention block's query, key and value with one MatMul",
        "attention block with separate query, key and value projections",
        why_not=_unless_rtx,
        stored_as="has_projections",
    ),
)


def rewrites_in(settings: Settings) -> list[RewriteSpec]:
    return [spec for spec in REWRITES if settings.get(spec.knob)]
