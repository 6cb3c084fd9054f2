"""Makes up small programs from a seed: libraries, plugins that write to them, and a script that sets things.

Each module is either the user's or installed. The script prints what a forked child sees, what a worker sees, and
the warnings that it got.
"""

import dataclasses
import random

LIBRARY = """
import ctypes, os, threading

SPEED = 1
START = False
CONFIG = {"gravity": 9, "arm": {"joints": 2}, "logs": f"logs/{os.getpid()}"}
BONUSES = []
TASKS = {}
HOOK = None
_calloc = ctypes.CDLL(None).calloc
_calloc.restype = ctypes.c_void_p
_pointer = None
_descriptor = None
_engine = None
_started = False
_squares = {}

class World:
    size = 3

class Engine:
    def __init__(self):
        self.lock = threading.Lock()
        self.pid = os.getpid()

def set_speed(speed):
    global SPEED
    SPEED = speed

def hard_mode():
    global START
    START = True
    World.size = 30

def configure(**values):
    CONFIG.update(values)

def add_bonus(value):
    BONUSES.append(value)

def register(name, task):
    if name in TASKS:
        raise KeyError(name)
    TASKS[name] = task

def task(name):
    def decorate(function):
        register(name, function)
        return function
    return decorate

def memory():
    global _pointer
    if _pointer is None:
        _pointer = _calloc(1, 1 << 20)
    return ctypes.c_int.from_address(_pointer).value

def first_byte():
    global _descriptor
    if _descriptor is None:
        _descriptor = os.open(__file__, os.O_RDONLY)
    return os.pread(_descriptor, 1, 0)[0]

def engine():
    global _engine, _started
    if not _started:
        _engine = Engine()
        _started = True
    return _engine.lock.locked()

def square(number):
    if number not in _squares:
        _squares[number] = number * number
    return _squares[number]

def read():
    return {
        "SPEED": SPEED,
        "START": START,
        "CONFIG": {key: value for key, value in CONFIG.items() if key != "logs"},
        "BONUSES": list(BONUSES),
        "TASKS": [(name, each() if callable(each) else each) for name, each in TASKS.items()],
        "HOOK": HOOK and HOOK(),
        "size": World.size,
        "_pointer": memory(),
        "_descriptor": first_byte(),
        "_engine": engine(),
        "_squares": square(4),
    }
"""

# What a plugin does as it is imported. `{lib}` is a library, and `{n}` a number that is used once.
IMPORT_EFFECTS = [
    "{lib}.add_bonus({n})",
    "{lib}.BONUSES.append({n})",
    "{lib}.register('task{n}', {n})",
    "@{lib}.task('task{n}')\ndef task{n}():\n    return {n}",
    "{lib}.SPEED = {n}",
    "{lib}.CONFIG['extra{n}'] = {n}",
    "SEEN.append({lib}.World.size)",
    "{lib}.memory()",
]
SCRIPT_EFFECTS = [
    "{lib}.SPEED = {n}",
    "{lib}.set_speed({n})",
    "{lib}.hard_mode()",
    "{lib}.World.size = {n}",
    "{lib}.CONFIG['gravity'] = {n}",
    "{lib}.CONFIG['arm']['joints'] = {n}",
    "{lib}.configure(wind={n})",
    "{lib}.add_bonus({n})",
    "{lib}.register('task{n}', lambda: {n})",
    "{lib}.HOOK = lambda: {n}",
    "{lib}.memory()",
    "{lib}.first_byte()",
    "{lib}.engine()",
    "{lib}.square({n})",
    "{lib}.read()",
]

ENDING = """
import json, os, warnings
import gymnasium, envherd

class Probe(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(1)
    def __init__(self):
        if LOOKS_WHILE_BUILT:
            look()
    def reset(self, *, seed=None, options=None):
        return 0, {}
    def step(self, action):
        return 0, 0.0, False, False, {"seen": json.dumps(look())}

readable, writable = os.pipe()
if os.fork() == 0:
    os.write(writable, json.dumps(look()).encode())
    os._exit(0)
os.wait()
forked = json.loads(os.read(readable, 1 << 16))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    with envherd.VectorEnv([Probe]) as envs:
        envs.reset()
        seen = json.loads(envs.step([0])[4]["seen"][0])
        envs.step([0])
print(json.dumps({"fork": forked, "worker": seen, "warnings": [str(each.message) for each in caught]}))
"""


@dataclasses.dataclass
class Program:
    script: str
    modules: dict[str, str]
    installed: list[str]

    def write(self, folder):
        """Returns the folder of the installed modules, which must be on the script's path."""
        site = folder / "site"
        about = site / "generated-1.0.dist-info"
        about.mkdir(parents=True)
        (about / "RECORD").write_text("".join(f"{name}.py,,\n" for name in self.installed))
        for name, text in self.modules.items():
            ((site if name in self.installed else folder) / f"{name}.py").write_text(text)
        return site


def generate(seed):
    rng = random.Random(seed)
    numbers = iter(range(100, 1000))
    libraries = ["alpha", "beta"][: rng.randint(1, 2)]
    modules = dict.fromkeys(libraries, LIBRARY)
    installed = [name for name in libraries if rng.random() < 0.5]

    def effect(effects, lib):
        return rng.choice(effects).format(lib=lib, n=next(numbers))

    plugins = [f"plugin{index}" for index in range(rng.randint(1, 4))]
    for index, name in enumerate(plugins):
        lib = rng.choice(libraries)
        needs = [lib, *(each for each in plugins[:index] if rng.random() < 0.3)]
        rng.shuffle(needs)
        lines = [*(f"import {each}" for each in needs), "SEEN = []"]
        lines += [effect(IMPORT_EFFECTS, lib) for _ in range(rng.randint(1, 3))]
        modules[name] = "\n".join(lines) + "\n"
        if set(needs) <= set(installed) and rng.random() < 0.6:
            installed.append(name)

    steps = [f"import {name}" for name in plugins if rng.random() < 0.7]
    for _ in range(rng.randint(0, 6)):
        lib = rng.choice(libraries)
        steps.append(f"import {lib}\n{effect(SCRIPT_EFFECTS, lib)}")
    rng.shuffle(steps)

    used = [name for name in plugins if rng.random() < 0.6]
    imported = rng.sample([*libraries, *used], len(libraries) + len(used))
    look = [
        "def look():",
        *(f"    import {name}" for name in imported),
        "    seen = {}",
        *(f"    seen.update(('{name}.' + key, value) for key, value in {name}.read().items())" for name in libraries),
        *(f"    seen['{name}.SEEN'] = {name}.SEEN" for name in used),
        "    return seen",
        f"LOOKS_WHILE_BUILT = {rng.random() < 0.5}",
    ]
    return Program("\n".join([*steps, *look, ENDING]), modules, installed)
