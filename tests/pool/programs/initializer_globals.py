"""Its tasks read the globals that its initializer sets."""

import os

import envherd

env, state, scale = None, {}, 1


def prepare():
    global env, extra
    env, extra, state["pid"] = "built", scale, os.getpid()


def helper():
    return env, extra, state["pid"] == os.getpid(), scale


with envherd.Pool(1, initializer=prepare) as pool:
    scale = 2
    print(pool.submit(helper).result(), pool.submit(lambda: helper()).result(), env, state)
