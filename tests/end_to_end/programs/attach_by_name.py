"""Workers attach to the program's shared memory by its name, and end."""

import sys
from multiprocessing import resource_tracker, shared_memory

import envherd


def attach(name):
    shared_memory.SharedMemory(name).close()
    # A tracker of this worker's own would be killed or not as the worker ends. Let it do its work for certain.
    if resource_tracker._resource_tracker._pid is not None:
        resource_tracker._resource_tracker._stop()


def own():
    segment = shared_memory.SharedMemory(create=True, size=8)
    shared_memory.SharedMemory(segment.name).close()
    segment.unlink()


with envherd.Pool(1, inherit=sys.argv[1]) as pool:
    segment = shared_memory.SharedMemory(create=True, size=8)
    pool.submit(attach, segment.name).result()
    pool.submit(own).result()
shared_memory.SharedMemory(segment.name).close()
segment.unlink()
