"""A stand-in for a Unity player: no Unity, but the real gRPC protocol, through ML-Agents' own protobuf classes.

It is less tidy than a real player on purpose: when Python goes away without a goodbye it stays, so that
tests can tell whether it was ended.
"""

import argparse
import io
import json
import os
import random
import struct
import sys
import time
import uuid

import grpc
from mlagents_envs.communicator_objects import command_pb2, observation_pb2
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_to_external_pb2_grpc import UnityToExternalProtoStub

# What comes on this channel is sent back, unless it is one of the orders in `Player.obey`.
ECHO = uuid.UUID(int=7)
PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
STATS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")


class Agent:
    """Sees a cue of -1 or 1, and is paid 1 over an episode for always answering with its sign; -1 for never."""

    def __init__(self, number, behavior, length, period, rng):
        self.number, self.behavior, self.length, self.period, self.rng = number, behavior, length, period, rng
        self.begin()

    def begin(self):
        self.age, self.reward, self.cue = 0, 0.0, self.rng.choice((-1, 1))

    def act(self, action):
        answer = action.continuous_actions[0] if self.behavior == "Walker" else action.discrete_actions[0] - 0.5
        self.reward = (1 if answer * self.cue > 0 else -1) / self.length
        self.age, self.cue = self.age + 1, self.rng.choice((-1, 1))

    def report(self, output, gravity):
        info = output.rl_output.agentInfos[f"{self.behavior}?team=0"].value.add()
        info.id, info.reward, info.done = self.number, self.reward, self.age == self.length
        info.observations.add(name="cue", shape=[3], float_data={"data": [self.cue, self.age / self.length, gravity]})
        if self.behavior == "Looker":
            from PIL import Image

            picture = io.BytesIO()
            Image.new("RGB", (84, 84), (self.number, self.age, 128 + 100 * self.cue)).save(picture, "PNG")
            camera = info.observations.add(name="camera", shape=[3, 84, 84], compression_type=observation_pb2.PNG)
            camera.compressed_data = picture.getvalue()
            info.action_mask.extend([False, self.age == 1])


class Player:
    """The scene "cue" has 8 Choosers. In "crowd", Walkers come and go, and later a Looker joins, who decides less."""

    def __init__(self, arguments):
        self.arguments, self.gravity, self.announced, self.outgoing, self.steps = arguments, 0.0, set(), b"", 0
        to_file = arguments.logFile not in (None, "-")
        self.log = open(arguments.logFile, "w", buffering=1) if to_file else sys.stdout  # noqa: SIM115

    def say(self, text):
        print(text, file=self.log, flush=True)

    def trace(self, **facts):
        if self.arguments.trace:
            with open(os.path.join(self.arguments.trace, f"{os.getpid()}.jsonl"), "a") as file:
                file.write(json.dumps(facts) + "\n")

    def spawn(self, behavior, length, period=1):
        self.born += 1
        self.agents.append(Agent(self.born, behavior, length, period, self.rng))

    def reset(self):
        self.agents, self.born, self.clock = [], 0, 0
        for _ in range(8 if self.arguments.scene == "cue" else 2):
            self.spawn(*(("Chooser", 5) if self.arguments.scene == "cue" else ("Walker", self.rng.randint(3, 6))))

    def step(self, actions):
        self.clock, self.steps = self.clock + 1, self.steps + 1
        queues = {name: iter(each.value) for name, each in actions.items()}
        for agent in self.asking:
            agent.act(next(queues[f"{agent.behavior}?team=0"]))
        if self.arguments.scene == "crowd":
            if self.rng.random() < 0.4:
                self.spawn("Walker", self.rng.randint(3, 6))
            if self.clock == 2:
                self.spawn("Looker", 4, period=2)
        if self.steps % 50 == 0:
            self.trace(steps=self.steps)
            self.post(STATS, struct.pack("<i", 13) + b"StandIn/Steps" + struct.pack("<fi", self.steps, 1))

    def post(self, channel, data):
        self.outgoing += channel.bytes_le + struct.pack("<i", len(data)) + data

    def read_mail(self, data):
        while data:
            channel, (size,) = uuid.UUID(bytes_le=data[:16]), struct.unpack_from("<i", data, 16)
            message, data = data[20 : 20 + size], data[20 + size :]
            self.trace(channel=str(channel), message=message.hex())
            if channel == PARAMETERS:
                (self.gravity,) = struct.unpack("<f", message[-4:])
            elif channel == ECHO:
                self.obey(message.decode())

    def obey(self, order):
        verb, _, rest = order.partition(" ")
        if verb == "crash":
            self.say(rest)
            os._exit(3)
        elif verb == "await":
            while not os.path.exists(rest):
                time.sleep(0.01)
        else:
            self.post(ECHO, order.encode())

    def observe(self):
        message = UnityMessageProto(header={"status": 200})
        output, self.asking = message.unity_output, []
        for agent in list(self.agents):
            if self.clock % agent.period:
                continue
            agent.report(output, self.gravity)
            if agent.age == agent.length:
                if agent.behavior == "Walker":
                    self.agents.remove(agent)
                    continue
                agent.begin()
                agent.report(output, self.gravity)
            self.asking.append(agent)
        for name in sorted(set(output.rl_output.agentInfos) - self.announced):
            self.announced.add(name)
            discrete = {"num_discrete_actions": 1, "discrete_branch_sizes": [2]}
            spec = {"num_continuous_actions": 2} if name.startswith("Walker") else discrete
            output.rl_initialization_output.brain_parameters.add(brain_name=name, is_training=True, action_spec=spec)
        output.rl_output.side_channel, self.outgoing = self.outgoing, b""
        return message

    def play(self):
        port = self.arguments.mlagents_port
        self.trace(pid=os.getpid(), worker=os.getppid(), port=port, arguments=sys.argv[1:])
        self.say(f"stand-in player {os.getpid()} is loading its scene")
        if self.arguments.fail == "start":
            self.obey("crash libvulkan.so.1: cannot open shared object file")
        if self.arguments.fail == "silence":
            time.sleep(3600)
        channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        exchange = UnityToExternalProtoStub(channel).Exchange
        hello = UnityMessageProto(header={"status": 200})
        greeting = hello.unity_output.rl_initialization_output
        greeting.name, greeting.communication_version, greeting.package_version = "StandIn", "1.5.0", "3.0.0"
        greeting.capabilities.baseRLCapabilities = greeting.capabilities.trainingAnalytics = True
        seed = exchange(hello).unity_input.rl_initialization_input.seed
        self.rng = random.Random(seed)
        self.trace(seed=seed)
        if self.arguments.fail == "handshake":
            self.obey("crash the scene has no Academy")
        reply = exchange(UnityMessageProto(header={"status": 200}))
        while reply.header.status == 200:
            orders = reply.unity_input.rl_input
            self.read_mail(orders.side_channel)
            if orders.command == command_pb2.RESET:
                self.reset()
            else:
                self.step(orders.agent_actions)
            reply = exchange(self.observe())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--mlagents-port", type=int, required=True)
    parser.add_argument("-logFile")
    parser.add_argument("--scene", choices=["cue", "crowd"], default="cue")
    parser.add_argument("--fail", choices=["start", "handshake", "silence"])
    parser.add_argument("--trace", help="a folder for what it has seen")
    try:
        Player(parser.parse_known_args()[0]).play()
    except grpc.RpcError as error:
        # A goodbye can be overtaken by the server's shutdown, which cancels the call.
        if "Cancelling all calls" not in str(error.details()) and error.code() != grpc.StatusCode.CANCELLED:
            time.sleep(3600)


if __name__ == "__main__":
    main()
