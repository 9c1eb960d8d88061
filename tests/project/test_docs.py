"""The manual agrees with the program."""

import re
import shlex

import pytest

import tacticopt
from benchmarks.__main__ import PROGRAMS
from tacticopt.backends.call_knobs import SHAPE_BUCKETS
from tacticopt.backends.cpu.builder import cpu_knobs
from tacticopt.backends.tensorrt import knobs
from tacticopt.cli.main import cli
from tacticopt.core.records.knobs import Knob, format_value
from tacticopt.rewrites.registry import REWRITES
from tests.conftest import ROOT
from tests.project.texts import PAGES, TEXTS

COMMANDS = [line for text in TEXTS.values() for line in re.findall(r"(?m)^tacticopt .*", text)]
KNOBS = [*(knob for knob in vars(knobs).values() if isinstance(knob, Knob)), *cpu_knobs(2)]
KNOBS += [SHAPE_BUCKETS, *(spec.as_knob() for spec in REWRITES)]


def anchors(text):
    titles = re.findall(r"(?m)^#+ (.*)", text)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    links = [(page, to) for page, text in TEXTS.items() for to in re.findall(r"\]\((.*?)\)", text)]
    reached = {ROOT / "README.md", ROOT / "engines/README.md"}
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), f"{page.name}: {link}"
        assert not anchor or anchor in anchors(TEXTS[target]), f"{page.name}: {link}"
        reached.add(target)
    assert reached >= set(PAGES)


@pytest.mark.parametrize("line", [line for line in COMMANDS if line.split()[1] in cli.commands])
def test_an_example_is_a_valid_command(line):
    _, name, *words = shlex.split(line, comments=True)
    assert not cli.commands[name].make_context(name, words).args


def test_every_option_is_documented():
    options = {p.opts[0] for c in cli.commands.values() for p in c.params if p.opts[0][0] == "-"}
    assert options <= set(re.findall(r"--[a-z0-9-]+", " ".join(TEXTS.values())))


@pytest.mark.parametrize("knob", KNOBS, ids=lambda knob: knob.name)
def test_a_knob_is_listed_with_its_values(knob):
    table = TEXTS[ROOT / "docs/searching.md"] + TEXTS[ROOT / "docs/rewrites.md"]
    (cell,) = re.findall(rf"(?m)^\| `{knob.name}` \|(.*?)\|", table)
    assert {format_value(value) for value in knob.values} <= set(re.findall(r"[\w-]+", cell))


@pytest.mark.parametrize("name", cli.commands)
def test_a_commands_help_has_valid_examples(name):
    command = cli.commands[name]
    examples = re.findall(rf"(?<!`)tacticopt {name}\b([^>)\n]*)", command.help)
    assert examples
    for words in examples:
        assert not command.make_context(name, shlex.split(words)).args


def test_every_public_name_is_documented():
    page = TEXTS[ROOT / "docs/python.md"]
    assert [name for name in tacticopt.__all__ if name not in page] == ["__version__"]


def test_every_benchmark_has_a_line_and_no_page_names_another():
    listed = re.findall(r"(?m)^\| `(\w+)` \|", TEXTS[ROOT / "benchmarks/README.md"])
    assert set(listed) == set(PROGRAMS)
    named = re.findall(r"python -m benchmarks ([a-z_]+)", " ".join(TEXTS.values()))
    assert set(named) <= set(PROGRAMS)
