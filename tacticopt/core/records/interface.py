"""An engine's inputs and outputs, where `--input-type` and `--output-type` change the model's.

A request, a dataset and the reference are in the model's types and layout. Engines, and the input
sets that are stored with them, are in the interface's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from tacticopt.core.records.request import InputType, Request
from tacticopt.core.records.tensors import (
    Arrays,
    ModelInfo,
    Shape,
    ShapeRange,
    TensorSpec,
    TokenMask,
    accepted_range,
)

# The options' words, and NumPy's.
DTYPES = {"fp32": "float32", "fp16": "float16", "uint8": "uint8"}
WORDS = {dtype: word for word, dtype in DTYPES.items()}

_Size = TypeVar("_Size")


@dataclass(frozen=True, kw_only=True)
class PixelSpec(TensorSpec):
    """A model's float input whose values are 8-bit pixels, scaled."""

    pixels: InputType


def channels_last(dims: tuple[_Size, ...]) -> tuple[_Size, ...]:
    return (*dims[:-3], *dims[-2:], dims[-3])


def picture_channels(
    spec: TensorSpec, ranges: Mapping[str, ShapeRange]
) -> tuple[int | None, int] | None:
    """If the input may hold pictures: its channel axis from the end, if any, and its channels."""
    dims = spec.dims
    if shapes := ranges.get(spec.name):
        pairs = zip(shapes.min, shapes.max, strict=True)
        dims = tuple(low if low == high else None for low, high in pairs)
    if len(dims) not in (3, 4):
        return None
    for axis in (-3, -1):
        if isinstance(size := dims[axis], int) and (size == 3 or (size, len(dims)) == (1, 4)):
            return axis, size
    if len(dims) == 3:
        return None, 1
    # Hugging Face's exporter leaves even the channels dynamic.
    return None if shapes or isinstance(dims[1], int) else (-3, 3)


def in_engine_layout(request: Request) -> Request:
    """The request as if the model itself had the engine's inputs."""
    moved = {name for name, kind in request.input_types.items() if kind.is_transposed}
    if not moved:
        return request

    def move(name: str, shape: Shape) -> Shape:
        return channels_last(shape) if name in moved else shape

    shapes = {
        name: ShapeRange(*(move(name, shape) for shape in (each.min, each.opt, each.max)))
        for name, each in request.shapes.items()
    }
    served = (
        replace(each, shapes={name: move(name, shape) for name, shape in each.shapes.items()})
        for each in request.served
    )
    return replace(request, shapes=shapes, served=tuple(served), input_types={})


def in_model_layout(ranges: dict[str, ShapeRange], request: Request) -> dict[str, ShapeRange]:
    """An engine's shapes as the model has them."""
    return ranges | {
        name: ShapeRange(*((*s[:-3], s[-1], *s[-3:-1]) for s in (each.min, each.opt, each.max)))
        for name, each in ranges.items()
        if name in request.input_types and request.input_types[name].is_transposed
    }


def with_pixels(
    specs: tuple[TensorSpec, ...], types: Mapping[str, InputType]
) -> tuple[TensorSpec, ...]:
    """The model's inputs, marked so that made-up ones are pictures and given ones may be pixels."""
    pictures = {name: kind for name, kind in types.items() if kind.is_pixels}
    return tuple(
        PixelSpec(**vars(spec), pixels=pictures[spec.name]) if spec.name in pictures else spec
        for spec in specs
    )


@dataclass(frozen=True)
class Interface:
    model: ModelInfo
    request: Request

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        types = self.request.input_types
        return tuple(
            _retyped(spec, types[spec.name]) if spec.name in types else spec
            for spec in self.model.inputs
        )

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        types = self.request.output_types
        return tuple(replace(s, dtype=types.get(s.name, s.dtype)) for s in self.model.outputs)

    @property
    def shapes(self) -> dict[str, ShapeRange]:
        return in_engine_layout(self.request).shapes

    @property
    def ignored_padding(self) -> TokenMask | None:
        """Under `--ignore-padding`, the mask, with the outputs that are zero where it hides."""
        return self.model.mask if self.request.ignore_padding else None

    @property
    def model_inputs(self) -> tuple[TensorSpec, ...]:
        """What a dataset for this engine is read or made up for."""
        return with_pixels(self.model.inputs, self.request.input_types)

    def to_engine(self, arrays: Arrays) -> Arrays:
        # Imported late, since listing a store needs no NumPy.
        from tacticopt.core.records.input_types import to_engine

        types = self.request.input_types
        return {n: to_engine(n, a, types[n]) if n in types else a for n, a in arrays.items()}

    def to_model(self, arrays: Arrays) -> Arrays:
        """The values that the model's first layers see, when the engine is given these."""
        from tacticopt.core.records.input_types import to_model

        types, dtypes = self.request.input_types, {s.name: s.dtype for s in self.model.inputs}
        return {n: to_model(a, types[n], dtypes[n]) if n in types else a for n, a in arrays.items()}

    def describe(self) -> list[tuple[str, str, str]]:
        """The role, name and form of each input of dynamic shape, and of each retyped tensor."""
        shapes, request = self.shapes, self.request
        forms = {name: str(each) for name, each in shapes.items()}
        for spec in self.inputs:
            if kind := request.input_types.get(spec.name):
                scaled = f" in HWC; the engine scales it as {request.preprocess}" * kind.is_pixels
                forms[spec.name] = f"{accepted_range(spec, shapes)}, {kind.dtype}{scaled}"
        rows = [("Input", *pair) for pair in forms.items()]
        outputs = dict(request.output_types)
        if mask := self.ignored_padding:
            zeros = f"zero where {mask.name} hides a token"
            for name in mask.outputs:
                outputs[name] = f"{outputs[name]}, {zeros}" if name in outputs else f"is {zeros}"
        return rows + [("Output", *pair) for pair in outputs.items()]


def _retyped(spec: TensorSpec, kind: InputType) -> TensorSpec:
    dims = channels_last(spec.dims) if kind.is_transposed else spec.dims
    return replace(spec, dtype=kind.dtype, dims=dims)
