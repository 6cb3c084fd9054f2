"""Has many things open as a snapshot is taken, and then closes them."""

import fcntl
import multiprocessing
import os
import socket
import subprocess
import sys
import threading

import gymnasium as gym

import envherd

queue = multiprocessing.get_context("fork").Queue()
reached, reached_end = os.pipe()


def make():
    queue.put(1)
    os.write(reached_end, b"!")
    return gym.make("CartPole-v1")


def main():
    encoder = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    reader, writer = os.pipe()
    other = subprocess.Popen(["cat"], stdin=reader)
    server = socket.create_server(("127.0.0.1", 0))
    address = server.getsockname()
    stop = threading.Event()
    threading.Thread(target=lambda held: stop.wait(), args=(server,), daemon=True).start()
    with open("lock", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        workers = envherd.Pool(1) if sys.argv[1] == "pool" else envherd.VectorEnv([make])
    with workers:
        if sys.argv[1] == "pool":
            workers.submit(lambda: queue.put(1)).result()
        else:
            assert os.read(reached, 1) == b"!"
        assert queue.get(timeout=20) == 1
        encoder.stdin.close()
        encoder.wait(20)
        os.close(writer)
        other.wait(20)
        server.close()
        socket.create_server(address).close()
        with open("lock", "w") as again:
            fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)


main()
