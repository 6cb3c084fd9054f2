"""Makes up programs from a seed: where a value is held, how the script changes it, and whose the module is.

The script prints what a forked child reads, and either what a worker reads and the warnings that it got, or the error.
"""

import random
import textwrap

from generated_programs import Program

# A module's text for each way to hold a value. `target` is the expression through which code can read and assign it,
# once `prepare` has run. The name `knob` is in every one, so that a message can be checked for it.
HOLDERS = {
    "a global": ("knob = FIRST", "sys.modules[__name__].knob"),
    "a class attribute": ("class World:\n    knob = FIRST", "World.knob"),
    "a nested class": ("class World:\n    class Rules:\n        knob = FIRST", "World.Rules.knob"),
    "an item of a list": ("knob = [0, FIRST]", "knob[1]"),
    "an item of a long list": ("knob = [*range(5000), FIRST]", "knob[-1]"),
    "an item of a deep dict": (
        "knob = {'a': {'b': [{'c': ({'d': [{'e': FIRST}]},)}]}}",
        "knob['a']['b'][0]['c'][0]['d'][0]['e']",
    ),
    "a deque": ("import collections\nknob = collections.deque([FIRST] * 70)", "knob[69]"),
    "an array of objects": ("import numpy\nknob = numpy.array([None, FIRST], object)", "knob[1]"),
    "a slot": ("class Box:\n    __slots__ = ('knob',)\nbox = Box()\nbox.knob = FIRST", "box.knob"),
    "a namespace": ("import argparse\nconfig = argparse.Namespace(knob=FIRST)", "config.knob"),
    "an enum's member": ("import enum\nclass Unit(enum.Enum):\n    TANK = 1\nUnit.TANK.knob = FIRST", "Unit.TANK.knob"),
    "a closure": ("def make():\n    knob = [FIRST]\n    return lambda: knob\nheld = make()", "held()[0]"),
    "a default": ("def held(knob=[FIRST]):\n    return knob", "held()[0]"),
    "a function's attribute": ("def held():\n    pass\nheld.knob = FIRST", "held.knob"),
    "a partial": ("import functools\nheld = functools.partial(dict, knob=[FIRST])", "held()['knob'][0]"),
    "a cache": ("import functools\n@functools.cache\ndef knob(name):\n    return [FIRST]", "knob('train')[0]"),
    "a small cache": (
        "import functools\n@functools.lru_cache(4)\ndef knob(a, b):\n    return [FIRST]",
        "knob(1, b=2)[0]",
    ),
    "a lazy global": (
        "knob = None\ndef held():\n    global knob\n    knob = knob or [FIRST]\n    return knob",
        "held()[0]",
    ),
    "a singleton": (
        "def single(cls):\n    made = {}\n    return lambda: made.setdefault(cls, cls())\n"
        "@single\nclass Config:\n    def __init__(self):\n        self.knob = FIRST",
        "Config().knob",
    ),
    "a thread's own": (
        "import threading\nlocal = threading.local()\ndef held():\n"
        "    if not hasattr(local, 'knob'):\n        local.knob = [FIRST]\n    return local.knob",
        "held()[0]",
    ),
}
VALUES = [("1", "7"), ("0.5", "2.5"), ("'easy'", "'hard'"), ("False", "True"), ("(1, 2)", "(1, 3)"), ("3", "'many'")]
CHANGES = {
    "a setter": "{lib}.assign({value})",
    "a setter that is several calls deep": "{lib}.configure(value={value})",
    "a setter from a table": "{lib}.SETTERS[''.join(reversed('tes'))]({value})",
    "text that is run": "exec('held.ass' + 'ign(value)', {{'held': {lib}, 'value': {value}}})",
    "another thread": "import threading\n(t := threading.Thread(None, {lib}.assign, '', [{value}])).start(), t.join()",
    "only a look": "{lib}.read()",
}
LIBRARY = """
import sys
{holder}

def read():
    return {target}

def assign(value):
    {target} = value

def configure(**given):
    first(given)

def first(given):
    second(dict(given))

def second(given):
    third(*given.values())

def third(value):
    assign(value)

SETTERS = {{"set": assign}}
"""
MANY_MODULES = """
import types
for number in range(30):
    sys.modules[f"library.part{number}"] = types.ModuleType(f"library.part{number}")
"""
WAY_IN = """
def backend():
    import library
    return library
"""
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
        return 0, 0.0, False, False, {"seen": repr(look())}

readable, writable = os.pipe()
if os.fork() == 0:
    os.write(writable, repr(look()).encode())
    os._exit(0)
os.wait()
result = {"fork": os.read(readable, 1 << 16).decode(), "workers": None}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    try:
        with envherd.VectorEnv([Probe] * 2) as envs:
            envs.reset()
            result["workers"] = list(envs.step([0, 0])[4]["seen"])
        result["said"] = [str(each.message) for each in caught]
    except envherd.WorkerError as error:
        result["said"] = [str(error)]
print(json.dumps(result))
"""


def generate(seed):
    """The program, and the words for it. The first seeds take each holder in turn."""
    rng = random.Random(seed)
    holder = list(HOLDERS)[seed % len(HOLDERS)]
    change = rng.choice(list(CHANGES))
    first, second = rng.choice(VALUES)
    text, target = HOLDERS[holder]
    modules = {"library": LIBRARY.format(holder=text.replace("FIRST", first), target=target)}
    reader = rng.choice(["library", "facade"])
    modules["facade"] = rng.choice(
        ["from library import read", "def read():\n    import library\n    return library.read()"]
    )
    installed = rng.choice([[], ["library"], ["library", "facade"]])
    look = rng.choice([f"import {reader}\nreturn {reader}.read()", f"return {reader}.read()"])
    is_large = rng.random() < 0.4
    if is_large:
        modules["library"] += MANY_MODULES
    is_named = reader == "library" or rng.random() < 0.5
    if not is_named:
        modules["facade"] += WAY_IN
    script = [
        "import library, facade" if is_named else "import facade",
        CHANGES[change].format(lib="library" if is_named else "facade.backend()", value=second),
        f"def look():\n{textwrap.indent(look, '    ')}",
        f"LOOKS_WHILE_BUILT = {rng.random() < 0.5}",
        ENDING,
    ]
    words = f"{holder}, changed by {change}, with {installed} installed, {is_large=}, {is_named=}"
    return Program("\n".join(script), modules, installed), words
