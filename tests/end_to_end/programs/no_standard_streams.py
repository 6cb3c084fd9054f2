"""Runs as a daemon might: without standard streams, and with SIGPIPE at its default."""

import os
import signal

import envherd

signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.closerange(0, 3)
with envherd.Pool(1, retries=1) as pool, envherd.make_vec("CartPole-v1", max_restarts=1) as envs:
    pool.submit(print, "into the void").result()
    import psutil

    worker = psutil.Process(envs.stats()[0].pid)
    while worker.status() != psutil.STATUS_SLEEPING:
        pass
    worker.kill()
    worker.wait()
    envs.reset()
    open("done", "w").close()
