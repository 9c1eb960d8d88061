import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import python_environment

# As bash itself calls the function, with the cursor in the last word.
PRESS_TAB = """
eval "$(tacticopt completion bash)"
compopt() { echo "files"; }
COMP_WORDS=(tacticopt "$@"); COMP_CWORD=$#
_tacticopt_completion tacticopt
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("words", "offered"),
    [
        (["ro"], ["rollback"]),
        (["search", "--max-m"], ["--max-memory"]),
        (["show", "--store", "store", "d"], ["demo"]),
        (["bench", "--store", "store", "demo", "./"], ["files"]),
        (["rollback", "--store", "nowhere", ""], []),
    ],
)
def test_bash_completes(tuned, tmp_path, words, offered):
    program = tmp_path / "tacticopt"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m tacticopt "$@"\n')
    program.chmod(0o755)
    done = subprocess.run(
        ["bash", "-c", PRESS_TAB, "bash", *words],
        cwd=tmp_path,
        env=python_environment(PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}"),
        capture_output=True,
        text=True,
    )
    assert (done.stdout.split(), done.stderr) == (offered, "")


@pytest.mark.parametrize(("shell", "word"), [("zsh", "compdef"), ("fish", "complete --no-files")])
def test_the_other_shells_get_their_own_script(tacticopt, shell, word):
    assert word in tacticopt("completion", shell).stdout
