"""The ONNX file that a candidate is built from: graph rewrites, then precision, then Q/DQ.

Each step writes a variant of the graph into one folder, where the variants share their weights.
onnx is imported only when a variant is written, which a cached search never does.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

from filelock import FileLock

from tacticopt.core.knobs import PRECISION, Settings
from tacticopt.core.recipe import Calibration, Recipe, eight_bit_type, float_type
from tacticopt.core.serial import digest
from tacticopt.core.source import Source
from tacticopt.rewrites.registry import rewrites_in


def rewritten_graph(source: Source, settings: Settings) -> Path:
    """The model with the settings' graph rewrites, in its own precision."""
    if not (specs := rewrites_in(settings)):
        return source.path
    from tacticopt.rewrites.applying import apply_rewrites

    step = partial(apply_rewrites, specs=specs, request=source.request)
    return _variant(source, source.path, step, "rewritten", [spec.knob for spec in specs])


def model_for(
    source: Source,
    settings: Settings,
    recipe: Recipe,
    strongly_typed: bool,
    quantizable: Mapping[str, Collection[str]],
) -> Path:
    from tacticopt.quantization.qdq import quantize_model
    from tacticopt.rewrites.mixed_precision import convert_model

    path, model, precision = rewritten_graph(source, settings), source.model, settings[PRECISION]
    # Casts between a model's own Q/DQ pair and its layer would undo the quantization.
    is_lowerable = model.precision == "fp32" and not model.quantized
    if strongly_typed and is_lowerable and (floats := float_type(precision)) in ("fp16", "bf16"):
        lower = partial(convert_model, precision=str(floats), fp32_nodes=recipe.fp32_nodes)
        path = _variant(source, path, lower, str(floats), recipe.fp32_nodes)
    if (kind := eight_bit_type(precision)) and not model.quantized:
        assert source.calibration, "a build that quantizes is given its calibration"
        calibration = Calibration.read(source.calibration).of_kinds(quantizable[kind])
        left_out = (*recipe.unquantized, *recipe.fp32_nodes)
        quantize = partial(quantize_model, kind=kind, calibration=calibration, left_out=left_out)
        path = _variant(source, path, quantize, kind, [calibration, left_out])
    return path


def _variant(
    source: Source, parent: Path, step: Callable[[Path, Path], None], label: str, details: object
) -> Path:
    """The result of one step on `parent`, written once however many workers ask."""
    folder = source.scratch / "graphs"
    folder.mkdir(exist_ok=True)
    path = folder / f"{label}-{digest([parent.name, details])[:16]}.onnx"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            step(parent, draft := path.with_suffix(".draft"))
            draft.replace(path)
    return path
