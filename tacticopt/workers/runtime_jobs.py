"""Worker jobs of higher packages, which need only the runtime and go by their import path."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar

from tacticopt.backends.protocol import Runtime
from tacticopt.workers.job_specs import JobSpec
from tacticopt.workers.jobs import Jobs

A = TypeVar("A", bound=JobSpec)
R = TypeVar("R")


def runtime_job(function: Callable[[Runtime, A], R]) -> Callable[[Jobs, A], R]:
    """Let a module's function be submitted to a worker as a method of `Jobs` is."""

    @wraps(function)
    def job(jobs: Jobs, argument: A) -> R:
        return function(jobs._runtime, argument)

    job.__name__ = f"{function.__module__}:{function.__name__}"
    return job


def find_job(name: str) -> Callable[[Jobs, Any], Any]:
    module, _, function = name.rpartition(":")
    job: Callable[[Jobs, Any], Any] = getattr(import_module(module) if module else Jobs, function)
    return job
