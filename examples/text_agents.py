"""Plays many episodes of TextArena's Mastermind at once, each in an asyncio task with an env to itself.

    pip install . textarena
    python examples/text_agents.py --episodes 200 --envs 16

The agent is scripted: no language model is called. It stands where a model's client would, reads the same prompt,
and sleeps to imitate a model's latency. To use a model, replace the body of `ask_agent`.

With --hang-every 50, the env hangs in every 50th episode. It is killed, and the episode is played in a new one.
"""

import argparse
import asyncio
import itertools
import random
import re
import statistics
import time

import textarena

import envherd

CODES = list(itertools.permutations(range(1, 7), 4))
FEEDBACK = re.compile(r"Submitted \[([\d ]+)\]\. Feedback: (\d) black peg\(s\), (\d) white")
ATTEMPTS = 3


class Mastermind:
    """TextArena's game for one player, with `reset` and `step` as in Gymnasium. It runs in a worker."""

    def reset(self, seed, hang=False):
        # A new game each time, because TextArena's wrappers keep the last one's messages.
        self.game = textarena.make("Mastermind-v0")
        self.game.reset(num_players=1, seed=seed)
        self.hang = hang
        return self.prompt(), {}

    def step(self, answer):
        if self.hang:
            time.sleep(3600)
        done, info = self.game.step(answer)
        reward = self.game.close()[0][0] if done else 0.0
        return self.prompt(), reward, done, False, info

    def prompt(self):
        _player, text = self.game.get_observation()
        return text


def pegs(guess, code):
    black = sum(one == other for one, other in zip(guess, code, strict=True))
    return black, len(set(guess) & set(code)) - black


async def ask_agent(prompt, latency):
    """Scripted: names the first code that fits all the feedback so far."""
    await asyncio.sleep(random.uniform(0, 2 * latency))
    clues = [
        (tuple(map(int, guess.split())), (int(black), int(white))) for guess, black, white in FEEDBACK.findall(prompt)
    ]
    code = next(code for code in CODES if all(pegs(guess, code) == answer for guess, answer in clues))
    return f"My guess is [{' '.join(map(str, code))}]."


async def play(envs, seed, latency, hang):
    """One episode. Returns its reward and its number of turns."""
    async with envs.acquire() as env:
        prompt, _ = await env.reset(seed, hang)
        for turn in itertools.count(1):
            prompt, reward, terminated, truncated, _ = await env.step(await ask_agent(prompt, latency))
            if terminated or truncated:
                return reward, turn


async def play_with_retries(envs, seed, latency, hang):
    """A crash or a hang costs one attempt of one episode. The other tasks never notice."""
    for attempt in range(1, ATTEMPTS + 1):
        try:
            return await play(envs, seed, latency, hang and attempt == 1)
        except (envherd.WorkerCrashed, envherd.WorkerTimeout) as error:
            if attempt == ATTEMPTS:
                raise
            print(f"The episode with seed {seed} starts again, after {type(error).__name__}.")


async def main(args):
    hanging = range(args.hang_every - 1, args.episodes, args.hang_every) if args.hang_every else ()
    async with envherd.AsyncEnvs(Mastermind, args.envs, timeout=args.timeout, max_restarts=100) as envs:
        began = time.perf_counter()
        episodes = (play_with_retries(envs, args.seed + k, args.latency, k in hanging) for k in range(args.episodes))
        rewards, turns = zip(*await asyncio.gather(*episodes), strict=True)
        seconds = time.perf_counter() - began
        print(envs.stats())
    print(
        f"The scripted agent won {rewards.count(1)} of {args.episodes} games, "
        f"in {statistics.mean(turns):.2f} turns on average. That took {seconds:.1f} seconds."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--episodes", type=int, default=200, help="how many to play (default: %(default)s)")
    parser.add_argument("--envs", type=int, default=16, help="how many are played at once (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="episode k gets this seed plus k (default: %(default)s)")
    parser.add_argument("--latency", type=float, default=0.1, help="the agent's mean seconds (default: %(default)s)")
    parser.add_argument("--timeout", type=float, default=5, help="seconds for an env's step (default: %(default)s)")
    parser.add_argument("--hang-every", type=int, default=0, metavar="N", help="hang the env in every Nth episode")
    arguments = parser.parse_args()
    if min(arguments.episodes, arguments.envs) < 1 or not arguments.timeout > 0:
        parser.error("--episodes and --envs must be at least 1, and --timeout more than 0")
    if arguments.hang_every < 0 or not arguments.latency >= 0:
        parser.error("--hang-every and --latency must be at least 0")
    asyncio.run(main(arguments))
