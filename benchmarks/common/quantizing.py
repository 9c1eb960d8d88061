"""What the 8-bit benchmarks share: a zoo model set up as a search would, and its accuracy."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.zoo import MODELS
from tacticopt.accuracy.gate import Gate
from tacticopt.backends.tensorrt.build.capabilities import make_offer
from tacticopt.backends.tensorrt.library import Library
from tacticopt.core.arrays.saved_sets import SavedSets
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.knobs import PRECISION, Capabilities, Settings
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import Arrays, ModelInfo
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.request.resolve import Options, resolve
from tacticopt.rewrites.applying import describe_model
from tacticopt.tuning.strategy.analysis import QuantizationAnalysis
from tacticopt.tuning.strategy.space import Space

_HOPPER = (9, 0)


@dataclass(frozen=True)
class _Offers:
    library: Library

    def offer(self, model: ModelInfo, request: Request) -> Capabilities:
        return make_offer(self.library, _HOPPER, model, request)


@dataclass(frozen=True)
class Subject:
    source: BuildInput
    sets: ValidationSets
    analysis: QuantizationAnalysis
    # Those of a search's first 8-bit candidate.
    settings: Settings

    @property
    def unseen(self) -> SavedSets:
        """The held-out sets. With too few to hold any out, those that chose the calibration."""
        return self.sets.all.select(self._unseen_indexes)

    @property
    def _unseen_indexes(self) -> Iterable[int]:
        return self.sets.split.held_out or self.sets.split.selection

    def accuracy(self, expected: list[Arrays], found: list[Arrays]) -> str:
        """Of the first output on the unseen sets: L2, and what the model's user would measure."""
        outputs = self.source.model.outputs[:1]
        name, samples = outputs[0].name, self.sets.samples(self._unseen_indexes)
        l2 = f"L2 {Gate(outputs, {}, 1.0).judge(expected, found).worst.error:.3f}"
        if name == "logits":
            return (
                f"{l2}, {Gate(outputs, {name: 'top1'}, 1.0).judge(expected, found, samples).task}"
            )
        if "attention_mask" not in self.unseen[0]:
            return l2
        masks = [arrays["attention_mask"][..., None] for arrays in self.unseen]
        before, after = (
            np.vstack([(o[name] * mask).sum(axis=1) for o, mask in zip(side, masks, strict=True)])
            for side in (expected, found)
        )
        lengths = np.linalg.norm(before, axis=1) * np.linalg.norm(after, axis=1)
        cosines = (before * after).sum(axis=1) / lengths
        figures = f"{cosines.mean():.4f}, at least {cosines.min():.4f}"
        return f"{l2}, cosine of {len(cosines)} sentences {figures}"


@contextmanager
def subject(folder: Path, name: str, library: Library, **more: object) -> Iterator[Subject]:
    path, given = folder / name / "model.onnx", MODELS[name].options
    options = {"shapes": MODELS[name].shapes, "inputs": folder / name / "inputs", **more}
    options["preprocess"] = dict(zip(given[::2], given[1::2], strict=True)).get("--preprocess")
    model = describe_model(path)
    resolved = resolve(
        Options.from_keywords({**options, PRECISION: "int8+fp16"}), model, _Offers(library)
    )
    space = Space(resolved.offer, request := resolved.request)
    with tempfile.TemporaryDirectory() as scratch:
        source = BuildInput(path, model, request, (), Path(scratch))
        sets = ValidationSets(source.scratch / "all.npz", resolved.dataset, model.inputs, request)
        analysis = QuantizationAnalysis(source, sets, resolved.offer, Progress())
        yield Subject(source, sets, analysis, space.start | space.exact_bundle)
