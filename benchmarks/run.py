"""Runs the benchmarks, each in a process of its own. Writes build/bench/NAME.json, and the README's chart."""

import argparse
import dataclasses
import importlib
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NAMES = [
    "policy",
    "vector",
    "collector",
    "first_ready",
    "user_envs",
    "simulators",
    "training",
    "scaling",
    "cores",
    "recovery",
    "replay",
    "population",
    "suite",
    "actors",
    "async_envs",
    "multi_agent",
    "branch",
    "external",
    "cluster",
]


def run_one(name, quick):
    tables = []
    for table in importlib.import_module(name).run(quick):
        print(table, end="\n\n", flush=True)
        tables.append(table)
    if not quick:
        results = ROOT / "build" / "bench" / f"{name}.json"
        results.parent.mkdir(parents=True, exist_ok=True)
        results.write_text(json.dumps([dataclasses.asdict(table) for table in tables], indent=1))
        if name == "policy":
            importlib.import_module("chart").draw(tables, ROOT / "docs" / "speed.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(NAMES)}")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that they run")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no benchmark is called {min(unknown)!r}; there are {', '.join(NAMES)}")
    if len(arguments.names) == 1:
        run_one(arguments.names[0], arguments.quick)
    else:
        command = [sys.executable, __file__, *["--quick"] * arguments.quick]
        failed = [name for name in arguments.names or NAMES if subprocess.call([*command, name])]
        sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
