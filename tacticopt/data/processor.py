"""A pretrained model's tokenizer, image processor and class names, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from tacticopt.core.errors import InputError
from tacticopt.core.user_code import Function


@dataclass(frozen=True)
class TextRecipe:
    # The content of a tokenizer.json.
    tokenizer: str
    # What the tokenizer returns, such as input_ids.
    inputs: tuple[str, ...]
    pad_id: int
    # The number of tokens at which the library cuts a text, if it has one.
    longest: int | None
    pads_left: bool = False
    cuts_left: bool = False
    pad_type_id: int = 0
    # What sentence-transformers does to every text.
    prompt: str = ""
    lowercases: bool = False


@dataclass(frozen=True)
class PictureRecipe:
    # The width and height of the result, and those from which it is cropped.
    size: tuple[int, ...]
    resized: tuple[int, ...]
    # Whether a picture is scaled to cover `resized`, and not stretched to it.
    keeps_aspect: bool
    # Pillow's number of the filter.
    resample: int
    # By channel: the model's value is the pixel times the factor, plus the term.
    factors: tuple[float, ...]
    terms: tuple[float, ...]
    is_bgr: bool = False
    # Whether a crop's odd margin is rounded down, and not to the even number as by torchvision.
    rounds_down: bool = False
    # Whether the library gives each picture a size of its own, as for a detector.
    size_varies: bool = False


@dataclass(frozen=True)
class Recipes:
    text: TextRecipe | None = None
    picture: PictureRecipe | None = None
    # The id of each class name. A class may have several.
    classes: dict[str, int] = field(default_factory=dict)
    # False for a model that embeds a text or marks its tokens, so that a text has no class.
    classifies_texts: bool = True
    # The cause and the cure, if the model's own preprocessing cannot be repeated.
    refusal: tuple[str, ...] = ()


class Processor:
    """`--preprocess hf:ID`. Nothing is fetched or read until texts or pictures need it."""

    def __init__(self, name: str, read: Callable[[], Recipes]) -> None:
        # With its revision.
        self.name, self._read = name, read

    @cached_property
    def recipes(self) -> Recipes:
        return self._read()

    def for_texts(self) -> TextRecipe:
        if recipe := self.recipes.text:
            return recipe
        raise self._lacking("tokenizer")

    def for_pictures(self) -> PictureRecipe:
        if recipe := self.recipes.picture:
            return recipe
        raise self._lacking("image processor")

    def _lacking(self, what: str) -> InputError:
        if self.recipes.refusal:
            return InputError(*self.recipes.refusal)
        return InputError(
            f"{self.name} has no {what}.",
            "Check that --inputs is of the kind that the model takes. Or name a model that has "
            "one, with --preprocess hf:ID.",
        )


Preprocess = str | Function | Processor
