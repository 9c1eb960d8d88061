"""Ctrl-C and SIGTERM, made to land at the moments where Python would print a traceback."""

import json
import os
import signal
import subprocess

import pytest

from tacticopt.core.children import Child
from tests.faults.conftest import started

# The real command line, with one more command. It runs one of these functions, then blocks.
LANDINGS = """
import atexit, logging, multiprocessing, os, signal, sys, threading, time, weakref
import click
from tacticopt.cli import interrupts
from tacticopt.cli.main import cli, main

number, landing = int(sys.argv[1]), sys.argv[2]
sys.argv[1:] = ["work", "--json"]
# So that the watchdog cannot stand in for an interrupt that was lost.
interrupts._GRACE_S = 3600

def send(*_):
    signal.raise_signal(number)

class Thing:
    pass

def weakref_callback():
    thing = Thing()
    reference = weakref.ref(thing, send)
    del thing

def destructor():
    type("Dying", (), {"__del__": send})()

def swallowed():
    try:
        send()
    except BaseException:
        pass

def another_thread():
    threading.Thread(target=send).start()

def printed_by_native_code():
    try:
        send()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        logging.getLogger("tacticopt").exception("failed")
        raise ImportError("numpy failed to import") from None

def failures_in_the_cleanup():
    try:
        send()
    finally:
        type("HalfMade", (), {"__del__": lambda self: self.missing})()
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()

def again_and_again():
    atexit.register(send)
    try:
        send()
    finally:
        send()

def whole_group_with_forked_workers():
    # One idle worker holds the queue's lock. A second could be stopped just as it takes that lock,
    # before its `with` has begun, and only the watchdog ends the pool's wait for it.
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(abs, range(4))
        while not pool._inqueue._rlock._semlock._is_zero():
            time.sleep(0.01)
        time.sleep(0.01)
        os.killpg(0, number)
        time.sleep(3600)

def exit_handler():
    atexit.register(lambda: (send(), time.sleep(3600)))
    sys.exit()

def joining_threads():
    def linger():
        threading.main_thread().join()
        signal.pthread_kill(threading.main_thread().ident, number)
        time.sleep(3600)
    threading.Thread(target=linger).start()
    sys.exit()

def forked_worker_alone():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[3600])
    child.start()
    os.kill(child.pid, number)
    child.join()
    sys.exit(child.exitcode + number)

@cli.command(context_settings={"ignore_unknown_options": True})
@click.argument("rest", nargs=-1)
def work(rest):
    try:
        globals()[landing]()
        time.sleep(3600)
    finally:
        print("cleaned up", file=sys.stderr)

main()
"""
# Signals itself from a weakref callback, as the module that it is told of is imported.
STARTING = """
import runpy, sys, _signal, _weakref

class Finder:
    def find_spec(self, name, *_):
        if name == module:
            thing = Finder()
            reference = _weakref.ref(thing, lambda _: _signal.raise_signal(number))
            del thing

number, module = int(sys.argv[1]), sys.argv[2]
sys.meta_path.insert(0, Finder())
sys.argv[1:] = ["list", "--json"]
runpy.run_module("tacticopt", run_name="__main__")
"""


def outcome(script, number, landing, folder):
    with started("-c", script, int(number), landing, cwd=folder) as process:
        answer, said = process.communicate(timeout=120)
    return process.returncode, answer, [line for line in said.splitlines() if line]


@pytest.mark.parametrize(
    ("landing", "number"),
    [
        ("weakref_callback", signal.SIGINT),
        ("destructor", signal.SIGTERM),
        ("swallowed", signal.SIGINT),
        ("another_thread", signal.SIGTERM),
        ("printed_by_native_code", signal.SIGINT),
        ("failures_in_the_cleanup", signal.SIGINT),
        ("again_and_again", signal.SIGINT),
        ("whole_group_with_forked_workers", signal.SIGINT),
    ],
)
def test_an_interrupt_cleans_up_and_says_so_once(landing, number, tmp_path):
    status, answer, said = outcome(LANDINGS, number, landing, tmp_path)
    assert said == ["cleaned up", "Error: Interrupted."]
    assert status == json.loads(answer)["exit_status"] == 130


@pytest.mark.parametrize("landing", ["exit_handler", "joining_threads"])
def test_an_interrupt_cuts_the_exit_short(landing, tmp_path):
    assert outcome(LANDINGS, signal.SIGINT, landing, tmp_path) == (130, "", ["cleaned up"])


def test_a_signal_to_a_forked_worker_is_not_the_commands(tmp_path):
    ended = outcome(LANDINGS, signal.SIGTERM, "forked_worker_alone", tmp_path)
    assert ended == (0, "", ["cleaned up"])


@pytest.mark.parametrize(
    ("module", "number"),
    [
        ("tacticopt.core.errors", signal.SIGINT),
        ("click", signal.SIGTERM),
        ("tacticopt.store.store", signal.SIGINT),
    ],
)
def test_an_interrupt_during_the_imports_is_quiet(module, number, tmp_path):
    status, answer, said = outcome(STARTING, number, module, tmp_path)
    assert (status, json.loads(answer)["exit_status"], said) == (130, 130, ["Error: Interrupted."])


def test_a_child_ignores_signals_from_its_very_start(tmp_path, monkeypatch):
    (tmp_path / "slow_starter.py").write_text(
        "input()\nfrom tacticopt.core.children import become_child\nbecome_child()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    child = Child("slow_starter", stdin=subprocess.PIPE, stderr=subprocess.PIPE)
    for number in (signal.SIGINT, signal.SIGTERM):
        os.kill(child.process.pid, number)
    _, said = child.process.communicate(b"\n")
    child.stop()
    assert (child.process.returncode, said) == (0, b"")
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())
