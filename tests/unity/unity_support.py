"""What the Unity tests share."""

import json
import pathlib
import shlex
import sys


class StandIn:
    """An executable that runs the stand-in player, and what its processes have seen."""

    def __init__(self, folder):
        self.path, self._traces = folder / "player.x86_64", folder / "traces"
        self._traces.mkdir()
        command = [sys.executable, pathlib.Path(__file__).with_name("stand_in.py"), "--trace", self._traces]
        self.path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        self.path.chmod(0o755)

    def players(self):
        """For each process so far, the latest of each fact, and under "mail" its side channel messages."""
        found = []
        for path in self._traces.iterdir():
            facts = {"mail": [], "steps": 0}
            for line in path.read_text().split("\n")[:-1]:
                fact = json.loads(line)
                if "channel" in fact:
                    facts["mail"].append((fact["channel"], bytes.fromhex(fact["message"])))
                else:
                    facts.update(fact)
            if "pid" in facts:
                found.append(facts)
        return found

    def with_seed(self, seed):
        (player,) = (each for each in self.players() if each.get("seed") == seed)
        return player
