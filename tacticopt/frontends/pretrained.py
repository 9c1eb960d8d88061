"""`hf:ID` or a saved model's folder as a model. Once it is exported, it needs no PyTorch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tacticopt.core.errors import InputError
from tacticopt.core.extras import import_extra
from tacticopt.core.files import StrPath
from tacticopt.core.records.progress import Progress
from tacticopt.core.serial import digest
from tacticopt.data.processor import Recipes
from tacticopt.frontends.calls import Call, DynamicAxis, Input
from tacticopt.frontends.examples import traced_shapes
from tacticopt.frontends.model_file import Export, ModelFile, Original
from tacticopt.hub.checkpoint import Checkpoint, open_checkpoint
from tacticopt.hub.kinds import OWN_WAY, PIXELS, Kind, kind_of
from tacticopt.hub.processors import processor_of
from tacticopt.store.models import Models
from tacticopt.store.store import Store

if TYPE_CHECKING:
    from tacticopt.frontends.tracing import ModuleTrace

# One export serves every range, which is compared with the module when it is asked for.
_BATCH, _SEQUENCE = DynamicAxis(0, "batch", 1, 2), DynamicAxis(1, "sequence", 1, 2)
# PyTorch takes a size of 1 for a constant.
_TRACED_BATCH, _TRACED_LENGTH = 2, 7
_USUAL_SIDE = 224


def keep(
    model: StrPath, keywords: Mapping[str, Any], store: Store, progress: Progress
) -> ModelFile:
    checkpoint = open_checkpoint(model, bool(keywords["trust_remote_code"]))
    kind, processor = kind_of(checkpoint), processor_of(checkpoint, store)
    recipes = processor.recipes
    pixels = None if kind.takes_text else _pixels(checkpoint, recipes, keywords, progress)
    loaded = _Loaded(checkpoint, kind, recipes, pixels, progress)
    # Without the libraries' versions, since an upgrade makes no export that has passed wrong.
    fingerprint = digest([checkpoint.source, pixels])
    models = Models(store)
    path = models.keep(checkpoint.name, fingerprint, loaded.write, source=checkpoint.source)
    if not checkpoint.saved:
        models.note_asked(path, checkpoint.label)
    changes = {} if keywords["preprocess"] is not None else {"preprocess": processor}
    return ModelFile(path, changes, Export(fingerprint, loaded.original))


def _pixels(
    checkpoint: Checkpoint, recipes: Recipes, keywords: Mapping[str, Any], progress: Progress
) -> Input:
    """At the size of the model's own processor, unless the shape options give another."""
    if picture := recipes.picture:
        own = len(picture.factors), *reversed(picture.size)
    else:
        side = checkpoint.config.get("image_size") or _USUAL_SIDE
        sides = side if isinstance(side, list) else [side, side]
        own = checkpoint.config.get("num_channels") or 3, *sides
    (_, *shape), axes = traced_shapes([{PIXELS: (_TRACED_BATCH, *own)}], keywords)[PIXELS]
    others = [axis for axis in axes if axis.axis]
    if tuple(shape) == own and not others and (not picture or picture.size_varies):
        progress.notice(
            f"{checkpoint.label} states no one size, so pictures are {own[2]} wide and {own[1]} "
            f"high. For another, add: --dim height={own[1]} --dim width={own[2]}"
        )
    return Input(PIXELS, "float32", (_TRACED_BATCH, *shape), (_BATCH, *others))


@dataclass(frozen=True)
class _Loaded:
    """Loads and traces the model when that is first needed."""

    checkpoint: Checkpoint
    kind: Kind
    recipes: Recipes
    pixels: Input | None
    progress: Progress

    def write(self, path: Path) -> None:
        trace = self._traced[2]
        self.progress.stage(f"Exporting {trace.name} to ONNX")
        try:
            # The revision is part of the file, and so of the entry's key.
            trace.write(path, {"source": self.checkpoint.source})
        except InputError as error:
            raise self._refusal(error) from error

    def original(self) -> Original:
        network, call, trace = self._traced
        from tacticopt.frontends.eager import Eager

        return Original(Eager(network, call, trace.outputs), [], trace.assumptions)

    @cached_property
    def _traced(self) -> tuple[Any, Call, "ModuleTrace"]:
        verb = "Loading" if self.checkpoint.saved else "Fetching and loading"
        self.progress.stage(f"{verb} {self.checkpoint.label}")
        import_extra("torch")
        from tacticopt.frontends.tracing import ModuleTrace
        from tacticopt.hub.networks import load_network

        network = load_network(self.checkpoint, self.kind, self.recipes.text)
        shape, axes = (_TRACED_BATCH, _TRACED_LENGTH), (_BATCH, _SEQUENCE)
        inputs = [self.pixels or Input(name, "int64", shape, axes) for name in network.inputs]
        layout = [[], {each.name: {"tensor": each.name} for each in inputs}]
        call = Call(tuple(inputs), json.dumps(layout))
        self.progress.stage(f"Tracing {network.original_name}")
        try:
            return network, call, ModuleTrace(network, call)
        except InputError as error:
            raise self._refusal(error) from error

    def _refusal(self, error: InputError) -> InputError:
        """The cures for a module are for its author."""
        sizes = "If you gave a height or a width, leave them out. " if self.pixels else ""
        return InputError(error.cause, f"{sizes}{OWN_WAY}")
