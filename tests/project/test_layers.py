"""Packages import only downwards, as docs/architecture.md lists them."""

import ast

import pytest

from tests.conftest import ROOT

BASE = {"gpu", "measure", "model", "store"}
MAY_IMPORT = {
    "core": set(),
    **{name: set() for name in BASE},
    "backends": {"gpu", "model"},
    "deploy": {"backends", "gpu", "store"},
    "tuning": {"backends", *BASE},
    "diagnose": {"backends", *BASE},
    "report": {"measure", "store"},
    "nightly": {"backends", "report", "tuning", *BASE},
    "cli": {"backends", "deploy", "diagnose", "nightly", "report", "tuning", *BASE},
}
PACKAGES = sorted(path.parent.name for path in ROOT.glob("tacticopt/*/__init__.py"))


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("tacticopt."))


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_point_downwards(package):
    files = (ROOT / "tacticopt" / package).rglob("*.py")
    imported = {name for path in files for name in imported_packages(path)}
    assert imported - {package, "core"} <= MAY_IMPORT[package]
