"""Choosing the clipping, SmoothQuant's alpha and equalization's strength by simulation."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product, starmap

from tacticopt.core.records.recipe import Calibration
from tacticopt.quantization.calibration import Calibrator, Method
from tacticopt.quantization.clipping import CLIPPINGS

_ALPHAS = (None, 0.5, 0.7, 0.9)
_STRENGTHS = (0.5, 0.75, 1.0)


def least_error_calibration(
    calibrator: Calibrator, error_of: Callable[[Calibration], float]
) -> Calibration:
    """Coordinate search: clipping last, since the others change what there is to clip."""
    errors: dict[str, float] = {}
    distinct: dict[tuple[float, ...], Calibration] = {}

    def error(method: Method) -> float:
        found = calibrator.calibration(method) or Calibration()
        # Methods that give the same scales, as smoothing does without a product, are run once.
        found = distinct.setdefault((method.equalization, *(s.peak for s in found.sites)), found)
        if found.method not in errors:
            errors[found.method] = error_of(found)
        return errors[found.method]

    smoothed = min((Method(alpha=alpha) for alpha in _ALPHAS), key=error)
    strengths = _STRENGTHS if calibrator.can_equalize else _STRENGTHS[:1]
    equalized = min((replace(smoothed, equalization=each) for each in strengths), key=error)
    for clipping in CLIPPINGS:
        error(replace(equalized, clipping=clipping))
    return replace(min(distinct.values(), key=lambda each: errors[each.method]), errors=errors)


def method_named(words: str | None) -> Method | None:
    methods = starmap(Method, product(CLIPPINGS, _ALPHAS, _STRENGTHS))
    return next((method for method in methods if str(method) == words), None)
