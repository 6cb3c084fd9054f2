"""Each entry that `_vector/worker/packing/packages.py` trusts is as harmless as its trait says."""

import abc
import argparse
import ast
import bisect
import cmath
import collections
import copy
import dataclasses
import enum
import functools
import heapq
import importlib.util
import itertools
import json
import logging
import math
import operator
import random
import re
import reprlib
import statistics
import time
import types
import typing
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from support import assert_same

import envherd
from envherd._pettingzoo.joint_env import JointEnv
from envherd._vector.worker.packing import packages
from envherd._vector.worker.packing.rule import Judge, is_known, is_stock

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def sources(module):
    """The text of each file of a module or a package, by the file's dotted name. The module is not imported."""
    package, *below = module.split(".")
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"{package} is not installed")
    root = Path(spec.origin).parent
    place = root.joinpath(*below)
    paths = sorted(place.rglob("*.py")) if place.is_dir() else [place.with_suffix(".py")]
    return {".".join(path.relative_to(root.parent).with_suffix("").parts): path.read_text("utf-8") for path in paths}


# What the libraries' sources say


def draws(text):
    """What it uses of the global generators of `random`, NumPy, torch and OpenCV."""
    tree = ast.parse(text)
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            found += re.findall(r"^(?:import|from) (?:random|numpy\.random)\b.*", ast.unparse(node))
        elif isinstance(node, ast.Attribute) and node.attr not in ("default_rng", "bit_generator"):
            pattern = r"(?:np|numpy)\.random\.[a-z_]+|(?:th|torch|cv2)\.(?:rand|normal|multinomial|setRNG)\w*"
            found += [ast.unparse(node)] if re.fullmatch(pattern, ast.unparse(node)) else []
    return found


@pytest.mark.parametrize("module", sorted(packages.NEVER_DRAW))
def test_it_draws_from_no_global_generator(module):
    assert draws("import random\nnp.random.normal()\ncv2.randn()") == ["import random", "np.random.normal", "cv2.randn"]
    assert {name: found for name, text in sources(module).items() if (found := draws(text))} == {}


def shared_writes(text):
    """The globals that its functions assign, and the modules, classes and globals into which they assign."""
    tree = ast.parse(text)
    shared = {"cls"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            shared |= {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    for node in tree.body:
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        shared |= {getattr(node, "name", None), *(getattr(target, "id", None) for target in targets)}
    found = set()
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        nodes = list(ast.walk(function))
        stores = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)]
        local = {node.id for node in stores if isinstance(node, ast.Name)}
        local |= {node.arg for node in nodes if isinstance(node, ast.arg)} - {"cls"}
        found |= {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        for written in map(ast.unparse, stores):
            if re.match(r"\w*", written)[0] in shared - local or re.match(r"type\(|.*__class__\.", written):
                found.add(written.partition("[")[0])
    return found


# What these libraries do write, with the reason why no env's results show it.
HARMLESS_WRITES = {
    "gymnasium.envs.registration": {"current_namespace", "registry"},  # as envs are registered
    "gymnasium.envs.box2d.car_racing": {"quit", "restart"},  # only when run as a script
    "gymnasium.vector.utils.misc": {"os.environ"},  # put back at once
    "minigrid.core.grid": {"cls.tile_cache"},  # a cache, whose key says all that a tile shows
    "pettingzoo.classic.chess.chess_utils": {"moves_to_actions", "actions_to_moves"},  # a cache of a fixed numbering
    "pettingzoo.utils.capture_stdout": {"sys.stdout"},  # put back at once
    "pettingzoo.utils.env_logger": {"EnvLogger._output"},  # messages
}
# By package, where its wrappers are.
WRAPPER_MODULES = {
    "gymnasium": ["gymnasium"],
    "ale_py": ["ale_py"],
    "envherd": ["envherd._pettingzoo.joint_env", "envherd._pettingzoo.turn_based", "envherd._tianshou"],
    "minigrid": ["minigrid"],
    "mpe2": ["mpe2"],
    "pettingzoo": ["pettingzoo.utils"],
    "stable_baselines3": [f"stable_baselines3.common.{name}" for name in ("atari_wrappers", "monitor", "envs")],
}


@pytest.mark.parametrize("entry", sorted(packages.WRAPPERS | packages.PACKABLE_ENVS))
def test_it_writes_nothing_that_envs_share(entry):
    assert shared_writes("import board\ndef size(n):\n    board.N = n") == {"board.N"}
    for module in WRAPPER_MODULES[entry] if entry in packages.WRAPPERS else [entry]:
        for name, text in sources(module).items():
            assert shared_writes(text) <= HARMLESS_WRITES.get(name, set()), name


# What their envs do


def game(module, **options):
    def make():
        from envherd.pettingzoo import TurnBased

        library = importlib.import_module(module)
        return TurnBased(library.env(**options)) if "classic" in module else JointEnv(library.parallel_env(**options))

    return make


def ids(*names):
    return [functools.partial(gym.make, name) for name in names]


def games(module, *variants):
    return [game(module, **options) for options in variants or ({}, {})]


# By entry: the packages that it needs, and envs that are unlike each other where the library allows it.
ENVS = {
    "gymnasium.envs": (
        "Box2D mujoco pygame",
        ids(*["CartPole-v1", "Acrobot-v1", "Blackjack-v1", "LunarLander-v3", "Hopper-v5", "Ant-v5"] * 2),
    ),
    "ale_py": ("ale_py", ids("ale_py:ALE/Pong-v5", "ale_py:ALE/Breakout-v5")),
    "minigrid": ("minigrid", ids("minigrid:MiniGrid-Dynamic-Obstacles-6x6-v0", "minigrid:MiniGrid-DoorKey-8x8-v0")),
    "mpe2": ("mpe2", games("mpe2.simple_spread.simple_spread", {"N": 2}, {"N": 4})),
    "pettingzoo.classic.chess": ("pettingzoo chess pygame", games("pettingzoo.classic.chess.chess")),
    "pettingzoo.classic.connect_four": ("pettingzoo pygame", games("pettingzoo.classic.connect_four.connect_four")),
    "pettingzoo.classic.rps": ("pettingzoo pygame", games("pettingzoo.classic.rps.rps", {}, {"num_actions": 5})),
    "pettingzoo.classic.tictactoe": ("pettingzoo pygame", games("pettingzoo.classic.tictactoe.tictactoe")),
    "pettingzoo.butterfly.cooperative_pong": (
        "pettingzoo pygame",
        games("pettingzoo.butterfly.cooperative_pong.cooperative_pong", {}, {"ball_speed": 20}),
    ),
    "pettingzoo.butterfly.knights_archers_zombies": (
        "pettingzoo pygame",
        games("pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies", {}, {"max_zombies": 3}),
    ),
    "pettingzoo.sisl.multiwalker": (
        "pettingzoo pygame Box2D",
        games("pettingzoo.sisl.multiwalker.multiwalker", {}, {"n_walkers": 2}),
    ),
    "pettingzoo.sisl.pursuit": (
        "pettingzoo pygame scipy",
        games("pettingzoo.sisl.pursuit.pursuit", {}, {"x_size": 10, "n_evaders": 5}),
    ),
}


def play(env, seed):
    """Each result of a seeded run, one at a time."""
    space = env.action_space
    if isinstance(env, JointEnv):
        space = gym.spaces.Dict({agent: env.env.action_space(agent) for agent in env.env.possible_agents})
    space.seed(seed)
    observation, _ = env.reset(seed=seed)
    for _ in range(25):
        mask = observation.get("action_mask") if isinstance(observation, dict) else None
        observation, reward, terminated, truncated, _ = env.step(space.sample(mask))
        yield copy.deepcopy((observation, reward, terminated, truncated))
        if terminated or truncated:
            observation, _ = env.reset()


@pytest.mark.parametrize("entry", sorted(packages.PACKABLE_ENVS))
def test_its_envs_give_in_turns_what_each_gives_by_itself(entry):
    needs, factories = ENVS[entry]
    for package in needs.split():
        pytest.importorskip(package)
    alone = [list(play(make(), seed)) for seed, make in enumerate(factories)]
    envs = [make() for make in factories]
    in_turns = list(zip(*map(play, envs, itertools.count()), strict=True))
    assert_same([list(results) for results in zip(*in_turns, strict=True)], alone)
    assert all(is_known(getattr(env, "env", env)) for env in envs)


def test_go_has_its_size_in_a_module_and_is_not_packed():
    pytest.importorskip("pygame")
    go = pytest.importorskip("pettingzoo.classic.go.go")
    assert "go_base.N" in shared_writes(sources("pettingzoo.classic.go")["pettingzoo.classic.go.go"])
    assert not is_known(go.env())


def test_sb3s_env_that_draws_from_numpy_gives_the_same_packed():
    sb3_envs = pytest.importorskip("stable_baselines3.common.envs")
    assert not is_stock(sb3_envs.SimpleMultiObsEnv())

    def starts(count):
        with envherd.VectorEnv([sb3_envs.SimpleMultiObsEnv] * count, num_workers=0) as envs:
            envs.reset(seed=3)
            for _ in range(8):
                envs.reset()
                yield envs.get_attr("state")[0]

    assert list(starts(1)) == list(starts(2))


def test_the_usual_atari_wrappers_stay_stock():
    pytest.importorskip("ale_py")
    pytest.importorskip("cv2")
    atari = pytest.importorskip("stable_baselines3.common.atari_wrappers")
    from stable_baselines3.common.monitor import Monitor

    (pong,) = ids("ale_py:PongNoFrameskip-v4")
    assert is_stock(atari.AtariWrapper(Monitor(pong()), action_repeat_probability=0.1))
    assert is_stock(gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(pong()), 4))


# What a user's wrappers may call


def rewarded(function):
    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), function)


USES = {
    "abc": lambda x: x + isinstance(x, abc.ABC),
    "argparse": lambda x: argparse.Namespace(x=x).x,
    "bisect": lambda x: bisect.bisect([0.2, 0.5], x),
    "builtins": lambda x: round(x, 3),
    "cmath": lambda x: cmath.phase(x + 1j),
    "collections": lambda x: collections.deque([x]).pop(),
    "copy": lambda x: copy.deepcopy([x])[0],
    "dataclasses": lambda x: dataclasses.make_dataclass("Row", ["x"])(x).x,
    "enum": lambda x: enum.Enum("Level", {"X": x}).X.value,
    "functools": lambda x: functools.reduce(max, [x, 0.5]),
    "heapq": lambda x: heapq.nsmallest(1, [x, 0.5])[0],
    "itertools": lambda x: next(itertools.count(x)),
    "json": lambda x: json.loads(json.dumps(x)),
    "math": lambda x: math.sin(x),
    "operator": lambda x: operator.neg(x),
    "random": lambda x: random.gauss(x, 1),
    "re": lambda x: len(re.findall("1", str(x))),
    "reprlib": lambda x: reprlib.recursive_repr()(abs)(x),
    "statistics": lambda x: statistics.NormalDist(x).samples(1)[0],
    "types": lambda x: types.SimpleNamespace(x=x).x,
    "typing": lambda x: typing.cast("float", x),
    "numpy": lambda x: np.linalg.norm([x, np.random.normal(), np.pi]),
    "logging": lambda x: logging.getLogger("env").debug("%s", x) or x,
    "time": lambda x: x + (time.time() > 0) + (time.monotonic() > 0) + (time.perf_counter() > 0),
    "warnings": lambda x: x if x < 1 else warnings.warn("out of range", stacklevel=1),
}
LIBRARIES = sorted({name.lstrip("_") for name in packages.KNOWN - packages.WRAPPERS} - {"cv2"})
# Functions that are named like setters, but set nothing of the process's, or only what each env has for itself.
NOT_SETTERS = {"set", "setattr", "setitem", "setdiff1d", "setxor1d", "seed", "setstate"}


@pytest.mark.parametrize("package", LIBRARIES)
def test_a_wrapper_that_uses_it_is_packed_and_all_its_setters_are_listed(package):
    assert Judge().obstacle(rewarded(USES[package])) is None
    module = importlib.import_module(package)
    names = packages.STATELESS_ONLY.get(package) or [name for name in vars(module) if callable(vars(module)[name])]
    setters = {name for name in names if re.match("set|seed|reset|register|enable|disable|use|filter[w_]", name)}
    assert setters - NOT_SETTERS <= packages.STATELESS_EXCEPT.get(package, set())


@pytest.mark.slow
def test_wrappers_that_use_them_give_the_same_packed():
    def rewards(workers):
        def make():
            return rewarded(lambda _: sum(USES[package](random.random()) for package in LIBRARIES))

        with envherd.VectorEnv([make] * 2, num_workers=workers) as envs:
            envs.reset(seed=0)
            return [envs.step([0, 0])[1].tolist() for _ in range(3)]

    assert rewards(1) == rewards(2)


CV2_ARGUMENTS = {
    "GaussianBlur": ((3, 3), 1),
    "blur": ((3, 3),),
    "copyMakeBorder": (1, 1, 1, 1, 0),
    "cvtColor": (7,),
    "flip": (0,),
    "medianBlur": (3,),
    "resize": ((5, 5),),
    "rotate": (0,),
    "threshold": (100, 255, 0),
}


@pytest.mark.parametrize("name", sorted(packages.STATELESS_ONLY["cv2"]))
def test_opencvs_function_leaves_its_generator_alone(name):
    cv2 = pytest.importorskip("cv2")
    image = np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8)

    def after(seed, call):
        cv2.setRNGSeed(seed)
        result = call()
        return result, cv2.randn(np.zeros(4), 0, 1)

    call = functools.partial(getattr(cv2, name), image, *CV2_ARGUMENTS[name])
    assert_same(after(1, call)[0], after(2, call)[0])
    assert_same(after(1, call)[1], after(1, int)[1])


def written(imports, expression):
    """The reward function of a module that has these imports."""
    namespace = {"__name__": __name__}
    exec(f"{imports}\nreward = lambda x: {expression}", namespace)
    return namespace["reward"]


@pytest.mark.parametrize(
    ("imports", "expression", "named"),
    [
        ("import cv2", "cv2.resize(cv2.cvtColor(x, cv2.COLOR_RGB2Lab), (8, 8), interpolation=cv2.INTER_AREA)", None),
        ("from cv2 import resize", "resize(x, (8, 8))", None),
        ("from warnings import warn", "warn(x)", None),
        ("import cv2", "cv2.randn(x, 0, 1)", "cv2.randn"),
        ("from cv2 import randu as draw", "draw(x, 0, 1)", "cv2.randu"),
        ("import cv2", "getattr(cv2, x)()", "cv2"),
        ("from cv2 import ocl", "ocl.setUseOpenCL(x)", "cv2.setUseOpenCL"),
        ("import numpy", "numpy.set_printoptions(precision=x)", "numpy.set_printoptions"),
        ("from numpy import seterr", "seterr(all=x)", "numpy.seterr"),
        ("import time", "time.process_time()", "time.process_time"),
        ("import warnings", "warnings.simplefilter(x)", "warnings.simplefilter"),
        ("import logging", "logging.disable(x)", "logging.disable"),
        ("from PIL import Image", "Image.fromarray(x).effect_spread(2)", "PIL"),
        ("import torch", "torch.set_default_dtype(x)", "torch"),
        ("import pandas", "pandas.set_option(x, 1)", "pandas"),
        ("import scipy", "scipy.special.seterr(all=x)", "scipy"),
    ],
)
def test_what_may_keep_state_for_the_process_is_named(imports, expression, named):
    pytest.importorskip(imports.split()[1])
    obstacle = Judge().obstacle(rewarded(written(imports, expression)))
    assert obstacle == (named and f"its wrappers use {named}, which may keep state for the whole process")
