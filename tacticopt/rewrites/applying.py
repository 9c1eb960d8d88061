"""Applying graph rewrites to a model's file, all on one load."""

from collections.abc import Sequence
from pathlib import Path

from tacticopt.core.errors import BackendError, TacticoptError
from tacticopt.core.request import Request
from tacticopt.model.ir_model import save_ir, to_ir
from tacticopt.model.node_names import read_with_node_names
from tacticopt.rewrites.editing import tidy
from tacticopt.rewrites.registry import RewriteSpec


def apply_rewrites(
    path: Path, destination: Path, specs: Sequence[RewriteSpec], request: Request
) -> None:
    model = to_ir(read_with_node_names(path), path.parent)
    for spec in specs:
        try:
            spec.load().apply(model, request)
            tidy(model)
        except (OSError, MemoryError, TacticoptError):
            raise
        except Exception as error:
            raise BackendError(
                f"The graph rewrite {spec.knob} failed on this model: {error!r}",
                f"Leave it out with --set {spec.knob}=off.",
            ) from error
    save_ir(model, path.parent, destination)
