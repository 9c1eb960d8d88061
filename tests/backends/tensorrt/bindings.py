"""NVIDIA's real Python bindings, made importable without TensorRT's libraries.

The bindings are used as published. The few symbols that they link to are given bodies that abort,
which is enough to list classes and enums, and for nothing else.
"""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from filelock import FileLock

CACHE = Path(__file__).parents[3] / ".cache" / "bindings"
REQUIREMENTS = {
    "8.6": "tensorrt-bindings==8.6.1",
    "10.16": "tensorrt-cu12-bindings==10.16.1.11",
    "11.4": "tensorrt-cu12-bindings==11.4.0.106",
}


def why_unavailable(version):
    if sys.platform != "linux" or not all(map(shutil.which, ("gcc", "ldd", "readelf"))):
        return "needs Linux with gcc and binutils"
    if version == "8.6" and sys.version_info >= (3, 12):
        return "TensorRT 8.6 has no bindings for this Python"
    return None


def output_of(*command):
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


def prepare(version):
    """The folder to put on both PYTHONPATH and LD_LIBRARY_PATH."""
    folder = CACHE / f"{version}-py{sys.version_info.minor}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "ready").exists():
            pip = (sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:")
            output_of(*pip, "--dest", folder, REQUIREMENTS[version])
            with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
                wheel.extractall(folder)
            _write_libraries(folder)
            (folder / "ready").touch()
    return folder


def _write_libraries(folder):
    extension = next(folder.glob("tensorrt_bindings/tensorrt*.so"))
    needed = [
        line.split("[")[1].rstrip("]")
        for line in output_of("readelf", "--dynamic", extension).splitlines()
        if "NEEDED" in line and "[libnv" in line
    ]
    undefined = [
        line.split()[2].rstrip(",")
        for line in output_of("ldd", "-r", extension).splitlines()
        if line.startswith("undefined symbol:")
    ]
    ours = [symbol for symbol in undefined if not symbol.lstrip("_").startswith("Py")]
    source = folder / "absent.c"
    source.write_text(
        "#include <stdlib.h>\n"
        + "".join(f"void {symbol}(void) {{ abort(); }}\n" for symbol in ours)
    )
    for library in needed:
        output_of("gcc", "-shared", "-fPIC", source, "-o", folder / library)
