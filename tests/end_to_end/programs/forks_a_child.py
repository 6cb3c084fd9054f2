"""Forks children that use the envs, and then goes on with them."""

import os
import sys

import numpy as np

import envherd

envs = envherd.make_vec("CartPole-v1", 2)
envs.reset(seed=0)
envs.step(np.zeros(2, int))
for use in (lambda: None, envs.close, lambda: envs.step(np.ones(2, int)), envs.reset):
    if os.fork() == 0:
        try:
            use()
        except envherd.WorkerError as error:
            print("forked child" in str(error))
        sys.exit()
    os.wait()
print(envs.step(np.zeros(2, int))[1], envs.get_attr("_elapsed_steps"))
