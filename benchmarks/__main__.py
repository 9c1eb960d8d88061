"""Usage: python -m benchmarks NAME [ARGUMENTS]

Run it from the clone's root. `python -m benchmarks NAME --help` gives one benchmark's arguments.
"""

import ast
import sys
from importlib import import_module
from pathlib import Path

from tacticopt.core.errors import TacticoptError

PROGRAMS = {
    path.stem: path
    for folder in ("preparing", "programs", "parts")
    for path in sorted(Path(__file__).with_name(folder).glob("[!_]*.py"))
}


def summary(name: str) -> str:
    """Read without importing, since some programs need packages that others do not."""
    text = ast.get_docstring(ast.parse(PROGRAMS[name].read_text(encoding="utf-8"))) or ""
    return text.partition("\n")[0]


def main() -> int | None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(__doc__, *(f"{each:<15}{summary(each)}" for each in PROGRAMS), sep="\n")
        return 0
    if name not in PROGRAMS:
        sys.exit(f"There is no benchmark {name!r}. Give one of: {', '.join(PROGRAMS)}.")
    sys.argv = [f"python -m benchmarks {name}", *arguments]
    sys.stdout.reconfigure(line_buffering=True)
    try:
        return import_module(f"benchmarks.{PROGRAMS[name].parent.name}.{name}").main()
    except TacticoptError as error:
        sys.exit(str(error))
    except ModuleNotFoundError as error:
        sys.exit(f"The benchmark {name} needs the module {error.name}. Install its package.")


if __name__ == "__main__":
    sys.exit(main())
