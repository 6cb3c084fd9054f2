"""Evolve a small policy with CMA-ES, on cart-pole swing-up or any Gymnasium env. The flags are estool's.

    pip install ".[examples]"
    python examples/evolve.py swingup -n 8 -t 4 -e 1 --sigma_init 1.0

    pip install "gymnasium[box2d]"
    python examples/evolve.py CarRacing-v3 -n 8 -t 2 -e 2 --hidden 0 --generations 50

The folder given by --out gets a checkpoint, which --resume carries on from, and a learning curve.
"""

import argparse
import functools
import json
import math
import os
import time
import warnings
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import envherd

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # it warns of its own optional packages
    import cma

CHECKPOINT_FORMAT = 1
# A run can be resumed only with the values of these that it began with.
FIXED = ("env", "hidden", "population", "episodes", "seed", "seeding", "sigma_init", "weight_decay", "max_steps")
IMAGE_SIDE = 8


class SwingUp(gym.Env):
    """A cart must swing its hanging pole upright, and hold it there near the middle of the track."""

    def __init__(self):
        self.observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float64)
        self.action_space = spaces.Box(-1, 1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        x, v, theta, omega = self.state = self.np_random.normal((0, 0, math.pi, 0), 0.2).tolist()
        self.time = 0
        return np.array((x, v, math.cos(theta), math.sin(theta), omega)), {}

    def step(self, action):
        total_mass, pole_mass, length, gravity, friction, dt = 1.0, 0.5, 0.6, 9.82, 0.1, 0.01
        x, v, theta, omega = self.state
        s, c = math.sin(theta), math.cos(theta)
        push = 10.0 * min(1.0, max(-1.0, float(action[0]))) - friction * v
        swing, inertia = pole_mass * length * omega * omega * s, 4 * total_mass - 3 * pole_mass * c * c
        x, v, theta, omega = self.state = (
            x + dt * v,
            v + dt * (-2 * swing + 3 * pole_mass * gravity * s * c + 4 * push) / inertia,
            theta + dt * omega,
            omega + dt * (-3 * swing * c + 6 * total_mass * gravity * s + 6 * push * c) / (length * inertia),
        )
        self.time += 1
        c = math.cos(theta)
        reward = (c + 1) / 2 * math.cos(math.pi * x / 4.8)
        return np.array((x, v, c, math.sin(theta), omega)), reward, abs(x) > 2.4, self.time >= 1000, {}


def features(space, observation):
    """An observation as a flat vector. An image becomes a few grey pixels."""
    if isinstance(space, spaces.Dict):
        return np.concatenate([features(part, observation[key]) for key, part in space.items()])
    if isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) >= 2:
        rows, columns = (np.linspace(0, side - 1, IMAGE_SIDE).astype(int) for side in space.shape[:2])
        return observation[rows][:, columns].reshape(IMAGE_SIDE**2, -1).mean(axis=1) / 255
    return spaces.flatten(space, observation)


def make_env(name):
    if name == "swingup":
        return SwingUp()
    if name.startswith("Vizdoom"):
        import vizdoom.gymnasium_wrapper  # noqa: F401 - registers its envs

        Path("_vizdoom").mkdir(exist_ok=True)  # each game would make it, and of two that do so at once, one exits
    if name.startswith("ALE/") or "NoFrameskip" in name:
        import ale_py  # noqa: F401
    env = gym.make(name)
    space = env.observation_space
    flat = spaces.Box(-np.inf, np.inf, features(space, space.sample()).shape, np.float64)
    return gym.wrappers.TransformObservation(env, lambda seen: features(space, seen).astype(np.float64), flat)


def make_policy(sizes, space, params):
    """A tanh network with layers of these `sizes`, which acts in `space`."""
    layers = []
    for inputs, outputs in zip(sizes, sizes[1:], strict=False):  # noqa: RUF007
        weights, bias, params = np.split(params, [inputs * outputs, (inputs + 1) * outputs])
        layers.append((weights.reshape(inputs, outputs), bias))

    def network(x):
        for weights, bias in layers:
            x = np.tanh(x.dot(weights) + bias)
        return x

    if isinstance(space, spaces.Discrete):
        return lambda x: int(space.start + network(x).argmax())
    low, high = np.where(space.bounded_below, space.low, -1), np.where(space.bounded_above, space.high, 1)
    if space.dtype == np.float64 and len(space.shape) == 1 and (low == -1).all() and (high == 1).all():
        return network
    return lambda x: (low + (high - low) * (network(x).reshape(space.shape) + 1) / 2).astype(space.dtype)


def describe_env(name):
    """The number of inputs, and the action space."""
    with make_env(name) as env:
        return env.observation_space.shape[0], env.action_space


class Search:
    """CMA-ES, with its state as the arrays of the textbook algorithm, so that a checkpoint outlives pycma's classes."""

    def __init__(self, size, args):
        self.seed = args.seed
        options = {
            "popsize": args.population,
            "randn": lambda *shape: self.rng.standard_normal(shape),
            "seed": np.nan,
            "AdaptSigma": cma.sigma_adaptation.CMAAdaptSigmaCSA,
            "CMA_mirrors": 0,
            "verbose": -9,
        }
        self.es = cma.CMAEvolutionStrategy(np.zeros(size), args.sigma_init, options)
        self.es.adapt_sigma.initialize(self.es)

    def ask(self):
        self.rng = np.random.default_rng([self.seed, self.es.countiter])
        self.es.sm.update_now(-1)
        return self.es.ask()

    def state(self):
        es = self.es
        return {
            "generation": es.countiter,
            "mean": es.mean,
            "sigma": es.sigma,
            "covariance": es.sm.C,
            "covariance_path": es.pc,
            "sigma_path": es.adapt_sigma.ps,
        }

    def restore(self, state):
        es = self.es
        es.tell(self.ask(), list(range(es.popsize)))  # pycma finishes its set-up in a generation; this one is discarded
        es.countiter, es.sigma = int(state["generation"]), float(state["sigma"])
        es.countevals = es.countiter * es.popsize
        es.mean, es.sm.C = state["mean"], state["covariance"]
        es.pc, es.adapt_sigma.ps = state["covariance_path"], state["sigma_path"]


def save(path, **arrays):
    """Write in full, then rename: a run that is killed keeps its last checkpoint."""
    partial = path.with_suffix(".partial")
    with open(partial, "wb") as file:
        np.savez(file, format=CHECKPOINT_FORMAT, **arrays)
    os.replace(partial, path)


def load(path, settings):
    try:
        with np.load(path) as file:
            saved = dict(file)
        if saved["format"] > CHECKPOINT_FORMAT:
            raise SystemExit(f"{path} has format {saved['format']}: resume it with a newer evolve.py.")
        began_with = json.loads(str(saved["settings"]))
    except FileNotFoundError:
        raise SystemExit(f"There is no {path} to resume from. Check --out, or leave out --resume.") from None
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise SystemExit(f"{path} is not a checkpoint of evolve.py, or is damaged ({error}).") from None
    for name, value in began_with.items():
        if settings.get(name) != value:
            raise SystemExit(f"{path} began with {name} {value}, not {settings.get(name)}. Resume with the same flags.")
    return saved


def draw(path, title, history, tests):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    generation, worst, mean, best = np.array(history).T
    axes.fill_between(generation, worst, best, alpha=0.2, label="population: worst to best")
    axes.plot(generation, mean, label="population: mean")
    axes.plot(*np.array(tests).reshape(-1, 2).T, "o-", label="the search's mean, on fixed seeds")
    axes.set(xlabel="generation", ylabel="return")
    axes.set_title(title, parse_math=False)
    axes.legend()
    figure.savefig(path)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("env", nargs="?", default="swingup", help="swingup, or a Gymnasium id")
    add("-n", "--num_worker", type=int, default=8, help="workers (8)")
    add("-t", "--num_worker_trial", type=int, default=4, help="candidates for each worker: the population is n x t (4)")
    add("-e", "--num_episode", dest="episodes", type=int, default=1, help="episodes for each candidate (1)")
    add("-s", "--seed_start", "--seed", dest="seed", type=int, default=111, help="(111)")
    add("--sigma_init", type=float, default=0.1, help="the first step size (0.1)")
    add("--antithetic", type=int, choices=(0, 1), default=1, help="1: the two halves share seeds; 0: none do (1)")
    add("--eval_steps", type=int, default=25, help="generations between tests of the mean, and checkpoints (25)")
    add("--weight_decay", type=float, default=0.01, help="(0.01)")
    add("--generations", type=int, default=400, help="in all, counting those before --resume (400)")
    add("--hidden", type=int, default=10, help="hidden units; 0 gives one layer (10)")
    add("--max_steps", type=int, help="cut episodes short")
    add("--out", type=Path, help="folder for checkpoint.npz and curve.png (runs/ENV-SEED)")
    add("--resume", action="store_true", help="carry on from the checkpoint")
    args = parser.parse_args()
    for name in ("num_worker", "num_worker_trial", "episodes", "sigma_init", "eval_steps", "generations", "max_steps"):
        if getattr(args, name) is not None and not getattr(args, name) > 0:
            parser.error(f"{name} must be more than 0, got {getattr(args, name)}")
    if min(args.seed, args.hidden) < 0:
        parser.error("--seed_start and --hidden cannot be negative")
    args.population = args.num_worker * args.num_worker_trial
    if args.population < 3 or (args.antithetic and args.population % 2):
        parser.error(f"the population, n x t = {args.population}, must be 3 or more, and even unless --antithetic 0")
    args.seeding = "antithetic" if args.antithetic else "independent"
    args.out = args.out or Path("runs") / f"{args.env.replace('/', '-').replace(':', '-')}-{args.seed}"
    return args


def main():
    args = parse_arguments()
    checkpoint, settings = args.out / "checkpoint.npz", {name: getattr(args, name) for name in FIXED}
    saved = load(checkpoint, settings) if args.resume else None
    if checkpoint.exists() and not args.resume:
        raise SystemExit(f"{checkpoint} exists. Pass --resume to carry on from it, or another --out.")

    with envherd.Pool(1) as pool:  # so that no simulator runs in this process
        try:
            inputs, space = pool.submit(describe_env, args.env).result()
        except gym.error.Error as error:
            raise SystemExit(f"{args.env} cannot be made: {error}") from None
        except ModuleNotFoundError as error:
            raise SystemExit(f"{args.env} needs a package: pip install {error.name.partition('.')[0]}") from None
    if not isinstance(space, spaces.Discrete | spaces.Box):
        raise SystemExit(f"{args.env} acts in {space}. This example's policy needs a Box or a Discrete.")
    sizes = [size for size in (inputs, args.hidden, int(spaces.flatdim(space))) if size]
    count = sum((sizes[layer] + 1) * sizes[layer + 1] for layer in range(len(sizes) - 1))
    search, history, tests = Search(count, args), [], []
    if saved is not None:
        search.restore(saved)
        history, tests = saved["history"].tolist(), saved["tests"].tolist()
    args.out.mkdir(parents=True, exist_ok=True)
    print(f"{args.env}: {count} parameters, population {args.population}, from generation {len(history)}")

    env_fn, policy_fn = functools.partial(make_env, args.env), functools.partial(make_policy, sizes, space)
    began = time.monotonic()
    with envherd.Evaluator(env_fn, policy_fn, args.num_worker, max_restarts=3, warn_after=300) as evaluator:
        evaluate = functools.partial(evaluator.evaluate, max_steps=args.max_steps)
        for generation in range(len(history) + 1, args.generations + 1):
            candidates = search.ask()
            population = np.array(candidates)
            fitness = evaluate(population, args.episodes, (args.seed << 32) + generation, args.seeding).fitness
            search.es.tell(candidates, (args.weight_decay * (population**2).mean(axis=1) - fitness).tolist())
            history.append([generation, fitness.min(), fitness.mean(), fitness.max()])
            line = f"generation {generation:4}  mean {fitness.mean():8.1f}  best {fitness.max():8.1f}"
            line += f"  sigma {search.es.sigma:.3f}  {time.monotonic() - began:5.0f} s"
            if generation % args.eval_steps == 0 or generation == args.generations:
                trials = args.population * args.episodes  # on seeds that no generation trains on
                tests.append([generation, evaluate([search.es.mean], trials, args.seed << 32).fitness[0]])
                line += f"  test over {trials} episodes {tests[-1][1]:.1f}"
                save(checkpoint, settings=json.dumps(settings), history=history, tests=tests, **search.state())
                draw(args.out / "curve.png", args.env, history, tests)
            print(line, flush=True)
    print(f"The checkpoint and the learning curve are in {args.out}")


if __name__ == "__main__":
    main()
