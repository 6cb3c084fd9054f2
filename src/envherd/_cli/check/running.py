"""The probe that plays an env for a while, and watches its values, its time and what it holds."""

from __future__ import annotations

import contextlib
import gc
import pickle
from time import perf_counter, process_time, sleep
from typing import Any

import psutil

from envherd._cli.check.contract import Inspector
from envherd._cli.check.playing import RandomAgent, build, close
from envherd._cli.finding import Finding, counted
from envherd._cli.target import Target
from envherd._env.proxy import Proxy
from envherd._runtime.worker.randomness.generators import global_states
from envherd._runtime.worker.randomness.seeding import seed_globals

_MB = 1 << 20
SEED = 0
# Memory leaks if it grows by this much in each of the two spans that follow the warm-up.
_LEAK_BYTES = _MB
# The processor time that was measured may be short by so many ticks of its clock.
_DOUBTFUL_TICKS = 4
_TRIAL_SECONDS = 0.3
# A pause is a voluntary context switch. Where the system counts none, a step of more seconds than this counts as one.
_SLOW_STEP = 0.0005


def _generator_states() -> dict[str, bytes]:
    states = global_states()
    names = {"random": "random", "numpy": "np.random", "torch": "torch"}
    return {name: pickle.dumps(states[key]) for key, name in names.items() if key in states}


def _generators(env: Any) -> Finding:
    """After play: which global generators have moved since they were seeded."""
    if isinstance(env.unwrapped, Proxy):
        return Finding("generators", "ok", "It has a process of its own, and so shares no global generator.")
    now = _generator_states()
    seed_globals(SEED)
    used = [name for name, state in _generator_states().items() if state != now[name]]
    if not used:
        return Finding("generators", "ok", "It draws from no global generator.")
    text = f"It uses the global generator of {' and '.join(used)}, which envs in one process share."
    return Finding("generators", "warning", text, "Draw from self.np_random, which super().reset(seed=seed) seeds.")


class _Holdings:
    """What this process and its descendants hold at one moment."""

    def __init__(self, steps: int) -> None:
        gc.collect()
        me = psutil.Process()
        self.steps = steps
        self.threads = me.num_threads()
        self.memory = me.memory_info().rss
        self.children = 0
        self.childrens_seconds = 0.0
        for child in me.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.status() != psutil.STATUS_ZOMBIE:
                    self.memory += child.memory_info().rss
                    self.children += 1
                    self.childrens_seconds += sum(child.cpu_times()[:2])


def _memory(marks: list[_Holdings]) -> Finding:
    first, middle, last = marks
    if min(middle.memory - first.memory, last.memory - middle.memory) < _LEAK_BYTES:
        return Finding("memory", "ok", f"Its worker holds {last.memory / _MB:,.0f} MB, with no steady growth.")
    each = (last.memory - first.memory) / (last.steps - first.steps)
    text = f"It grows by {each / 1024:,.1f} KB a step, which is {each * 1e6 / 2**30:,.1f} GB in a million steps."
    fix = "Look for a list or cache that reset never clears. Until then, pass max_worker_memory=."
    return Finding("memory", "warning", text, fix)


def _company(before: _Holdings, marks: list[_Holdings], after: _Holdings) -> list[Finding]:
    findings = []
    for topic, field, nouns, fix in (
        ("threads", "threads", ("thread", "threads"), "Start them once, or join each when its work is done."),
        ("processes", "children", ("child process", "child processes"), "End each, and wait for it, in close."),
    ):
        first, middle, last, left = (max(0, getattr(each, field) - getattr(before, field)) for each in (*marks, after))
        if first < middle < last:
            text = f"It keeps starting {nouns[1]}: {last} after {marks[-1].steps:,} steps."
            findings.append(Finding(topic, "warning", text, fix))
        elif left and topic == "processes":
            text = f"It leaves {counted(left, *nouns)} running after close, for envherd to end."
            findings.append(Finding(topic, "warning", text, fix))
        else:
            findings.append(
                Finding(topic, "ok", f"It runs {counted(last, *nouns)}." if last else f"It runs no {nouns[1]}.")
            )
    return findings


def _clock_tick() -> float:
    """The steps in which processor time is counted: 16 ms on Windows."""
    began = process_time()
    while (now := process_time()) == began:
        pass
    return now - began


def _share_of_a_core() -> float:
    """What pure computation gets on this machine just now."""
    began = perf_counter()
    used = process_time()
    while (elapsed := perf_counter() - began) < _TRIAL_SECONDS:
        pass
    return min(1.0, (process_time() - used) / elapsed)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"


def _time(steps: int, seconds: float, computing: float, pauses: int, resets: list[float]) -> tuple[Finding, bool]:
    """The finding, and whether the env waits more than it computes.

    Little processor time does not show that, for a busy machine takes the core from any code. So the env must also
    have paused by itself often, and have had less of a core than a plain loop gets just now.
    """
    at_most = computing + _DOUBTFUL_TICKS * _clock_tick()
    may_wait = pauses >= max(5, steps / 50) and at_most < seconds / 2
    waits = may_wait and at_most < seconds * _share_of_a_core() / 2
    text = f"A step takes {_milliseconds((seconds - sum(resets)) / (steps - len(resets)))}"
    text += f", and a reset {_milliseconds(sum(resets) / len(resets))}. " if resets else ". "
    if waits:
        text += f"It waits for {1 - computing / seconds:.0%} of that, so it gains from more workers than cores."
    elif may_wait:
        text += "This machine is too busy to tell whether it computes or waits."
    else:
        text += "It computes, so it gains nothing from more workers than cores."
    return Finding("time", "ok", text), waits


def play(target: Target, most_steps: float, most_seconds: float) -> tuple[list[Finding], int, bool]:
    """The findings, the number of steps that were taken, and whether the env waits more than it computes."""
    before = _Holdings(0)
    env = build(target)
    agent = RandomAgent(env, SEED)
    inspector = Inspector(env.observation_space)
    me = psutil.Process()
    inspector.look(agent.begin(), 0.0)
    begun = _Holdings(0)
    marks: list[_Holdings] = []
    seconds = computing = 0.0
    pauses = slow_steps = 0
    resets: list[float] = []
    began_all = perf_counter()
    for third in (1, 2, 3):
        pauses -= me.num_ctx_switches().voluntary
        while True:
            action = agent.action()
            resetting = agent.done
            used = process_time()
            began = perf_counter()
            observation, reward, _ = agent.advance(action)
            took = perf_counter() - began
            computing += process_time() - used
            resets += [took] * resetting
            seconds = seconds + took
            slow_steps = slow_steps + (took > _SLOW_STEP)
            inspector.look(observation, reward)
            if agent.steps >= most_steps * third / 3 or (
                perf_counter() - began_all >= most_seconds * third / 3 and agent.steps >= 5 * third
            ):
                break
        pauses += me.num_ctx_switches().voluntary
        marks.append(_Holdings(agent.steps))
    # A simulator in a process of its own needs a core too.
    computing += max(0.0, marks[-1].childrens_seconds - begun.childrens_seconds)
    generators = _generators(env)
    close(env)
    sleep(0.001)  # after this, a system that counts pauses has counted one
    time, waits = _time(
        agent.steps, seconds, computing, pauses if me.num_ctx_switches().voluntary else slow_steps, resets
    )
    findings = [*inspector.findings(), generators, time, *_company(before, marks, _Holdings(0)), _memory(marks)]
    return findings, agent.steps, waits


def actions_of(target: Target, steps: int) -> list[Any]:
    """The first actions that `play` takes."""
    env = build(target)
    agent = RandomAgent(env, SEED)
    return [agent.action() for _ in range(steps)]
