"""A worker process's entry point. It reads jobs and writes answers as JSON lines.

A line that is a string is the phase of the running job.
It is run as `python -m tacticopt.workers.worker`.
"""

import json
import os
import queue
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any, get_type_hints

from tacticopt.core.children import become_child
from tacticopt.core.errors import TacticoptError, disk_errors
from tacticopt.core.records.progress import BUILD_WATCHER
from tacticopt.core.serial import from_json, to_json
from tacticopt.workers.jobs import Jobs, Setup, find_job


def main() -> None:
    answers = os.fdopen(become_child(), "w", encoding="utf-8")
    writing = threading.Lock()

    def send(message: object) -> None:
        with writing:
            print(json.dumps(message), file=answers, flush=True)

    BUILD_WATCHER.set(lambda phase, seconds: send(phase))
    lines: queue.Queue[str] = queue.Queue()
    threading.Thread(target=_listen, args=(lines,), daemon=True).start()
    setup = from_json(Setup, json.loads(lines.get()))
    jobs = None
    while True:
        message = json.loads(lines.get())
        answer: dict[str, Any]
        try:
            with disk_errors():
                jobs = jobs or Jobs(setup)
                answer = {"result": _do(jobs, message["job"], message["argument"])}
        except TacticoptError as error:
            answer = {"error": type(error).__name__, "cause": error.cause, "cure": error.cure}
        except Exception as error:
            # The log may lie on a full disk.
            with suppress(OSError):
                traceback.print_exc()
            cause = "out of memory" if isinstance(error, MemoryError) else repr(error)
            answer = {"error": "BackendError", "cause": cause, "cure": ""}
        send(answer)


def _do(jobs: Jobs, name: str, argument: object) -> Any:
    job = find_job(name)
    *_, argument_type, _ = get_type_hints(job).values()
    try:
        return to_json(job(jobs, from_json(argument_type, argument)))
    finally:
        jobs.turns.give_back()


def _listen(lines: queue.Queue[str]) -> None:
    """Queue stdin's lines, and exit when the pipe closes so that no worker outlives its driver."""
    for line in sys.stdin:
        lines.put(line)
    os._exit(0)


if __name__ == "__main__":
    main()
