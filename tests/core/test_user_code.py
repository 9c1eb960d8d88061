import os
import re
import sys
from functools import partial

import pytest

from tacticopt.core import user_code
from tacticopt.core.user_code import code_sha256, import_function, name_of, running


def hashed(function):
    return code_sha256(function, name_of(function))


def compiled(source):
    exec(source, names := {"__name__": "mine"})
    return names["gate"]


class Within:
    def __init__(self, limit):
        self.limit = limit

    def __call__(self, a, b):
        return abs(a - b) < self.limit


@pytest.mark.parametrize(
    "make",
    [
        lambda n: lambda a, b: a - b < n,
        lambda n: lambda a, b, limit=n: a - b < limit,
        lambda n: partial(max, n),
        lambda n: Within(n),
        lambda n: Within(n).__call__,
        lambda n: compiled(f"def gate(a, b): return a < {n}"),
        lambda n: compiled(f"LIMITS = {{'a': {n}}}\ndef gate(a, b): return a < LIMITS['a']"),
        lambda n: compiled(f"def helper(): return {n}\ndef gate(a, b): return helper() or gate"),
        lambda n: compiled(f"N = {n}\ndef gate(a, b): return all(x < N for x in a)"),
        lambda n: compiled(f"class C:\n    limit = {n}\ndef gate(a, b): return C.limit"),
        lambda n: compiled(f"L = [{n}]\ndef gate(a, b):\n e = []\n e.append(L[0])\n return e"),
        lambda n: compiled(
            f"from types import SimpleNamespace as S\nc = S(inner=S(limits={{'y': {n}}}))\n"
            "def gate(a, b): return c.inner.limits['y']"
        ),
        lambda n: compiled(
            f"class G:\n def f(s): return s.limits[0]\ng = G()\ng.limits = [{n}]\ngate = g.f"
        ),
        lambda n: compiled(
            f"class G:\n    def f(s): return {n}\n    def __call__(s): return s.f()\ngate = G()"
        ),
    ],
)
def test_the_hash_follows_whatever_decides_the_answer(make):
    assert hashed(make(1)) == hashed(make(1)) != hashed(make(2))


def test_a_log_of_calls_is_not_hashed():
    calls = []

    def gate(a, b):
        calls.append(a)

    before = hashed(gate)
    gate(1, 2)
    assert hashed(gate) == before


def test_the_whole_file_of_a_named_function_counts(tmp_path):
    hashes = set()
    for limit in (1, 200):
        (tmp_path / "g.py").write_text(f"class C:\n    n = {limit}\ndef f(a, b): return C.n\n")
        hashes.add(code_sha256(import_function("g.py:f", "It", tmp_path), "g.py:f"))
    assert len(hashes) == 2


@pytest.mark.parametrize("where", ["top", "inside"])
def test_a_sibling_module_is_found_and_counts(tmp_path, where):
    line, hashes = f"import helper_{where}", set()
    lines = [line * (where == "top"), "def f():", f"    {line}", f"    return helper_{where}.LIMIT"]
    (tmp_path / "g.py").write_text("\n".join(lines))
    for limit in (1, 200):
        (tmp_path / f"helper_{where}.py").write_text(f"LIMIT = {limit}")
        hashes.add(code_sha256(function := import_function("g.py:f", "It", tmp_path), "g.py:f"))
    assert len(hashes) == 2
    with running("It failed", ""):
        assert function() in (1, 200)


@pytest.fixture
def forget_modules(monkeypatch):
    monkeypatch.setattr(user_code, "_folders", [])
    before = set(sys.modules)

    def forget():
        for name in set(sys.modules) - before:
            if name.startswith("mine"):
                del sys.modules[name]

    yield forget
    forget()


@pytest.mark.parametrize("has_init", [True, False])
@pytest.mark.parametrize(
    "source",
    [
        "import mine.metrics\ndef f(): return mine.metrics.error()",
        "def f():\n from mine.metrics import error\n return error()",
        "def f():\n import mine.metrics as m\n return m.error()",
        "def f():\n from mine import metrics\n return metrics.error()",
        "from mine import first\ndef f(): return first.error()",
        "from mine.lazy import error\ndef f(): return error()",
    ],
)
def test_an_edit_deep_in_the_users_package_counts(tmp_path, forget_modules, source, has_init):
    (package := tmp_path / "mine").mkdir()
    files = {"first": "from . import metrics\ndef error(): return metrics.error()"}
    files["lazy"] = "def error():\n from .metrics import error\n return error()"
    for name, text in (files | ({"__init__": ""} if has_init else {})).items():
        (package / f"{name}.py").write_text(text)
    (tmp_path / "g.py").write_text(source)
    hashes = []
    for limit in (1, 1, 200):
        (package / "metrics.py").write_text(f"def error(): return {limit}")
        hashes.append(code_sha256(import_function("g.py:f", "It", tmp_path), "g.py:f"))
        forget_modules()
    assert hashes[0] == hashes[1] != hashes[2]


def test_the_module_in_the_given_folder_wins(tmp_path, monkeypatch, forget_modules):
    for place in ("beside", "elsewhere"):
        (tmp_path / place).mkdir()
        (tmp_path / place / "mine_gate.py").write_text(f"def f(): return {place!r}")
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    path = list(sys.path)
    assert import_function("mine_gate:f", "It", tmp_path / "beside")() == "beside"
    assert sys.path == path


def test_a_module_that_was_edited_runs_its_new_code(tmp_path):
    for answer in (True, False):
        (tmp_path / "edited_gate.py").write_text(f"def f():\n    return {answer}\n")
        assert import_function("edited_gate:f", "It", tmp_path)() is answer


GATE = """
import enum, functools, math, os
from dataclasses import dataclass, field
from os.path import basename
from typing import NamedTuple

class Mode(enum.Enum):
    STRICT = 1

class Pair(NamedTuple):
    low: float = 0.0

@dataclass(frozen=True)
class Limits:
    most: float = 0.5
    others: list = field(default_factory=list)

@functools.lru_cache
def scale():
    return math.sqrt(4)

def make(limit, sizes=(1, 2)):
    def gate(a, b):
        errors = [abs(x - y) * scale() for x, y in zip(a, b) if basename("a") in {"a", "b"}]
        return max(errors) > limit + Limits().most + Pair().low + Mode.STRICT.value + sizes[0]
    return gate

gate = make(0.25)
first, second = (lambda a: a + 1), (lambda a: a + 2)
"""


def from_file(folder, text, name="gate"):
    (folder / "pinned.py").write_text(text)
    return code_sha256(import_function(f"pinned.py:{name}", "It", folder), "<callable>:gate")


def test_every_version_of_python_gives_the_same_hash(tmp_path):
    """Python 3.10, 3.11 and 3.12 gave this. Another value changes the keys in users' stores."""
    assert from_file(tmp_path, GATE).startswith("d690d458f4cff910")


@pytest.mark.parametrize("text", ["sqrt(4)", "= 0.5", "STRICT = 1", "= 0.0", "make(0.25)"])
def test_an_edit_of_what_a_function_reaches_counts(tmp_path, text):
    edited = GATE.replace(text, re.sub(r"\d+(?!\.)", "77", text, count=1))
    assert from_file(tmp_path, GATE) != from_file(tmp_path, edited)


def test_lambdas_of_one_line_differ(tmp_path):
    assert from_file(tmp_path, GATE, "first") != from_file(tmp_path, GATE, "second")


def test_code_that_still_runs_is_not_taken_for_its_edited_file(tmp_path):
    (tmp_path / "pinned.py").write_text("def gate(a): return a + 1")
    stale = import_function("pinned.py:gate", "It", tmp_path)
    edited = from_file(tmp_path, "def gate(a): return a + 200")
    assert code_sha256(stale, "<callable>:gate") != edited


@pytest.mark.parametrize("place", ["quickly_edited.py", "quickly_edited"])
def test_an_edit_that_keeps_the_size_and_the_time_is_run(tmp_path, monkeypatch, place):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.delitem(sys.modules, "quickly_edited", raising=False)
    path = tmp_path / "quickly_edited.py"
    for limit in (1, 2):
        path.write_text(f"def limit():\n    return {limit}\n")
        os.utime(path, (1e9, 1e9))
        assert import_function(f"{place}:limit", "It", tmp_path)() == limit
