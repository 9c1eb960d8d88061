"""What pip makes of the declared dependencies."""

import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.conftest import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LINUX = {"sys_platform": "linux"}


def required(extras=(), **machine):
    texts = [PROJECT["dependencies"], *(PROJECT["optional-dependencies"][e] for e in extras)]
    every = (Requirement(text) for group in texts for text in group)
    return [each for each in every if not each.marker or each.marker.evaluate(machine)]


@pytest.mark.parametrize(
    ("kernel", "python", "newest"),
    [
        ("5.15.148-tegra", "3.10", "12.9.4"),
        ("6.8.12-tegra", "3.12", "13.4.0"),
        ("5.15.0-119-generic", "3.10", "13.4.0"),
    ],
)
def test_jetpack_6_gets_bindings_that_its_driver_can_time_with(kernel, python, newest):
    machine = required(platform_release=kernel, python_version=python, **LINUX)
    limits = [each.specifier for each in machine if each.name == "cuda-bindings"]
    allowed = (v for v in ("13.4.0", "12.9.4") if all(v in limit for limit in limits))
    assert next(allowed) == newest


def test_the_extra_for_ray_has_its_client_and_locks_do_not_wait_for_ever():
    by_name = {each.name: each for each in required(["ray"])}
    assert by_name["ray"].extras == {"client"}
    assert Version("3.20.3") not in by_name["filelock"].specifier


@pytest.mark.slow
@pytest.mark.downloads
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the oldest have no wheels for this Python")
def test_the_oldest_of_everything_install_together_and_search(tmp_path, model):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stdout + done.stderr

    oldest = [
        f"{each.name}=={bound.version}"
        for each in required(["ray"])
        for bound in each.specifier
        if bound.operator == ">="
    ]
    run(sys.executable, "-m", "venv", "oldest")
    python, path = tmp_path / "oldest/bin/python", model("attention")
    run(python, "-m", "pip", "install", "--only-binary=:all:", f"{ROOT}[ray]", *oldest)
    run(python, "-I", "-c", "import tacticopt.workers.cluster.connection, ray.util.client.worker")
    options = ("--backend", "cpu", "--trials", "2", "--dim", "tokens=8")
    run(python, "-I", "-m", "tacticopt", "search", path, *options)
    run(python, "-I", "-m", "tacticopt", "report", path)
