"""Choosing the calibration method and SmoothQuant's alpha by their simulated error."""

from collections.abc import Callable
from dataclasses import replace

from tacticopt.core.recipe import Calibration
from tacticopt.quantization.calibration import Calibrator, Method
from tacticopt.quantization.clipping import CLIPPINGS

_ALPHAS = (None, 0.5, 0.7, 0.9)


def least_error_calibration(
    calibrator: Calibrator, error_of: Callable[[Calibration], float]
) -> Calibration:
    """Coordinate search: alpha first, since smoothing changes what there is to clip."""
    errors: dict[str, float] = {}
    distinct: dict[tuple[float, ...], Calibration] = {}

    def error(method: Method) -> float:
        found = calibrator.calibration(method) or Calibration()
        # Methods that give the same scales, as smoothing does without a product, are run once.
        found = distinct.setdefault(tuple(site.peak for site in found.sites), found)
        if found.method not in errors:
            errors[found.method] = error_of(found)
        return errors[found.method]

    smoothed = min((Method(alpha=alpha) for alpha in _ALPHAS), key=error)
    for clipping in CLIPPINGS:
        error(replace(smoothed, clipping=clipping))
    return replace(min(distinct.values(), key=lambda each: errors[each.method]), errors=errors)


def method_named(words: str | None) -> Method | None:
    methods = (Method(clipping, alpha) for clipping in CLIPPINGS for alpha in _ALPHAS)
    return next((method for method in methods if str(method) == words), None)
