"""Changes its globals between tasks, and exits while tasks are left."""

import time

import envherd

scale, table = 1, [1]


def inner():
    return scale


def outer():
    return inner()


def first():
    return table[0]


pool = envherd.Pool(1)
for scale in 2, 3:
    table[0] = scale
    print(pool.submit(outer).result(), pool.submit(first).result())
pool.submit(time.sleep, 0.5)
pool.submit(abs, -7).add_done_callback(lambda task: print(task.result()))
