"""Unpack the Triton server of NVIDIA's nvidia-pytriton wheel into `.cache`, for tests on loopback.

Usage: python3 scripts/install_triton.py

The wheel has Triton's Python back end only. That gives empty outputs under NumPy 2, so NumPy 1.26
goes beside it, where only the server's own processes find it.
"""

import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PYTHON = "{}.{}".format(*sys.version_info)
FOLDER = Path(__file__).resolve().parent.parent / ".cache" / f"triton-py{PYTHON}"
REQUIREMENTS = ("nvidia-pytriton==0.7.0", "numpy==1.26.4")


def why_unavailable() -> str | None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "Triton's wheel needs Linux on x86-64"
    if sys.version_info >= (3, 13):
        return "Triton's Python back end needs NumPy 1.26, and so Python 3.12 or earlier"
    if not Path(*map(sysconfig.get_config_var, ("LIBDIR", "INSTSONAME"))).match("*.so*"):
        return "Triton's Python back end needs a Python with a shared library"
    return None


def install() -> None:
    FOLDER.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
        draft = Path(scratch, "triton")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        options = ["--no-deps", "--no-compile", "--only-binary=:all:", "--target", str(draft)]
        subprocess.run([*pip, *options, *REQUIREMENTS], check=True)
        server = draft / "pytriton" / "tritonserver"
        stub = server / "python_backend_stubs" / PYTHON / "triton_python_backend_stub"
        shutil.copy(stub, server / "backends" / "python")
        draft.rename(FOLDER)


if __name__ == "__main__":
    if reason := why_unavailable():
        print(f"{reason}, so its tests will be skipped.")
    elif not FOLDER.exists():
        install()
