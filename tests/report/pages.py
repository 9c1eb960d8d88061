"""A report as its reader gets it."""

from collections import Counter, defaultdict
from html.parser import HTMLParser
from pathlib import Path

from tacticopt.report.html.page import render
from tacticopt.report.html.subjects import ReportSubject
from tacticopt.store.entry import Entry

_INLINE = {"a", "b", "code", "span"}


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.attributes = source, Counter(), defaultdict(list)
        self._parts, self._section, self._is_style = defaultdict(str), "", False
        self.feed(source)
        self.sections = {name: " ".join(text.split()) for name, text in self._parts.items()}
        self.text = " ".join(self.sections.values())

    def handle_starttag(self, tag, attrs):
        self.tags[tag] += 1
        self._is_style = tag == "style"
        for name, value in attrs:
            self.attributes[name].append(value)
        if tag in ("section", "article"):
            self._section = dict(attrs)["id"]
        if tag not in _INLINE:
            self._parts[self._section] += " "

    def handle_data(self, data):
        if not self._is_style:
            self._parts[self._section] += data


def page_of(record, **more):
    return Page(render(ReportSubject("demo", Entry(Path("key/gen-0002"), record), **more)))
