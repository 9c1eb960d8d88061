"""The oldest cuda-bindings that we allow, and the installed ones, on a stand-in for the driver."""

import sys
from importlib import metadata

import pytest

from tests.backends.tensorrt.bindings import CACHE, output_of, why_unavailable
from tests.conftest import ROOT, run_python, skip_outside_ci

OLDEST = "12.9.1"


@pytest.fixture(params=[pytest.param(OLDEST, marks=pytest.mark.downloads), "installed"])
def bindings(request):
    """Their version, and the folders that make them the ones that are imported."""
    if reason := why_unavailable(request.param):
        skip_outside_ci(reason)
    if request.param == "installed":
        return metadata.version("cuda-bindings"), []
    if sys.version_info >= (3, 14):
        pytest.skip("those have no wheel for this Python")
    folder = CACHE / f"cuda-{OLDEST}-py{sys.version_info.minor}"
    if not (folder / "cuda").exists():
        pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder)
        output_of(*pip, f"cuda-bindings=={OLDEST}")
    return OLDEST, [str(folder)]


def test_a_graph_is_edited_and_a_mig_instance_is_told_from_its_card(bindings, tmp_path):
    version, folders = bindings
    source, library = ROOT / "tests/fakes/libcuda.c", tmp_path / "libcuda.so.1"
    output_of("gcc", "-shared", "-fPIC", source, "-o", library, "-ldl")
    paths = {"PYTHONPATH": ":".join([*folders, str(ROOT)]), "LD_LIBRARY_PATH": str(tmp_path)}
    assert run_python("-m", "tests.gpu.on_a_stand_in_driver", **paths).json == {
        "bindings": version,
        "uuid": "GPU-11111111-1111-1111-1111-111111111111",
        "edge_data": 0,
        "removed": 0,
        "copied": "shape A",
        "tensorrt": "tensorrt-cu12==10.4.*",
    }
