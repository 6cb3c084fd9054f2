"""Runs an actor with 16 MB of shared memory."""

import resource

import numpy as np

import envherd

resource.setrlimit(resource.RLIMIT_FSIZE, (16 << 20, 16 << 20))  # it caps the shared memory too


def act(actor):
    actor.send(np.arange(10_000_000))
    actor.send(actor.weights(wait=True))


with envherd.Actors(act, 1) as actors:
    print(np.array_equal(next(actors).data, np.arange(10_000_000)))
    try:
        actors.publish(np.ones(10_000_000))
    except envherd.ResourceLimitError as error:
        print(error)
    print(actors.publish("small"), next(actors).data)
