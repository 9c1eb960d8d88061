"""Adapts Matplotlib's SVG for inlining in an HTML page with other charts."""

import re
from itertools import count
from xml.etree import ElementTree

from markupsafe import Markup

from tacticopt.core.text_part import printable
from tacticopt.report.html.charts.canvas import COLOURS, Drawing

_VARIABLES = {colour: f"var(--{role})" for role, colour in COLOURS.items()}
_LINK = "{http://www.w3.org/1999/xlink}href"
_COORDINATES = ("d", "x", "y", "transform")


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
