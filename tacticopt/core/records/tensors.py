"""Descriptions of a model and its tensors, which do not need the onnx package."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tacticopt.core.files import sha256_file, sha256_model

Shape = tuple[int, ...]
# A size, the name of a dynamic dimension, or None for an unnamed dynamic dimension.
Dim = int | str | None
Selection = Literal["topk", "nms"]
Spelling = Literal["opset", "local functions", "sizes of 0"]
# Hides a position in a mask that is added to the scores, and fits FP16.
HIDDEN_SCORE = -10_000


if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    # Looking into the store needs no NumPy, whose import would be a fifth of a long `list`.
    Array = Any
Arrays = dict[str, Array]


class DeviceView(NamedTuple):
    """A non-owning view of an array in GPU memory."""

    address: int
    shape: Shape
    dtype: str
    # In bytes; None for C order.
    strides: Shape | None = None


@dataclass(frozen=True)
class InputRole:
    """What an input stands for, which says what values are plausible for it."""

    # "length": how many frames count. That is `value` times the size of the input `source` along
    #   `axis`, or with no source `value` itself. What the graph does not tell is None.
    # "size": a picture's height and width.  "rate": a sample rate of `value`.
    # "raw": pixels or samples that the graph divides by `value`.
    # "angle": a time or a position, whose sine is taken at `value` times it.
    # "grid": coordinates from -1 to 1.  "divisor", "positive": no other values make sense.
    # "biased": a constant is added before anything else, so that it cannot be too quiet.
    # "mask": it hides nothing where it holds `value`.
    # "index": it is looked up, so that a guess may lie outside the table.
    # "peaked": scores or maps, a few layers ahead of a search for their maxima.
    kind: str
    value: float | None = None
    source: str | None = None
    axis: int | None = None


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    dims: tuple[Dim, ...]
    # A shape tensor: an input whose values decide the shapes of other tensors.
    holds_shape: bool = False
    # For an input that indexes a table, such as an embedding: the number of rows.
    table_rows: int | None = None
    # An output whose rows were picked by score, so that near-ties may change their order.
    selection: Selection | None = None
    # A description that lacks it still describes the same input.
    role: InputRole | None = field(default=None, compare=False)

    @property
    def is_dynamic(self) -> bool:
        return not all(isinstance(dim, int) for dim in self.dims)

    @property
    def is_mask(self) -> bool:
        """Not by its values, since made-up whole numbers are 0 and 1 too."""
        kind = self.role.kind if self.role else ""
        if kind == "length" or self.table_rows:
            return False
        return kind == "mask" or "mask" in self.name.lower() or self.dtype == "bool"

    @property
    def shows_at_zero(self) -> bool:
        """For a mask."""
        if self.role and self.role.kind == "mask":
            return self.role.value == 0
        return self.dtype == "bool" and "pad" in self.name.lower()

    @property
    def is_one_per_sample(self) -> bool:
        return all(dim == 1 for dim in self.dims[1:])


@dataclass(frozen=True)
class ShapeRange:
    """The shapes that an engine accepts for one input, or the values for a shape tensor."""

    min: Shape
    opt: Shape
    max: Shape

    def contains(self, shape: Shape) -> bool:
        return len(shape) == len(self.opt) and all(
            low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=True)
        )

    def __str__(self) -> str:
        if self.min == self.max:
            return format_shape(self.opt)
        return f"{format_shape(self.min)} to {format_shape(self.max)}"


@dataclass(frozen=True)
class TokenMask:
    """The input that tells a text's tokens from its padding. Its axes are texts and tokens."""

    name: str
    # The value that hides a position. If it is negative, so does any lower one.
    fill: int = 0
    # The value that shows one in full. None if every other does, as among a text's tokens.
    showing: int | None = 1
    # The inputs whose dynamic sizes, but for the first, have nothing to do with the mask's.
    other_lengths: tuple[str, ...] = ()
    # The inputs that the attentions get for each token, and such outputs with their ranks.
    inputs: tuple[str, ...] = ()
    outputs: dict[str, int] = field(default_factory=dict, hash=False)
    # Whether most of the model's products could run on packed rows.
    can_pack: bool = False


@dataclass(frozen=True)
class Whole:
    """The user's model, of which `--from` or `--outputs` took a part."""

    path: str
    model: "ModelInfo"


@dataclass(frozen=True)
class ModelInfo:
    file_name: str
    # Hashes of the ONNX file with its external data, of the file alone, and of the bare graph.
    sha256: str
    file_sha256: str
    graph_sha256: str
    weight_files: tuple[str, ...]
    size_bytes: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    operators: tuple[str, ...]
    # The float type that the model computes in as given, and that of its Q/DQ pairs if any.
    precision: str
    quantized: str | None = None
    # Whether the model needs the TensorRT 8 parser workarounds.
    has_shorthands: bool = False
    # For each graph rewrite's knob, whether the model has its pattern.
    rewrites: dict[str, bool] = field(default_factory=dict, hash=False)
    # For each rewrite whose pattern could not be looked for, the reason.
    unchecked_rewrites: dict[str, str] = field(default_factory=dict, hash=False)
    # The operators outside ONNX's standard, each as `domain::name`.
    custom_operators: tuple[str, ...] = ()
    # Whether any weight or Cast is FP16 or BF16, and whether the weights are pruned 2:4.
    has_halves: bool = False
    has_sparse_weights: bool = False
    mask: TokenMask | None = None
    whole: Whole | None = None
    # What some parser refuses or misreads in the file as it is.
    refused_spellings: tuple[Spelling, ...] = ()

    @property
    def given(self) -> "ModelInfo":
        """The model whose file the user has."""
        return self.whole.model if self.whole else self


def format_shape(dims: tuple[Dim, ...]) -> str:
    """Sizes as `--shapes` takes them. Names would run into the x, so they get a list."""
    if all(isinstance(dim, int) for dim in dims):
        return "x".join(map(str, dims)) or "scalar"
    return f"[{', '.join('?' if dim is None else str(dim) for dim in dims)}]"


def accepted_range(spec: TensorSpec, ranges: dict[str, ShapeRange]) -> ShapeRange:
    """The shapes (never the values) that an input may take."""
    if spec.name in ranges and not spec.holds_shape:
        return ranges[spec.name]
    shape = tuple(dim for dim in spec.dims if isinstance(dim, int))
    return ShapeRange(shape, shape, shape)


def is_file_of(model: ModelInfo, path: Path) -> bool:
    """Whether the file, with the weights beside it, has this very model's content."""
    return sha256_model(sha256_file(path), path.parent, model.weight_files) == model.sha256
