"""Waiting for another process."""

import time

from filelock import Timeout

from tacticopt.gpu.lock import device_lock
from tests.fakes.noisy import gpu_uuid


def wait_until(condition):
    for _ in range(2400):
        if condition():
            return
        time.sleep(0.05)
    raise AssertionError("it never happened")


def is_locked(suffix="lock"):
    try:
        with device_lock(gpu_uuid(), suffix).acquire(timeout=0):
            return False
    except Timeout:
        return True
