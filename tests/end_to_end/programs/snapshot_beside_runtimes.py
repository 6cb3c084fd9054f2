"""Starts the runtime that the argument names, and then needs snapshots. Prints what becomes of each."""

import multiprocessing
import pickle
import sys
import threading
import warnings

import gymnasium as gym

import envherd

lock = threading.Lock()
name = sys.argv[1]

if name == "JAX":
    import jax.numpy as jnp

    def start():
        return float(jnp.ones(3).sum())

elif name == "gRPC":
    import grpc

    def start():
        return grpc.insecure_channel("unix:nowhere")

else:
    import torch

    def start():
        torch.cuda.is_initialized = lambda: True  # there need be no GPU
        return torch.device("cuda")


def plain():
    with lock:
        return gym.make("CartPole-v1")


def using():
    start()
    return plain()


def outcome(factory):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            with envherd.VectorEnv([factory], start_timeout=30) as envs:
                envs.reset()
        except pickle.PicklingError as error:
            assert f"started {name}" in str(error) and "'lock'" in str(error), error
            return "refused"
    return "warned" if any(f"started {name}" in str(each.message) for each in said) else "ran"


print(outcome(using))
started = start()
print(outcome(using), outcome(plain))
queue = multiprocessing.get_context("fork").Queue()
with envherd.Pool(1) as pool:
    assert pool.submit(abs, -1).result() == 1
    print(f"uses {name}" in str(pool.submit(start).exception(30)))
