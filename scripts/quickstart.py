"""Install tacticopt into `.venv`, with TensorRT if there is a GPU, and search a small model.

Usage: python3 scripts/quickstart.py [OPTIONS OF tacticopt search ...]
"""

import os
import sys

from environment import PYTHON, install, run

MODEL = "examples/classifier.onnx"

if __name__ == "__main__":
    install(".")
    run(PYTHON, "examples/make_model.py", MODEL)
    run(PYTHON, "-m", "tacticopt", "search", MODEL, "--trials", 6, *sys.argv[1:])
    activate = r".venv\Scripts\activate" if os.name == "nt" else ". .venv/bin/activate"
    print(f"\nNext: {activate} && tacticopt search your-model.onnx", file=sys.stderr)
