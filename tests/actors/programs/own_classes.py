"""Sends the script's own classes to an actor and back."""

import collections
import dataclasses

import envherd

Step = collections.namedtuple("Step", "weights reward")


@dataclasses.dataclass
class Weights:
    scale: int


def act(actor):
    actor.send(Step(actor.weights(), 1.5))


with envherd.Actors(act, 1, weights=Weights(3)) as actors:
    for message in actors:
        print(type(message.data) is Step, message.data == Step(Weights(3), 1.5))
