"""Signals its whole family, with and without a handler. The argument is `inherit`."""

import signal
import sys

import numpy as np
import psutil

import envherd

envs = envherd.make_vec("CartPole-v1", 2, inherit=sys.argv[1])
envs.reset()
for name in "SIGUSR2", "SIGHUP", "SIGTERM":
    signal.signal(signal.Signals[name], lambda *_: None)
    for process in psutil.Process().children(True):
        process.send_signal(signal.Signals[name])
    assert envs.get_attr("gravity") == envs.get_attr("gravity")
signal.signal(signal.SIGTERM, signal.SIG_DFL)
psutil.Process().children()[0].terminate()
try:
    while True:
        envs.step(np.zeros(2, int))
except envherd.WorkerCrashed as error:
    print(error)
