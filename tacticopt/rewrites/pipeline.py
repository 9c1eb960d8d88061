"""The file that a candidate is parsed from: the model's own, or a rewritten copy."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

from filelock import FileLock

from tacticopt.backends.protocol import Source
from tacticopt.backends.tensorrt import knobs
from tacticopt.core.knobs import PRECISION, Settings
from tacticopt.core.recipe import Recipe, eight_bit_type, float_type

Rewrite = Callable[[Path, Path], None]


def model_for(
    source: Source,
    settings: Settings,
    recipe: Recipe,
    strongly_typed: bool,
    quantizable: Mapping[str, Collection[str]],
    own: Path,
) -> Path:
    """Copies that follow from the settings alone are shared. Those of a recipe go into `own`."""
    path, label, folder = source.path, "", source.scratch
    for name, rewrite, is_shared in _steps(source, settings, recipe, strongly_typed, quantizable):
        label = f"{label}-{name}" if label else name
        folder = folder if is_shared else own
        path = _written_once(folder / f"{label}.onnx", partial(rewrite, path))
    return path


def _steps(
    source: Source,
    settings: Settings,
    recipe: Recipe,
    strongly_typed: bool,
    quantizable: Mapping[str, Collection[str]],
) -> list[tuple[str, Rewrite, bool]]:
    # Imported here, since a search that is answered from the store needs no onnx.
    from tacticopt.model.node_names import rewrite_file
    from tacticopt.quantization.qdq import quantize_model
    from tacticopt.rewrites.fuse_qkv import merge_projections
    from tacticopt.rewrites.identity_elimination import drop_aliases
    from tacticopt.rewrites.mixed_precision import convert_model
    from tacticopt.rewrites.space_to_depth import fold_stems

    model, precision = source.model, str(settings[PRECISION])
    steps: list[tuple[str, Rewrite, bool]] = []
    if settings.get(knobs.DROP_ALIASES.name):
        steps.append(("direct", partial(rewrite_file, lambda m, _: drop_aliases(m)), True))
    if settings.get(knobs.FOLD_STEM.name):
        steps.append(("folded", partial(rewrite_file, fold_stems), True))
    floats = float_type(precision)
    # Casts between a model's own Q/DQ pair and its layer would undo the quantization.
    is_lowerable = model.precision == "fp32" and not model.quantized
    if strongly_typed and is_lowerable and floats in ("fp16", "bf16"):
        lower = partial(convert_model, precision=floats, fp32_nodes=recipe.fp32_nodes)
        steps.append((floats, lower, not recipe.fp32_nodes))
    if (kind := eight_bit_type(precision)) and not model.quantized:
        left_out = {*recipe.unquantized, *recipe.fp32_nodes}
        sites = source.read_calibration().of_kinds(quantizable[kind]).without(left_out)
        steps.append((kind, partial(quantize_model, kind=kind, sites=sites), False))
    if settings.get(knobs.MERGE_PROJECTIONS.name):
        steps.append(("merged", merge_projections, True))
    return steps


def _written_once(path: Path, write: Callable[[Path], None]) -> Path:
    """Several workers may ask at once."""
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            draft = path.with_suffix(".draft")
            write(draft)
            draft.replace(path)
    return path
