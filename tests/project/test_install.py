"""A new user's first command, then the package as a wheel and a git URL install it."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from tests.conftest import ROOT

pytestmark = [pytest.mark.downloads, pytest.mark.xdist_group("install")]

SHIPPED = (
    "tacticopt",
    "scripts",
    "examples",
    "pyproject.toml",
    "README.md",
    "LICENSE",
    ".gitignore",
)


def run(*command, cwd):
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def lend_dependencies(site_packages):
    """Link in what the project declares and no more, since installing it again takes minutes."""
    wanted, lent = [*metadata.requires("tacticopt")], set()
    while wanted:
        needed = Requirement(wanted.pop())
        if needed.name in lent or (needed.marker and not needed.marker.evaluate({"extra": ""})):
            continue
        lent.add(needed.name)
        package = metadata.distribution(needed.name)
        wanted += package.requires or ()
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():
                (site_packages / name).symlink_to(package.locate_file(name))


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    """A clone on which the quick start has run. Its environment has no test tools."""
    clone = tmp_path_factory.mktemp("a clone")
    for name in SHIPPED:
        if (ROOT / name).is_dir():
            ignored = shutil.ignore_patterns("__pycache__", "*.onnx")
            shutil.copytree(ROOT / name, clone / name, ignore=ignored)
        else:
            shutil.copy(ROOT / name, clone)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Clone"]):
        run("git", *words, cwd=clone)
    run(sys.executable, "-m", "venv", ".venv", cwd=clone)
    lend_dependencies(next(clone.glob(".venv/**/site-packages")))
    screen = run(sys.executable, "scripts/quickstart.py", "--backend", "cpu", cwd=clone)
    programs = clone / ".venv" / ("Scripts" if os.name == "nt" else "bin")
    return SimpleNamespace(clone=clone, screen=screen, programs=programs)


def test_the_quick_start_ends_on_a_line_that_loads_the_engine(fresh):
    line = fresh.screen.partition("Load it")[2].strip().splitlines()[0]
    inputs = "{'image': numpy.zeros((1, 3, 96, 96), 'f')}"
    script = f"import numpy, tacticopt\n{line}\nprint(engine({inputs})['logits'].shape)"
    assert run(fresh.programs / "python", "-c", script, cwd=fresh.clone).strip() == "(1, 10)"


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_it_runs_outside_the_checkout(fresh, origin, tmp_path):
    python = fresh.programs / "python"
    requirement = f"git+{fresh.clone.as_uri()}"
    if origin == "wheel":
        # By way of the source distribution, which is how a release is built.
        run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=fresh.clone)
        (requirement,) = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", "--no-deps", "--force-reinstall", requirement, cwd=tmp_path)
    home = run(python, "-c", "import tacticopt; print(tacticopt.__file__)", cwd=tmp_path)
    assert "site-packages" in home
    assert Path(home.strip()).with_name("py.typed").exists()

    model = fresh.clone / "examples" / "classifier.onnx"
    search = ("search", model, "--backend", "cpu", "--trials", 1, "--json")
    assert json.loads(run(fresh.programs / "tacticopt", *search, cwd=tmp_path))["status"] == "tuned"
    assert json.loads(run(python, "-m", "tacticopt", *search, cwd=tmp_path))["status"] == "cached"
    run(python, "-m", "tacticopt", "report", model, cwd=tmp_path)
    assert "<svg" in (tmp_path / "classifier-report.html").read_text(encoding="utf-8")
