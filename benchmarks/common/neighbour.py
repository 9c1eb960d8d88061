"""Another process on the GPU, for the timing benchmark.

Usage: python -m benchmarks.common.neighbour bursty|steady
It starts work at the first line on standard input, answers with a line, and ends when that closes.
"""

import os
import random
import sys
import threading
import time

from tacticopt.gpu.choice import open_driver

BYTES = 1 << 30


def main(kind: str) -> None:
    driver = open_driver(None, 0)
    if not sys.stdin.readline():
        return
    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    chance = random.Random(0)
    with driver.activate():
        stream, memory = driver.stream(), driver.allocate(BYTES)
        print("working", flush=True)
        while True:
            for _ in range(chance.randint(10, 60)):
                stream.fill(memory.address, BYTES, 1)
            stream.synchronize()
            if kind == "bursty":
                time.sleep(chance.uniform(0.005, 0.03))


if __name__ == "__main__":
    if sys.argv[1:] not in (["bursty"], ["steady"]):
        sys.exit(__doc__)
    main(sys.argv[1])
