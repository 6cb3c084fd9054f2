"""What envherd knows of each library. One that has no row here is given the most cautious treatment."""

from __future__ import annotations

import enum
import functools
import sys

from envherd._program.modules import is_users


class Trait(enum.Flag):
    # Inheriting. The adapters are in `_runtime/worker/inherit/libraries.py`.
    ADAPTED = enum.auto()  # its functions go unread, since an adapter knows what they store
    ADAPTED_WHOLLY = enum.auto()  # nothing of it is carried but by its adapter
    RUNTIME = enum.auto()  # a worker sets it up for itself, since it stands on it
    TOOL = enum.auto()  # envherd calls it, so what it has made on demand is not the program's
    GENERATES_CODE = enum.auto()  # it compiles or binds C as it is used, and keeps the results in thousands of places
    NUMERICAL = enum.auto()  # it takes seconds to go through, so it is compared only if the user's code names it
    PLAIN_OBJECTS = enum.auto()  # its objects hold nothing but what the program has put there

    # Forking
    PRELOADED = enum.auto()  # its import leaves nothing that workers must not share, such as a generator or the pid
    GRAPHICS = enum.auto()  # it may use a graphics context
    CUDA = enum.auto()  # any use of it is one of CUDA

    # Packing. To leave one out costs only speed. tests/vector/test_known_packages.py tests each entry.
    PACKABLE_ENVS = enum.auto()  # its envs keep all their state in the instance
    PACKABLE_WRAPPERS = enum.auto()  # so do its wrappers
    NEVER_DRAWS = enum.auto()  # its envs and wrappers never draw from a global generator
    STATELESS = enum.auto()  # one env cannot reach another through it, once each has its own global generators

    # Replay
    DESCRIBED_WRAPPERS = enum.auto()  # `_vector/worker/wrappers.py` has all the state that its wrappers keep
    REPLAYABLE = enum.auto()  # its layers hold no other state that a replay misses


_STOCK_WRAPPERS = Trait.PRELOADED | Trait.PACKABLE_WRAPPERS | Trait.DESCRIBED_WRAPPERS | Trait.REPLAYABLE
_OWN_ENVS = Trait.PACKABLE_ENVS | Trait.PACKABLE_WRAPPERS

# A dotted name stands for one part of a library.
_LIBRARIES = {
    "absl": Trait.ADAPTED_WHOLLY,
    "ale_py": _OWN_ENVS | Trait.PRELOADED | Trait.NEVER_DRAWS | Trait.REPLAYABLE,
    "Box2D": Trait.PRELOADED,
    "cloudpickle": Trait.RUNTIME,
    "cupy": Trait.CUDA,
    "cv2": Trait.PRELOADED,
    "envherd": Trait.RUNTIME | Trait.PRELOADED | Trait.PACKABLE_WRAPPERS,
    "filelock": Trait.TOOL,
    "gin": Trait.ADAPTED_WHOLLY,
    "glfw": Trait.GRAPHICS,
    "gymnasium": _STOCK_WRAPPERS | Trait.NEVER_DRAWS,
    "gymnasium.envs": Trait.PACKABLE_ENVS,
    "hydra": Trait.ADAPTED,
    "jax": Trait.ADAPTED,
    "llvmlite": Trait.GENERATES_CODE,
    "loguru": Trait.ADAPTED_WHOLLY,
    "matplotlib": Trait.ADAPTED | Trait.PRELOADED,
    "minigrid": _OWN_ENVS | Trait.PRELOADED,
    "moderngl": Trait.GRAPHICS,
    "mpe2": _OWN_ENVS,
    "mujoco": Trait.PRELOADED | Trait.GRAPHICS,
    "networkx": Trait.NUMERICAL,
    "numba": Trait.GENERATES_CODE,
    "numpy": Trait.ADAPTED | Trait.PRELOADED | Trait.PLAIN_OBJECTS,
    "omegaconf": Trait.ADAPTED,
    "OpenGL": Trait.GENERATES_CODE | Trait.GRAPHICS,
    "panda3d": Trait.GRAPHICS,
    "pandas": Trait.NUMERICAL | Trait.PRELOADED,
    # Go has its board's size in a module, and the envs that are left out besides stand on other simulators.
    "pettingzoo": Trait.PRELOADED | Trait.PACKABLE_WRAPPERS,
    "pettingzoo.butterfly.cooperative_pong": Trait.PACKABLE_ENVS,
    "pettingzoo.butterfly.knights_archers_zombies": Trait.PACKABLE_ENVS,
    "pettingzoo.classic.chess": Trait.PACKABLE_ENVS,
    "pettingzoo.classic.connect_four": Trait.PACKABLE_ENVS,
    "pettingzoo.classic.rps": Trait.PACKABLE_ENVS,
    "pettingzoo.classic.tictactoe": Trait.PACKABLE_ENVS,
    "pettingzoo.sisl.multiwalker": Trait.PACKABLE_ENVS,
    "pettingzoo.sisl.pursuit": Trait.PACKABLE_ENVS,
    "PIL": Trait.PRELOADED,
    "psutil": Trait.TOOL,
    "pybullet": Trait.GRAPHICS,
    "pycuda": Trait.CUDA,
    "pygame": Trait.GRAPHICS,
    "pyglet": Trait.GRAPHICS,
    "ray": Trait.RUNTIME,
    "rich": Trait.TOOL,
    "sapien": Trait.GRAPHICS,
    "sb3_contrib": Trait.PRELOADED,
    "scipy": Trait.NUMERICAL | Trait.PRELOADED,
    # Its `SimpleMultiObsEnv` draws from a global generator.
    "stable_baselines3": _STOCK_WRAPPERS,
    "stable_baselines3.common.atari_wrappers": Trait.NEVER_DRAWS,
    "stable_baselines3.common.monitor": Trait.NEVER_DRAWS,
    "sympy": Trait.NUMERICAL,
    "threadpoolctl": Trait.TOOL,
    "torch": Trait.ADAPTED | Trait.PRELOADED,
    "warp": Trait.CUDA,
}
_STANDARD_LIBRARY = {
    Trait.RUNTIME: """sys os posix nt importlib logging warnings threading multiprocessing signal selectors pickle gc
        atexit faulthandler site""",
    Trait.PLAIN_OBJECTS: "builtins collections types argparse functools _thread _contextvars",
    Trait.STATELESS: """abc _abc argparse bisect _bisect builtins cmath collections _collections copy dataclasses enum
        functools _functools heapq _heapq itertools json math operator _operator random _random re statistics types
        typing""",
}


@functools.cache
def having(traits: Trait) -> frozenset[str]:
    """The modules that have any of these."""
    standard = (name for trait, names in _STANDARD_LIBRARY.items() if trait & traits for name in names.split())
    return frozenset((*standard, *(name for name, own in _LIBRARIES.items() if own & traits)))


_OPAQUE = having(Trait.ADAPTED | Trait.ADAPTED_WHOLLY | Trait.RUNTIME | Trait.TOOL) | sys.stdlib_module_names


def is_opaque(module: str) -> bool:
    """Whether an installed module's functions go unread: an adapter knows what they store, or the runtime does."""
    package = module.partition(".")[0]
    return package in _OPAQUE and not is_users(sys.modules.get(package))
