"""Waiting for another process."""

import time

from filelock import Timeout

from tacticopt.gpu.lock import device_lock


def wait_until(condition):
    for _ in range(2400):
        if condition():
            return
        time.sleep(0.05)
    raise AssertionError("it never happened")


def is_locked(identity="noisy-0"):
    try:
        with device_lock(identity).acquire(timeout=0):
            return False
    except Timeout:
        return True
