"""The execution contexts of a loaded engine, each lent to one call at a time."""

import threading
from collections import deque
from collections.abc import Hashable
from contextlib import ExitStack
from queue import SimpleQueue

from tacticopt.backends.protocol import Session
from tacticopt.core.forks import unless_forked

_REMEMBERED_CALLERS = 1024


class ContextPool:
    def __init__(self, first: Session, count: int) -> None:
        with ExitStack() as opened:
            opened.callback(first.close)
            self.sessions = [first]
            for _ in range(count - 1):
                self.sessions.append(first.new_context())
                opened.callback(self.sessions[-1].close)
            self.close = unless_forked(opened.pop_all().close)
        self._lock = threading.Lock()
        self._free = set(range(count))
        self._waiting: deque[SimpleQueue[int]] = deque()
        self._homes: dict[Hashable, int] = {}

    def take(self, caller: Hashable) -> int:
        """The index of a free context, once there is one. Callers are served in order.

        A caller gets the same context whenever that is free. It holds the CUDA graphs for the
        caller's shapes and addresses, and no other caller's asynchronous work is queued before it.
        """
        with self._lock:
            if free := self._free:
                if (home := self._homes.get(caller)) is None:
                    if len(self._homes) >= _REMEMBERED_CALLERS:
                        self._homes.clear()
                    home = self._homes[caller] = len(self._homes) % len(self.sessions)
                index = home if home in free else min(free)
                free.remove(index)
                return index
            turn: SimpleQueue[int] = SimpleQueue()
            self._waiting.append(turn)
        try:
            return turn.get()
        except BaseException:
            # Interrupted, perhaps just as a context was handed over.
            with self._lock:
                if turn in self._waiting:
                    self._waiting.remove(turn)
            if not turn.empty():
                self.give_back(turn.get())
            raise

    def give_back(self, index: int) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().put(index)
            else:
                self._free.add(index)
