"""An engine's inputs and outputs, as Triton sees them."""

from dataclasses import dataclass

from tacticopt.core.records.tensors import Shape, ShapeRange, TensorSpec

# The shape of each input, or the values of one that holds a shape.
Point = dict[str, Shape]


@dataclass(frozen=True)
class Port:
    # The engine's name for it, which is the model's unless an input is also an output.
    name: str
    spec: TensorSpec
    dtype: str
    # With the batch axis, and -1 for a size that varies.
    dims: Shape
    # The shapes that an input takes, or that an output has if the inputs have only one.
    accepted: ShapeRange | None
    # For an input that holds a shape: the range of its values.
    values: ShapeRange | None
    is_gpu: bool
    is_non_linear: bool

    @property
    def data_type(self) -> str:
        return f"TYPE_{self.dtype.upper().replace('FLOAT', 'FP')}"

    @property
    def is_shape(self) -> bool:
        return self.spec.holds_shape and self.is_gpu

    def is_open(self, axis: int) -> bool:
        """ONNX Runtime's model keeps an axis open that was tuned at one size."""
        declared = self.spec.dims[axis : axis + 1]
        return self.dims[axis] == -1 or not (
            self.is_gpu or isinstance(next(iter(declared), None), int)
        )

    def takes(self, axis: int, size: int) -> bool:
        if self.accepted:
            return self.accepted.min[axis] <= size <= self.accepted.max[axis]
        return self.dims[axis] in (-1, size)
