"""The systemd units and the workflow pass their own linters, and run real commands."""

import re
import shlex
import shutil
import subprocess

import pytest

from tacticopt.cli.main import cli
from tests.conftest import ROOT, skip_outside_ci

FOLDER = ROOT / "scripts/nightly"
COMMANDS = re.findall(
    r"(?m)(?:env|run:|xargs) tacticopt (.*)",
    "".join(path.read_text() for path in sorted(FOLDER.iterdir())),
)


@pytest.mark.parametrize(
    ("linter", "pattern"), [("systemd-analyze verify", "tacticopt-*"), ("actionlint", "*.yml")]
)
def test_the_linter_has_no_complaint(linter, pattern):
    program, *words = linter.split()
    if not shutil.which(program):
        skip_outside_ci(f"needs {program}")
    files = sorted(FOLDER.glob(pattern))
    done = subprocess.run([program, *words, *files], capture_output=True, text=True)
    # systemd only warns of a key that it does not know, and speaks of the system's own units too.
    about_ours = [line for line in done.stderr.splitlines() if "tacticopt" in line]
    assert (bool(files), done.returncode, done.stdout, about_ours) == (True, 0, "", [])


@pytest.mark.parametrize("line", COMMANDS)
def test_a_scheduled_command_is_valid(line):
    name, *words = shlex.split(line)
    names = ["a-name"] if name == "export" else []
    assert not cli.commands[name].make_context(name, [*words, *names]).args
