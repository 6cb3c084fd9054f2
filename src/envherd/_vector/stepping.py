"""A worker's hot loop: steps and resets its envs, and writes down the results."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode
from numpy import ndarray

from envherd._runtime import pickling
from envherd._runtime.channel import Payload
from envherd._runtime.seeding import seed_globals
from envherd._runtime.status import ITEM, RESETTING, STEPS, Status
from envherd._vector import protocol
from envherd._vector.frame import Frame
from envherd._vector.infos import SCALARS, Packer
from envherd._vector.leaves import is_array, leaves
from envherd._vector.protocol import Layout, Loss
from envherd._vector.sheet import SheetWriter

_RESTARTED = {"worker_restarted": True}
_SEQUENCES = (tuple, list)


# For one env: its index; that as `ITEM` has it; its row's number; its row of the first array leaf; and the env.
_Line = tuple[int, int, int, Any, Any]


class _Target:
    """The fastest ways to write one worker's rows of a frame.

    Attributes:
        rows: by env, a view of its row in each array leaf.
        lines: for each env, in order. With `vectors`, their rows are memoryviews.
        flagged: the rows whose flags may be set. A step stores no flags in the others.
    """

    def __init__(self, frame: Frame, envs: dict[int, Any], first_row: int, vectors: bool) -> None:
        self.frame = frame
        self.rows = {index: [array[index - first_row, ...] for array in frame.observed] for index in envs}
        firsts = [rows[0].data if vectors else next(iter(rows), None) for rows in self.rows.values()]
        self.lines = [(env, env + 1, env - first_row, row, envs[env]) for env, row in zip(envs, firsts, strict=True)]
        self.rewards, self.terminations, self.truncations = (array.data for array in frame.arrays[:3])
        self.flagged = {env - first_row for env in envs}

    def flag(self, at: int, terminated: Any, truncated: Any) -> None:
        self.flagged.add(at)
        self.terminations[at], self.truncations[at] = terminated, truncated


class Stepper:
    """Runs the requests of `protocol` on one worker's envs."""

    def __init__(self, envs: dict[int, Any], layout: Layout, losses: dict[int, Loss], status: Status) -> None:
        self._envs, self._status, self._words = envs, status, status.words
        self._indices = range(min(envs), max(envs) + 1)
        self._disabled = layout.autoreset is AutoresetMode.DISABLED
        self._same_step = layout.autoreset is AutoresetMode.SAME_STEP
        # A memoryview checks the dtype and shape of what it is given, faster than we can, but only in one dimension.
        space: Any = layout.space
        self._vectors = is_array(space) and len(space.shape) == 1 and space.dtype.isnative
        self._inline = layout.block is None
        # By a request's first byte, if the actions are in shared memory: the frame to write, and those actions.
        self._pulses: list[tuple[_Target, Any] | None] = [None] * 256
        if layout.block is None:
            self._targets = [_Target(Frame(layout.space, len(envs)), envs, self._indices[0], self._vectors)] * 2
        else:
            memory = layout.block.open()
            self._targets = [_Target(frame, envs, 0, self._vectors) for frame in layout.frames(memory)]
            self._sheet = SheetWriter(memory, layout.sheet_offset, layout.num_envs, self._indices)
            self._divert = self._sheet.write
            for operation, batch in enumerate(layout.actions(memory), protocol.STEP_ALL):
                for frame, target in enumerate(self._targets):
                    self._pulses[protocol.first_byte(operation, frame)] = target, batch[min(envs) : max(envs) + 1]
        self._array_actions = bool(layout.action_shape)
        self._array_leaves = [leaf for leaf in leaves(layout.space) if is_array(leaf.space)]
        self._other_leaves = [leaf for leaf in leaves(layout.space) if not is_array(leaf.space)]
        # For a space that is one array, what an observation is when it needs no second look.
        self._dtype = self._targets[0].frame.observed[0].dtype if is_array(layout.space) else None
        self._shape = layout.space.shape
        self._infos, self._final_infos, self._final_observations = Packer(), Packer(), Packer()
        self._pickles: dict[int, bytes] = {}
        # The envs whose next step is not simply `env.step`: those that are done, and those that were lost.
        self._special: dict[int, Loss | None] = dict(losses)
        self._seeds = {env: loss.seed for env, loss in losses.items()}
        self._stage = ""

    def handle(self, request: Payload) -> bytes:
        pulse = self._pulses[request[0]]
        try:
            if pulse is None:
                return self._handle_listed(request)
            target, actions = pulse
            if self._stage != "step":
                self._stage = self._status.stage = "step"
            while target.flagged:
                at = target.flagged.pop()
                target.terminations[at] = target.truncations[at] = False
            if self._array_actions:  # an env may keep or change an array that it is given
                actions = actions.copy()
            if self._sheet.marked:
                self._step_again(actions, target)
            else:
                self._infos.divert = self._divert
                self._step(target.lines, actions, target, None)
        except BaseException:
            self._stage = ""
            self._extras(None)
            raise
        return self._extras(None) if self._infos.tables or self._final_observations.tables or self._pickles else b""

    def _handle_listed(self, request: Payload) -> bytes:
        """A reset or a step of the envs that the request lists."""
        resetting, target = request[0] >> 1 == protocol.RESET, self._targets[request[0] & 1]
        self._stage = self._status.stage = "reset" if resetting else "step"
        envs, arguments = pickling.loads(memoryview(request)[1:])
        lines = [target.lines[index - self._indices.start] for index in envs]
        rows = [at for _, _, at, _, _ in lines]
        for at in rows:
            target.rewards[at] = target.terminations[at] = target.truncations[at] = 0
        for each in self._targets:  # the caller may copy these rows from one frame to the other
            each.flagged.update(rows)
        self._infos.divert = None
        if resetting:
            self._reset(envs, arguments, target)
        else:
            self._step(lines, arguments, target, None)
        if self._inline:
            return self._extras((list(envs), [array[rows].tobytes() for array in target.frame.arrays]))
        return self._extras(None)

    def _extras(self, rows: tuple[list[int], list[bytes]] | None) -> bytes:
        """Take all that is to go into the reply."""
        extras = self._infos.take(), self._final_infos.take(), self._final_observations.take(), self._pickles, rows
        self._pickles = {}
        return pickle.dumps(extras, 5) if any(extras) else b""

    def _step_again(self, actions: Any, target: _Target) -> None:
        """A step of every env, after one that left infos on the sheet."""
        sheet = self._sheet
        if sheet.steady:
            held: dict[int, Any] = {}
            self._infos.divert = None
            self._step(target.lines, actions, target, held)
            if sheet.write_all(held.values()):
                return
            sheet.clear()
            self._infos.divert = self._divert
            for index, info in held.items():
                self._words[ITEM] = index + 1
                self._infos.add(index, info)
        else:
            sheet.clear()
            self._infos.divert = self._divert
            self._step(target.lines, actions, target, None)
        sheet.review()

    def _step(self, lines: list[_Line], actions: Any, target: _Target, held: dict[int, Any] | None) -> None:
        """The flags must be lowered already. With `held`, infos of scalars are copied there, to be packed later."""
        words, special, vectors, rewards = self._words, self._special, self._vectors, target.rewards
        # Not strict, because an array's iterator ends by raising and catching an exception.
        for (index, item, at, row, env), action in zip(lines, actions):  # noqa: B905
            words[ITEM] = item
            result = self._special_step(index) if index in special else env.step(action)
            try:
                observation, rewards[at], terminated, truncated, info = result
                if terminated or truncated:
                    target.flag(at, terminated, truncated)
            except (TypeError, ValueError):
                observation, rewards[at], terminated, truncated, info = _checked(result, index)
                target.flag(at, terminated, truncated)
            if terminated or truncated:
                if self._same_step:
                    self._final_observations.add(index, {"obs": observation})
                    self._final_infos.add(index, info)
                    restarted = info is _RESTARTED
                    observation, info = self._autoreset(index)
                    if restarted:
                        info = {**info, **_RESTARTED}
                else:
                    special[index] = None
            if vectors:
                try:
                    row[:] = observation
                except (TypeError, ValueError, BufferError):
                    self._write(index, observation, target)
            elif type(observation) is ndarray and observation.dtype is self._dtype and observation.shape == self._shape:
                row[...] = observation
            else:
                self._write(index, observation, target)
            if info or type(info) is not dict:
                if held is not None and type(info) is dict and SCALARS.issuperset(map(type, info.values())):
                    held[index] = info.copy()
                else:
                    self._infos.add(index, info)
        words[STEPS] += len(lines)

    def _special_step(self, index: int) -> tuple[Any, ...]:
        loss = self._special[index]
        if loss is not None and not loss.running:
            raise ResetNeeded("Cannot call step() before reset()")
        if loss is not None and not loss.done:
            del self._special[index]
            return loss.observation, 0.0, False, True, _RESTARTED
        if self._disabled:
            raise ResetNeeded(
                f"env {index} has ended its episode, and autoreset is disabled: "
                "reset it with options={'reset_mask': mask} before the next step"
            )
        observation, info = self._autoreset(index)
        del self._special[index]
        return observation, 0.0, False, False, info if loss is None else {**info, **_RESTARTED}

    def _autoreset(self, index: int) -> tuple[Any, Any]:
        self._words[RESETTING] = 1
        result = self._reset_env(index, {})
        self._words[RESETTING] = 0
        return result

    def _reset_env(self, index: int, arguments: dict[str, Any]) -> tuple[Any, Any]:
        if arguments or self._seeds:
            derived = self._seeds.pop(index, None)
            if derived is not None and arguments.get("seed") is None:
                arguments = {**arguments, "seed": derived}
            if arguments.get("seed") is not None:
                seed_globals(arguments["seed"])
        result = self._envs[index].reset(**arguments)
        if not isinstance(result, _SEQUENCES) or len(result) != 2:
            raise TypeError(f"env {index}'s reset must return (observation, info), got {repr(result)[:200]}")
        return result[0], result[1]

    def _reset(self, indices: list[int], arguments: list[dict[str, Any]], target: _Target) -> None:
        for index, each in zip(indices, arguments, strict=True):
            self._words[ITEM] = index + 1
            observation, info = self._reset_env(index, each)
            if self._special.pop(index, None) is not None:
                info = {**info, **_RESTARTED}
            self._write(index, observation, target)
            self._infos.add(index, info)

    def prepare_for_call(self, index: int) -> None:
        """An env that was running when it was lost must be so again, or `render` and its like would fail."""
        self._stage = ""
        loss = self._special.get(index)
        if loss is not None and loss.running and index in self._seeds:
            self._reset_env(index, {})

    def _write(self, index: int, observation: Any, target: _Target) -> None:
        for leaf, row in zip(self._array_leaves, target.rows[index], strict=True):
            value = leaf.pick(observation, index)
            exact = type(value) is ndarray and value.dtype == row.dtype and value.shape == row.shape
            row[...] = value if exact else leaf.fit(value, index)
        if self._other_leaves:
            values = [leaf.pick(observation, index) for leaf in self._other_leaves]
            self._pickles[index] = pickling.dumps(values, f"the observation of env {index}")


def _checked(result: Any, index: int) -> tuple[Any, ...]:
    """A step's result with plain scalars, or the error that says what is wrong with it."""
    if not isinstance(result, _SEQUENCES) or len(result) != 5:
        came = f"{len(result)} values" if isinstance(result, _SEQUENCES) else repr(result)[:200]
        raise TypeError(
            f"env {index}'s step must return (observation, reward, terminated, truncated, info), got {came}"
        ) from None
    scalars = []
    for name, value in zip(("reward", "terminated", "truncated"), result[1:4], strict=True):
        array = np.asarray(value)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise TypeError(f"env {index}'s {name} must be one number, got {repr(value)[:200]}") from None
        scalars.append(array.item())
    return result[0], *scalars, result[4]
