"""Steps two players after a line of input. The argument is the player's path."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

from envherd.unity import UnityEnvs

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits "ignore"
server = grpc.server(ThreadPoolExecutor(1))  # a caller in which gRPC is at work
server.add_insecure_port("127.0.0.1:0")
server.start()
envs = UnityEnvs(sys.argv[1], 2)
envs.reset()
print("ready", flush=True)
input()
for _ in range(20):
    envs.step([{}, {}])
print([row.steps for row in envs.stats()])
