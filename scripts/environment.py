"""The checkout's virtual environment, `.venv`, made and filled with the standard library alone."""

import os
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit("tacticopt needs Python 3.10 or later. Run this script with a newer one.")

sys.path.insert(0, str(ROOT))
from tacticopt.gpu import presence  # noqa: E402


def run(*command: object, cure: str = "") -> None:
    words = [str(word) for word in command]
    print(f"+ {shlex.join(words)}", file=sys.stderr, flush=True)
    if status := subprocess.call(words, cwd=ROOT):
        print(cure, end="\n" if cure else "", file=sys.stderr)
        sys.exit(status)


def install(project: str, *requirements: str) -> None:
    """Install the checkout, with what this machine's GPU and driver call for."""
    if not (VENV / "pyvenv.cfg").exists() or not _has("pip"):
        # A Jetson's or a container's own TensorRT is the one to tune for.
        shares = ["--system-site-packages"] if find_spec("tensorrt") or presence.is_jetson() else []
        cure = "On Debian and Ubuntu, first run: sudo apt install python3-venv"
        run(sys.executable, "-m", "venv", *shares, VENV, cure=cure)
    wanted = ["--editable", project, *requirements, *gpu_requirements(_has("tensorrt"))]
    run(PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *wanted)


def gpu_requirements(has_tensorrt: bool) -> list[str]:
    """Nothing without a working driver: the search then says what is missing."""
    if not presence.has_nvidia_gpu() or presence.driver_cuda_version() is None:
        return []
    # A Jetson's TensorRT comes with JetPack, and the search says so if it is missing.
    is_wanted = not (has_tensorrt or presence.is_jetson())
    tensorrt = [presence.tensorrt_requirement("tensorrt")] if is_wanted else []
    return [presence.bindings_requirement(), *tensorrt]


def _has(module: str) -> bool:
    probe = f"import sys, importlib.util as u; sys.exit(u.find_spec({module!r}) is None)"
    return PYTHON.exists() and subprocess.call([PYTHON, "-c", probe]) == 0
