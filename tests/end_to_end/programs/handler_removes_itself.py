"""Its family sees a signal late. The arguments are `inherit`, and whether the handler is set first."""

import signal
import sys

import psutil

import envherd


def handle(*_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


if sys.argv[2] == "True":
    signal.signal(signal.SIGTERM, handle)
with envherd.make_vec("CartPole-v1", 2, inherit=sys.argv[1]) as envs:
    envs.reset()
    signal.signal(signal.SIGTERM, handle)
    fork_server = psutil.Process(envs.stats()[0].pid).parent()
    late = psutil.Process().children(True) if sys.argv[2] == "True" else [fork_server]
    for process in late:
        process.suspend()
        while process.status() != psutil.STATUS_STOPPED:
            pass
        process.terminate()
    signal.raise_signal(signal.SIGTERM)
    for process in late:
        process.resume()
    while fork_server.status() != psutil.STATUS_SLEEPING:
        pass
    print(envs.get_attr("gravity"), envs.get_attr("gravity"))
