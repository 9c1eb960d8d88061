"""Calibration: measure the inputs of the quantizable nodes, and turn the statistics into scales.

The clipping, SmoothQuant's alpha and equalization's strength are chosen by simulation.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product, starmap
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tacticopt.core.arrays.saved_sets import Sets
from tacticopt.core.records.recipe import Calibration, Equalization, Site
from tacticopt.core.records.tensors import Array, ShapeRange
from tacticopt.model.graph import attributes
from tacticopt.model.ir_model import name_of, read_ir, stored_tensors
from tacticopt.quantization.cross_layer_equalization import Factors, equalizing_factors
from tacticopt.quantization.scales import CLIPPINGS, output_axis, smoothing_divisors
from tacticopt.quantization.sites import Place, find_places
from tacticopt.reference.activations import Activity, Channels, watch

_ALPHAS = (None, 0.5, 0.7, 0.9)
_STRENGTHS = (0.5, 0.75, 1.0)


@dataclass(frozen=True)
class Method:
    # A key of `CLIPPINGS`.
    clipping: str = "max"
    # SmoothQuant's alpha, if the inputs of matrix products are smoothed.
    alpha: float | None = None
    # The strength of cross-layer equalization.
    equalization: float = Equalization.strength

    def __str__(self) -> str:
        smoothing = "" if self.alpha is None else f", SmoothQuant with alpha {self.alpha:g}"
        is_usual = self.equalization == Equalization.strength
        strength = "" if is_usual else f", equalization of strength {self.equalization:g}"
        return f"{self.clipping} calibration{smoothing}{strength}"


_PLAIN = Method()


def calibrate(
    path: Path, sets: Sets, shapes: Mapping[str, ShapeRange] | None = None
) -> Calibration | None:
    """Max calibration, or None if ONNX Runtime cannot run the model."""
    return Calibrator(path, sets, shapes).calibration()


class Calibrator:
    """Runs the model once, and can then give the calibration of any method."""

    def __init__(
        self, path: Path, sets: Sets, shapes: Mapping[str, ShapeRange] | None = None
    ) -> None:
        """`shapes` are the engine's, whose optimum may be larger than the sets."""
        first = next(iter(sets), {})
        ranges = {name: each for name, each in (shapes or {}).items() if name in first}
        growths = (math.prod(each.opt) / max(1, first[name].size) for name, each in ranges.items())
        self._growth = max([1.0, *growths])
        self._model = read_ir(path)
        self._stored = stored_tensors(self._model)
        places = find_places(self._model)
        self._nodes = {node.name: node for node in self._model.graph}
        layouts: dict[str, Channels] = {}
        for place in places:
            if layout := self._channels(place):
                layouts.setdefault(place.tensor, layout)
        tensors = list(dict.fromkeys(place.tensor for place in places))
        activity = watch(read_ir(path), path.parent, tensors, sets, layouts) if places else {}
        self._has_run = activity is not None
        self._activity = activity or {}
        self._layouts = layouts
        self._places = [place for place in places if activity and self._is_worthwhile(place)]

    @property
    def can_equalize(self) -> bool:
        return bool(self._factors(Equalization(crosses_concat=True)))

    def calibration(self, method: Method = _PLAIN) -> Calibration | None:
        if not self._has_run:
            return None
        equalization = Equalization(method.equalization, crosses_concat=True)
        factors = self._factors(equalization)
        divisors = {} if method.alpha is None else self._divisors(factors, method.alpha)
        sites = (self._site(place, method, factors, divisors) for place in self._places)
        return Calibration(tuple(sites), str(method), equalization=equalization)

    def _factors(self, equalization: Equalization) -> dict[str, Factors]:
        peaks = {p.tensor: peaks for p in self._places if (peaks := self._peaks(p)) is not None}
        return equalizing_factors(self._model, peaks, equalization)

    def _site(
        self, place: Place, method: Method, factors: dict[str, Factors], divisors: dict[str, Array]
    ) -> Site:
        seen, node = self._activity[place.tensor], place.node
        peaks, smoothing = self._peaks(place), divisors.get(name_of(node))
        own = factors.get(place.partner or name_of(node), Factors())
        gains = own.read if place.has_weight else own.written
        gains = gains if smoothing is None else 1 / smoothing
        sample, peak = seen.sample, seen.peak
        if peaks is not None and gains is not None:
            sample, peak = sample * gains[seen.sample_channels], float((peaks * gains).max())
        # Attention's few large probabilities carry its result, and must not be clipped.
        limit = peak if place.kind == "attention" else CLIPPINGS[method.clipping](sample, peak)
        return Site(
            name_of(node),
            place.kind,
            place.position,
            limit,
            work=seen.size * (_uses(node, self._dims(node)) if place.has_weight else 0.0),
            means=_listed(None if peaks is None else seen.means),
            peaks=_listed(peaks),
            partner=place.partner,
            size=seen.size,
            smoothing=_listed(smoothing),
            tensor=place.tensor,
        )

    def _divisors(self, factors: dict[str, Factors], alpha: float) -> dict[str, Array]:
        """Products that read one tensor get the same divisors, so that they can share its Q/DQ."""
        readers: dict[str, list[Place]] = defaultdict(list)
        for place in self._places:
            if place.kind == "product" and name_of(place.node) not in factors:
                readers[place.tensor].append(place)
        divisors: dict[str, Array] = {}
        for places in readers.values():
            if (peaks := self._peaks(places[0])) is not None:
                nodes = [place.node for place in places if self._peaks(place) is not None]
                shared = smoothing_divisors(peaks, [*map(self._weight_peaks, nodes)], alpha)
                divisors |= {name_of(node): shared for node in nodes}
        return divisors

    def _weight_peaks(self, node: ir.Node) -> Array:
        weight = self._stored[node.inputs[1]].numpy()
        return np.asarray(np.abs(weight).max(axis=output_axis(node)))

    def _is_worthwhile(self, place: Place) -> bool:
        """A product of a single row uses no tensor core, so Q/DQ would only slow it."""
        seen: Activity = self._activity[place.tensor]
        is_one_row = place.kind == "product" and self._growth * seen.size <= self._width(place.node)
        return math.isfinite(seen.peak) and not is_one_row

    def _peaks(self, place: Place) -> Array | None:
        """The input's peaks by this node's channels. Another reader may see other channels."""
        is_own = (layout := self._channels(place)) and layout == self._layouts[place.tensor]
        return self._activity[place.tensor].peaks if is_own else None

    def _channels(self, place: Place) -> Channels | None:
        node = self._nodes[place.partner or name_of(place.node)]
        if place.kind == "attention" or attributes(node).get("transA"):
            return None
        is_product = place.kind == "product"
        return Channels(None, self._width(node)) if is_product else Channels(len(self._dims(node)))

    def _dims(self, node: ir.Node) -> Sequence[int]:
        return self._stored[node.inputs[1]].shape.numpy()

    def _width(self, product: ir.Node) -> int:
        return self._dims(product)[1 - output_axis(product)]


def _uses(node: ir.Node, dims: Sequence[int]) -> float:
    """The multiplications that each element of the input takes part in."""
    given = attributes(node)
    reach = math.prod(dims[2:]) / math.prod(given.get("strides", ()))
    return float(dims[output_axis(node)] * reach / given.get("group", 1))


def _listed(values: Array | None) -> tuple[float, ...]:
    return () if values is None else tuple(values.tolist())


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
