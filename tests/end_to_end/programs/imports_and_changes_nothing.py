"""Imports the packages that its arguments name, here and in its workers, under `inherit="auto"` and `"none"`."""

import contextlib
import importlib
import json
import sys
import warnings

import gymnasium as gym

import envherd

PACKAGES = []
for package in sys.argv[1:]:
    with contextlib.suppress(Exception):  # it may need a package that is not installed
        importlib.import_module(package)
        PACKAGES.append(package)


class Importer(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(self):
        for package in PACKAGES:
            importlib.import_module(package)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 0.0, False, False, {}

    def flags_and_sizes(self):
        """Of every module of those packages. Other values hold times and addresses, which differ in any two runs."""
        found = {}
        for module_name, module in list(sys.modules.items()):
            if module_name.partition(".")[0] not in PACKAGES or type(module) is not type(sys):
                continue
            for name, value in list(vars(module).items()):
                if value is None or type(value) is bool:
                    found[f"{module_name}.{name}"] = value
                elif type(value) in (list, dict, set) and not name.startswith("__"):
                    found[f"{module_name}.{name}"] = len(value)
        return found


def run(inherit):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with envherd.VectorEnv([Importer], inherit=inherit) as envs:
            envs.reset()
            envs.step([0])
            (state,) = envs.call("flags_and_sizes")
    texts = [str(each.message) for each in caught]
    return state, [text for text in texts if "envherd:" in text and "has not answered for" not in text]


clean, _ = run("none")
carried, warned = run("auto")
differing = {place: [value, carried.get(place)] for place, value in clean.items() if carried.get(place) != value}
with open("result.json", "w") as file:
    json.dump({"imported": PACKAGES, "places": len(clean), "differing": differing, "warned": warned}, file)
