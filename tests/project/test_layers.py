"""Packages import only downwards, as docs/architecture.md lists them, and never in a cycle."""

import ast
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter

import pytest

from tests.conftest import ROOT

GRAPHS = {"model", "data", "accuracy", "reference", "quantization", "rewrites"}
ENGINES = {*GRAPHS, "gpu", "measure", "store", "backends", "hub"}
SEARCH = {*ENGINES, "workers", "frontends", "request", "cuts", "tuning"}
MAY_IMPORT = {
    **{name: set() for name in ("core", "gpu", "measure", "store", "model")},
    "data": {"model"},
    "accuracy": {"data", "measure"},
    "reference": {"model", "data"},
    "quantization": {"model", "data", "reference"},
    "rewrites": {"model", "reference", "quantization"},
    "backends": {"gpu", "model", "reference", "rewrites"},
    "workers": {"backends", "data", "gpu", "measure"},
    "hub": {"data", "store"},
    "frontends": {"model", "data", "store", "hub"},
    "request": {"accuracy", "backends", "data", "model", "reference"},
    "cuts": {*GRAPHS, "backends", "request", "store"},
    "tuning": SEARCH,
    "export": SEARCH,
    "serving": {"backends", "data", "store", "workers"},
    "deploy": {"backends", "frontends", "gpu", "store"},
    "diagnose": {*ENGINES, "cuts"},
    "report": {"measure", "store"},
    "nightly": {*SEARCH, "serving", "report"},
    "dropin": {*SEARCH, "deploy", "report"},
    "cli": {*SEARCH, "export", "serving", "deploy", "diagnose", "report", "nightly"},
}
# Within a package: the first never imports the second.
KEPT_APART = [
    ("backends.tensorrt.run", "backends.tensorrt.build"),
    ("tuning.strategy", "tuning.validation"),
    ("tuning.validation", "tuning.strategy"),
    ("rewrites.match", "rewrites.passes"),
    ("core.records", "core.arrays"),
]
MOST_MODULES = 20
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in ROOT.glob("tacticopt/*/**/*.py")
}
PACKAGES = sorted(path.parent.name for path in ROOT.glob("tacticopt/*/__init__.py"))


@cache
def imported_names(path):
    """Imports inside functions count too."""
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return names


def imported_modules(module):
    return imported_names(MODULES[module]) & MODULES.keys()


def modules_in(package):
    found = {module for module in MODULES if module.startswith(f"tacticopt.{package}.")}
    assert found, f"There is no package {package}."
    return found


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_point_downwards(package):
    own = modules_in(package)
    imported = {name.split(".")[1] for module in own for name in imported_modules(module)}
    assert imported - {package, "core"} <= MAY_IMPORT[package]


@pytest.mark.parametrize(("package", "other"), KEPT_APART)
def test_the_parts_of_a_package_stay_apart(package, other):
    forbidden = modules_in(other)
    assert [name for name in modules_in(package) if imported_modules(name) & forbidden] == []


def test_the_top_of_core_knows_nothing_of_models():
    inner = modules_in("core.records") | modules_in("core.arrays")
    assert [name for name in modules_in("core") - inner if imported_modules(name) & inner] == []


@pytest.mark.parametrize("top", ["tacticopt", "tests", "scripts", "benchmarks"])
def test_no_folder_has_more_than_20_modules(top):
    counts = Counter(path.parent for path in (ROOT / top).rglob("*.py"))
    assert counts
    assert {folder: count for folder, count in counts.items() if count > MOST_MODULES} == {}


def test_nothing_imports_a_test_file():
    names = {name for path in ROOT.glob("tests/**/*.py") for name in imported_names(path)}
    assert [name for name in names if name.startswith("tests.") and ".test_" in name] == []


def test_no_module_imports_itself_through_others():
    imports = {module: imported_modules(module) for module in MODULES}
    # Raises CycleError, with the cycle.
    assert set(TopologicalSorter(imports).static_order()) == set(MODULES)


def test_no_package_imports_anything_as_it_is_opened():
    packages = [module for module in MODULES if module.endswith(".__init__")]
    assert [name for name in packages if len(ast.parse(MODULES[name].read_bytes()).body) > 1] == []


def test_no_package_hides_a_public_function():
    assert {"load", "search"}.isdisjoint(PACKAGES)


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_has_its_tests_and_its_row_in_the_manual(package):
    assert any((ROOT / "tests" / package).glob("test_*.py"))
    assert f"\n| `{package}` |" in (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
