"""The start of a script that forks."""

# Each child ends as an ordinary program does. An alarm would end one that hangs.
PRELUDE = """
import gc, importlib.util, multiprocessing, os, signal, sys, threading
import numpy as np
import tacticopt

X = {"x": np.ones((2, 16), "f")}

def in_a_child(work):
    if not (child := os.fork()):
        signal.alarm(100)
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0, work.__name__

def occupy(engine):
    '''Every context is in a call, and a `close` waits for them, until the result is called.'''
    inside, may_end = threading.Semaphore(0), threading.Event()
    for session in engine._pool.sessions:
        session.run = lambda x, run=session.run: (inside.release(), may_end.wait(), run(x))[2]
    threads = [threading.Thread(target=engine, args=[X], daemon=True) for _ in range(2)]
    for thread in threads:
        thread.start()
        inside.acquire()
    engine._closing.acquire()
    return lambda: (engine._closing.release(), may_end.set(), [each.join() for each in threads])

def refusal(call):
    try:
        call(X)
    except tacticopt.InputError as error:
        return str(error)
"""
