"""Packages import only downwards, as docs/architecture.md lists them, and never in a cycle."""

import ast
from graphlib import TopologicalSorter

import pytest

from tests.conftest import ROOT

GRAPHS = {"model", "data", "accuracy", "reference", "quantization", "rewrites"}
ENGINES = {*GRAPHS, "gpu", "measure", "store", "backends"}
SEARCH = {*ENGINES, "workers", "frontends", "tuning"}
MAY_IMPORT = {
    **{name: set() for name in ("core", "gpu", "measure", "store", "model")},
    "data": {"model"},
    "accuracy": {"data", "measure"},
    "reference": {"model", "data"},
    "quantization": {"model", "data", "reference"},
    "rewrites": {"model", "reference", "quantization"},
    "backends": {"gpu", "model", "reference", "rewrites"},
    "workers": {"backends", "data", "gpu", "measure"},
    "frontends": {"model", "data", "store"},
    "tuning": SEARCH,
    "serving": {"backends", "store", "workers"},
    "deploy": {"backends", "frontends", "gpu", "store"},
    "diagnose": ENGINES,
    "report": {"measure", "store"},
    "nightly": {*SEARCH, "serving", "report"},
    "cli": {*SEARCH, "serving", "deploy", "diagnose", "report", "nightly"},
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in ROOT.glob("tacticopt/*/**/*.py")
}
PACKAGES = sorted(path.parent.name for path in ROOT.glob("tacticopt/*/__init__.py"))


def imported_modules(module):
    """Imports inside functions count too."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return names & MODULES.keys()


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_point_downwards(package):
    own = [module for module in MODULES if module.split(".")[1] == package]
    imported = {name.split(".")[1] for module in own for name in imported_modules(module)}
    assert imported - {package, "core"} <= MAY_IMPORT[package]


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
