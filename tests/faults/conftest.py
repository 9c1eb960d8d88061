import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tacticopt.store.entry import Entry
from tacticopt.store.lookup import take_inventory
from tacticopt.store.names import Names
from tests.conftest import python_environment

# Signals, mounts and limits as Linux has them.
collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]

UNSHARE = ["unshare", "--map-root-user", "--mount", "sh", "-c"]


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("it never happened")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def started(*arguments, cwd):
    """In a process group of its own, as a terminal or a service manager has it."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=python_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def check_whole(store):
    """Every pointer, generation and name reads, and every file is what its record says."""
    assert "damaged" not in [item.status for item in take_inventory(store)]
    for slot in store.slots():
        assert not slot.has_entry or slot.current().folder in slot.generations()
        for generation in slot.generations():
            Entry.read(generation).verify_all()
    names = Names(store)
    for name in names.all():
        assert len(names.entries(name)) == len(names.namings(name))


@pytest.fixture
def after_mounting(tmp_path):
    """Runs a test module's function on the test's folder, in a process that has these mounts."""
    if subprocess.run(["env", *UNSHARE, "mount -t tmpfs disk ."], cwd=tmp_path).returncode:
        pytest.skip("needs a mount namespace")

    def run(mounts, function, *arguments):
        module = function.__module__
        call = f"{module}.{function.__name__}(*map(pathlib.Path, sys.argv[1:]))"
        code = f"import pathlib, sys, {module}; {call}"
        command = [f'{mounts} && exec "$@"', "sh", sys.executable, "-c", code, tmp_path, *arguments]
        done = subprocess.run(
            [*UNSHARE, *command], cwd=tmp_path, env=python_environment(), capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()

    return run
