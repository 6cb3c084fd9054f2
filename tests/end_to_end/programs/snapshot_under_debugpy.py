"""Needs a snapshot while debugpy's debugger is loaded."""

import pickle
import threading

import gymnasium as gym

import envherd

lock = threading.Lock()
try:
    envherd.VectorEnv([lambda: lock and gym.make("CartPole-v1")], start_timeout=20).close()
except pickle.PicklingError as error:
    print(error)
