"""Runs the probes, each in a new worker, and draws the conclusions."""

from __future__ import annotations

import dataclasses
import os
import reprlib
import shlex
from collections.abc import Callable

from envherd._cli.check import contract, replaying, running
from envherd._cli.finding import Finding, Level
from envherd._cli.sandbox import SandboxError, isolated
from envherd._cli.target import Target
from envherd._runtime.diagnostics import records
from envherd._vector.replay import attributes, formats
from envherd._vector.replay.episodes import Episode

_MAX_REPLAYED_STEPS = 300
_FIXES = {
    "raised": "Mend the error. It would end a training run at the same place.",
    "crashed": "Look at the native code or the exit there. To train on through a rare crash, pass max_restarts=.",
    "hung": "Find what it waits for there, or raise --timeout if it is only slow. In training, pass timeout=.",
}


@dataclasses.dataclass
class Examination:
    """One env's check.

    Attributes:
        packed_by_default: `num_workers="auto"` packs this env.
        safe_to_pack: None if the check did not get that far.
        replays: `recover="replay"` can bring it back; None if that was not tried.
        waits: the env waits more than it computes.
    """

    target: Target
    steps: int
    seconds: float
    timeout: float
    findings: list[Finding] = dataclasses.field(default_factory=list)
    packed_by_default: bool = False
    safe_to_pack: bool | None = None
    waits: bool = False
    replays: bool | None = None
    _trace: replaying.Trace | None = None

    def run(self, advance: Callable[[str, float], None]) -> None:
        """After a failure in a probe that the later ones depend on, those are left out."""
        probes = [
            ("start", "building one env", self._identify, True),
            ("start", "starting two workers", self._start, False),
            ("run", "playing with random actions", self._play, True),
            ("checker", "running Gymnasium's checker", self._checker, False),
            ("seed", "replaying a seed", self._seed, False),
            ("replay", "replaying an episode in a new env", self._replay, False),
            ("packing", "running two envs in one process", self._packing, False),
        ]
        for place, (topic, doing, probe, vital) in enumerate(probes):
            advance(doing, place / len(probes))
            try:
                probe()
            except SandboxError as failed:
                finding = Finding(topic, "fault", f"It {failed.what}", _FIXES[failed.kind], failed.evidence)
                self.findings.append(self._recorded(finding, failed) if topic == "run" else finding)
                if vital:
                    self.findings.append(Finding("the rest", "skipped", "The other checks need an env that runs."))
                    return

    def _recorded(self, finding: Finding, failed: SandboxError) -> Finding:
        """With the seed and the actions that led to a failure, and a file for `envherd replay`."""
        if failed.failure is None:
            return finding
        try:
            actions = isolated(self.timeout, running.actions_of, self.target, failed.failure.place.part)
            episode = formats.dump_episode(Episode({"seed": running.SEED}, actions=actions))
            body = {"env_fn": self.target.text, "env": 0, "autoreset_mode": "NextStep", "episode": episode}
            path = records.write(os.getcwd(), failed.failure, "gymnasium", body, None)
        except (SandboxError, OSError):
            return finding
        last = ", ".join(reprlib.repr(getattr(each, "tolist", lambda each=each: each)()) for each in actions[-5:])
        history = (
            f"That was after reset(seed={running.SEED}) and {len(actions):,} random actions"
            + f", the last {last}" * bool(last)
        )
        again = f"To run it again:\n    envherd replay {shlex.quote(os.path.basename(path))}"
        return dataclasses.replace(finding, text=f"{finding.text}\n{history}.", fix=f"{finding.fix} {again}")

    def _replay(self) -> None:
        if self._trace is None:
            self.findings.append(Finding("replay", "skipped", "It needs a seed that reproduces."))
            return
        try:
            trials = isolated(self.timeout, replaying.resumes, self.target, len(self._trace))
        except SandboxError as failed:
            self.findings.append(Finding("replay", "skipped", f"With a second env after the first, it {failed.what}"))
            return
        self.replays = not trials.failed and not trials.attributes
        keep = f"{attributes.described(trials.attributes)}. " if trials.attributes else ""
        if trials.failed:
            text = f"{trials.failed} of {trials.made} episodes do not replay in a new env, so a restart would cut them."
            fix = "Set all other state in reset, and draw from generators that are attributes of the env or a wrapper."
            self.findings.append(Finding("replay", "warning", text, keep + fix))
        elif trials.attributes:
            text = "Its episodes replay in a new env, but some attributes outlive an episode, and would be lost."
            self.findings.append(Finding("replay", "warning", text, keep.strip()))
        else:
            text = (
                f"{trials.made} episodes replay exactly in a new env, so recover='replay' and state_dict work with it."
            )
            self.findings.append(Finding("replay", "ok", text))

    def _identify(self) -> None:
        self.target, self._obstacle = isolated(self.timeout, contract.identify, self.target)
        self.packed_by_default = self._obstacle is None

    def _start(self) -> None:
        # This worker has workers of its own, whose time limit must come first.
        limit = self.timeout + 10
        self.findings.append(isolated(2 * limit + 10, contract.start, self.target, limit))

    def _play(self) -> None:
        findings, self.steps, self.waits = isolated(self.timeout, running.play, self.target, self.steps, self.seconds)
        self.findings += findings

    def _checker(self) -> None:
        # The checker resets and steps about 20 times, and the time limit does not start again between them.
        self.findings.append(isolated(5 * self.timeout, contract.gymnasium_checker, self.target))

    def _seed(self) -> None:
        steps = max(4, min(_MAX_REPLAYED_STEPS, self.steps // 4))
        (first, again), declared = isolated(self.timeout, replaying.alone, self.target, steps)
        (elsewhere, _), _ = isolated(self.timeout, replaying.alone, self.target, steps)
        if where := replaying.parting(first, elsewhere):
            text = f"The same seed and actions give other results in another process, {where}."
            fix = (
                "Call super().reset(seed=seed), and draw from self.np_random only. Look for a generator "
                "with no seed, the clock, and the order of a set."
            )
        elif where := replaying.parting(first, again):
            text = f"The same seed and actions give other results the second time, {where}."
            fix = "Some state outlives reset. Set all of it there, and seed every generator from its seed."
        else:
            self._trace = first
            self.findings.append(Finding("seed", "ok", f"A seed reproduces {steps} steps, also in another process."))
            return
        if declared:
            self.findings.append(Finding("seed", "warning", f"{text} It is registered as nondeterministic."))
        else:
            self.findings.append(Finding("seed", "fault", text, fix))

    def _packing(self) -> None:
        self.safe_to_pack = False
        evidence = ""
        fix = "Keep its state on the instance, and none in globals, classes or a library that all instances share."
        if self._trace is None:
            reason = "without a seed that reproduces, nothing shows that two envs leave each other alone."
            fix = ""
        else:
            try:
                traces = isolated(self.timeout, replaying.in_company, self.target, len(self._trace) - 1)
            except SandboxError as failed:
                reason = f"with two envs in one process it {failed.what}"
                evidence = failed.evidence
            else:
                where = next(filter(None, (replaying.parting(self._trace, trace) for trace in traces)), None)
                if where is None:
                    self.safe_to_pack = True
                    text = "safe to pack: a second env in the same process changes none of its results."
                    if self._obstacle is not None:
                        text += f" By default it gets a process of its own: {self._obstacle}."
                    self.findings.append(Finding("packing", "ok", text))
                    return
                reason = f"a second env in the same process changes its results, {where}."
        wrong = self.packed_by_default and self._trace is not None
        if self.packed_by_default:
            fix += " envherd packs it by default: set metadata['envherd_pack'] = False, or use the code below."
        else:
            fix += " By default envherd gives it a process of its own, which is safe."
        level: Level = "fault" if wrong else "warning"
        self.findings.append(Finding("packing", level, f"not safe to pack: {reason}", fix.strip(), evidence))
