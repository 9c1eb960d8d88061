"""Install tacticopt and its test tools into `.venv`, and run the tests.

Usage: python3 scripts/run_tests.py [OPTIONS OF pytest ...]
"""

import sys

from environment import PYTHON, install, presence, run

# TensorRT-RTX builds engines with no GPU. Where it has no wheel, the tests that need it skip.
RTX = (
    f"{presence.tensorrt_requirement('tensorrt-rtx')}==1.4.0.76; python_version < '3.14' "
    "and platform_machine in 'x86_64 AMD64' and sys_platform != 'darwin'"
)
IN_PARALLEL = ("-n", "auto", "--maxprocesses", 4, "--dist", "loadgroup")

if __name__ == "__main__":
    install(".[dev]", RTX)
    run(PYTHON, "-m", "pytest", *IN_PARALLEL, *sys.argv[1:])
