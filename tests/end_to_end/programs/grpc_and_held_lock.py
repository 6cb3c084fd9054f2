"""Has a gRPC server, and a lock that another thread holds. A fork would hang."""

import concurrent.futures
import logging
import os
import threading

import grpc
import gymnasium as gym

import envherd

print("top level")
server = grpc.server(concurrent.futures.ThreadPoolExecutor(2))
port = server.add_insecure_port("127.0.0.1:0")
server.start()
grpc.channel_ready_future(grpc.insecure_channel(f"127.0.0.1:{port}")).result(60)
held = threading.Event()


def hold():
    logging.lastResort.acquire()
    held.set()
    threading.Event().wait()


threading.Thread(target=hold, daemon=True).start()
held.wait()


def make():
    with logging.lastResort.lock:
        return gym.make("CartPole-v1")


with envherd.VectorEnv([make] * 2) as envs:
    envs.reset()
    print(sum(envs.step(envs.action_space.sample())[1].sum() for _ in range(5)), flush=True)
os._exit(0)
