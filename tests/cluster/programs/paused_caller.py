"""Prints a worker's pid and a new simulator's, for each line of input."""

import subprocess

from envs import scripted

import envherd


def simulator():
    return subprocess.Popen(["sleep", "600"], start_new_session=True).pid


envs = envherd.VectorEnv(scripted(1), backend="ray", ray_options={"node_timeout": 8})
while True:
    print(*envs.call("pid"), *envs.call("run", simulator), flush=True)
    input()
