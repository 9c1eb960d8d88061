"""The charts' shared canvas and style, and Matplotlib's SVG made fit for inlining in one page.

A chart is phone-wide; wide screens set them side by side.
"""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from io import StringIO
from itertools import count
from typing import Any, ParamSpec
from xml.etree import ElementTree

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator

from tacticopt.core.text import printable

P = ParamSpec("P")

_ROLES = "ink muted grid paper winner expert default good warn bad band"
# Placeholder colours, later replaced by CSS variables so that charts follow the colour scheme.
COLOURS = {role: f"#0102{number:02x}" for number, role in enumerate(_ROLES.split())}

# In points, which are the SVG's units.
WIDTH = 380
_POINTS_PER_INCH = 72
_TOP, _RIGHT, _BOTTOM = 26, 16, 40
_ROW = 40
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tacticopt",
    "text.parse_math": False,
    "font.size": 11.5,
    "text.color": COLOURS["ink"],
    "axes.titlesize": 11.5,
    "axes.titlelocation": "left",
    "axes.titlepad": 5,
    "axes.labelcolor": COLOURS["muted"],
    "axes.edgecolor": COLOURS["grid"],
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-9, 9),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "grid.color": COLOURS["grid"],
    "grid.linewidth": 0.6,
    "xtick.color": COLOURS["grid"],
    "xtick.labelcolor": COLOURS["muted"],
    "ytick.labelcolor": COLOURS["muted"],
    "ytick.left": False,
    "legend.frameon": False,
    "legend.handletextpad": 0.1,
    "legend.columnspacing": 0.8,
    "legend.borderaxespad": 0.1,
}

_VARIABLES = {colour: f"var(--{role})" for role, colour in COLOURS.items()}
_LINK = "{http://www.w3.org/1999/xlink}href"
_COORDINATES = ("d", "x", "y", "transform")


@dataclass(frozen=True)
class Drawing:
    svg: str
    tips: dict[str, str]


@dataclass
class Canvas:
    figure: Figure = field(default_factory=Figure)
    tips: dict[str, str] = field(default_factory=dict)

    def panels(self, count: int, height: int, left: int = 58, gap: int = 26) -> list[Axes]:
        """Vertically stacked axes. Margins are fixed, as a layout engine doubles the time."""
        total = _TOP + count * height + (count - 1) * gap + _BOTTOM
        self.figure.set_size_inches(WIDTH / _POINTS_PER_INCH, total / _POINTS_PER_INCH)
        boxes = (
            (left, total - _TOP - height - place * (height + gap), WIDTH - left - _RIGHT, height)
            for place in range(count)
        )
        panels = [
            self.figure.add_axes((x / WIDTH, y / total, w / WIDTH, h / total))
            for x, y, w, h in boxes
        ]
        for axes in panels:
            axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            axes.yaxis.set_major_locator(MaxNLocator(max(3, height // 40), steps=[1, 2, 5, 10]))
        return panels

    def rows(self, labels: Sequence[tuple[str, str]], unit: str) -> Axes:
        """Row N lies at y = N, under a name on the left and a figure on the right."""
        (axes,) = self.panels(1, _ROW * len(labels), left=_RIGHT)
        axes.set(ylim=(len(labels) - 0.6, -0.4), yticks=[], xlabel=unit)
        place = axes.get_yaxis_transform()
        for row, (name, figure) in enumerate(labels):
            axes.text(0, row - 0.3, _fitted(name, figure), transform=place)
            axes.text(1, row - 0.3, figure, transform=place, ha="right")
        return axes

    def tip(self, text: str) -> str:
        """The `gid` for an artist that shows this text under the pointer."""
        gid = f"tip-{len(self.tips)}"
        self.tips[gid] = text
        return gid


def _fitted(name: str, figure: str) -> str:
    """Truncate a name from the left until it fits in the row beside the figure."""

    def width(text: str) -> float:
        return text_to_path.get_text_width_height_descent(text, FontProperties(), False)[0]

    name = " ".join(printable(name).split())
    while width(f"{name}   {figure}") > WIDTH - 2 * _RIGHT:
        name = f"…{name[max(2, len(name) // 10) :]}"
    return name


def chart(draw: Callable[P, Canvas]) -> Callable[P, Drawing]:
    """Draws in the report's style, whatever the user's matplotlibrc says."""

    @wraps(draw)
    def drawn(*arguments: P.args, **keywords: P.kwargs) -> Drawing:
        with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
            # The browser draws the text, with its own fonts.
            warnings.filterwarnings("ignore", "Glyph .* missing")
            canvas, svg = draw(*arguments, **keywords), StringIO()
            canvas.figure.savefig(svg, format="svg", transparent=True)
        return Drawing(svg.getvalue(), canvas.tips)

    return drawn


class Inliner:
    """Numbers the charts of one page, whose ids must differ."""

    def __init__(self) -> None:
        self._numbers = count()

    def __call__(self, drawing: Drawing, description: str) -> Markup:
        root, prefix = ElementTree.fromstring(drawing.svg), f"c{next(self._numbers)}-"
        for element in list(root.iter()):
            element.tag = element.tag.rpartition("}")[2]
            if tip := drawing.tips.get(element.get("id", "")):
                title = ElementTree.Element("title")
                title.text = printable(tip)
                element.insert(0, title)
            _shrink(element)
            _adopt(element, prefix)
        for parent in list(root.iter()):
            # An inline SVG's style sheet would apply to the whole page.
            parent[:] = [child for child in parent if not _is_needless(child)]
        label = printable(description)
        root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": label}
        # Safe, since the serializer escapes every text and attribute.
        return Markup(ElementTree.tostring(root, encoding="unicode"))


def _is_needless(element: ElementTree.Element) -> bool:
    return element.tag in ("metadata", "style")


def _shrink(element: ElementTree.Element) -> None:
    element.tail = None
    if element.tag != "text":
        element.text = element.text if element.tag == "title" else None
    if element.tag == "g":
        element.attrib.pop("id", None)
    for name in _COORDINATES:
        if value := element.get(name):
            element.set(name, " ".join(re.sub(r"(\.\d)\d+", r"\1", value).split()))


def _adopt(element: ElementTree.Element, prefix: str) -> None:
    """Give an element the page's colours and font, and prefix its ids to keep them unique."""
    if style := element.get("style"):
        style = re.sub(r"#[0-9a-f]{6}", lambda colour: _VARIABLES.get(colour[0], "none"), style)
        element.set("style", re.sub(r"font(-size|-family)?: [^;]*;? ?", "", style))
    if name := element.get("id"):
        element.set("id", prefix + name)
    if link := element.attrib.pop(_LINK, None):
        element.set("href", link.replace("#", f"#{prefix}"))
    if clip := element.get("clip-path"):
        element.set("clip-path", clip.replace("#", f"#{prefix}"))
