"""Unity ML-Agents players on envherd's workers."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from envherd._extras import requires
from envherd._runtime.options import OptionArgs, Options
from envherd._runtime.supervision.front_end import FrontEnd, single_threaded
from envherd._vector import checks

with requires("mlagents_envs", "unity", "envherd.unity"):
    from envherd._unity.launch import Launch
    from envherd._unity.players import Players
    from envherd._unity.side_channels import SideChannels
    from envherd._unity.steps import UnityStep

if TYPE_CHECKING:
    from mlagents_envs.base_env import ActionTuple, BehaviorSpec
    from typing_extensions import Unpack

__all__ = ["UnityEnvs"]


@single_threaded
class UnityEnvs(FrontEnd):
    """Runs `mlagents_envs.UnityEnvironment`s, one in each supervised worker.

    With `file_name=None` it waits for the Unity Editor on port 5004, and `num_envs` must be 1.

    A player that does not answer within `timeout_wait` is killed, and `WorkerTimeout` is raised. One that quits in good
    order raises ML-Agents' `UnityCommunicatorStoppedException`. The other envs' steps can still be had from `recv`.

    After a restart, the terminal steps hold every agent whose episode was under way: `interrupted`, with a reward of 0
    and its last observation. The new player has a new seed. It is sent the latest engine configuration, environment
    parameters and float properties. On any other channel it is sent what went with the first reset.

    A player logs to `Player-N.log` in `log_folder`, or where `-logFile` in `additional_args` says. Otherwise its output
    goes to the logger `mlagents_envs.env_utils` at the level `DEBUG`.

    Args:
        file_name: the player's path, or None for the Unity Editor.
        num_envs: how many players to start.
        seed: env `i` gets `seed + i`.
        base_port: env `i` uses `base_port + i`. By default each gets a free port.
        side_channels: a list that all envs share, or a function from an env's index to its own list.
            The channels stay in this process.
        no_graphics: this, `no_graphics_monitor`, `timeout_wait`, `additional_args`, `log_folder` and `num_areas` are
            as for `UnityEnvironment`.
        **options: `timeout`, `max_restarts` and the other options in docs/reference.md.
    """

    def __init__(
        self,
        file_name: str | os.PathLike[str] | None,
        num_envs: int,
        seed: int = 0,
        base_port: int | None = None,
        *,
        side_channels: SideChannels | None = None,
        no_graphics: bool = False,
        no_graphics_monitor: bool = False,
        timeout_wait: float = 60,
        additional_args: Sequence[str] | None = None,
        log_folder: str | os.PathLike[str] | None = None,
        num_areas: int = 1,
        **options: Unpack[OptionArgs],
    ) -> None:
        if isinstance(additional_args, str):
            raise TypeError(f"additional_args must be a list with an item for each argument, got {additional_args!r}")
        launch = Launch(
            None if file_name is None else os.fspath(file_name),
            num_envs,
            seed,
            base_port,
            no_graphics,
            no_graphics_monitor,
            timeout_wait,
            tuple(map(str, additional_args or ())),
            None if log_folder is None else os.path.abspath(log_folder),
            num_areas,
        )
        parsed = Options.parse(options)
        if launch.log_folder is not None:
            os.makedirs(launch.log_folder, exist_ok=True)
        self.num_envs = int(num_envs)
        self._players = Players(launch, side_channels or (), parsed)
        self._adopt(self._players.group)

    @property
    def behavior_specs(self) -> dict[str, BehaviorSpec]:
        """The spec of each behavior that has appeared in some env. It is empty until the first reset."""
        return dict(self._players.specs)

    @property
    def side_channels(self) -> list[list[Any]]:
        """Each env's side channels."""
        return [list(channels.values()) for channels in self._players.router.channels]

    def reset(self) -> list[UnityStep]:
        """Reset every env. Steps that are still in flight are discarded.

        After Ctrl-C, a player that stays silent for three seconds is replaced. The Editor is waited for.
        """
        return self._players.reset()

    def step(self, actions: Sequence[Mapping[str, ActionTuple]]) -> list[UnityStep]:
        """Step every env. `actions` has a dict for each, in which a behavior that is left out gets zeros.

        It maps each behavior to an `ActionTuple`, with a row for each agent in the env's last decision steps. Wrong
        actions are refused before any is sent.
        """
        self.send(actions)
        return self._players.recv(self.num_envs)

    def send(self, actions: Sequence[Mapping[str, ActionTuple]], env_ids: Sequence[int] | None = None) -> None:
        """Start a step of some envs, by default all, without waiting. `actions` has a dict for each of them."""
        envs = checks.env_ids(env_ids, self.num_envs)
        if isinstance(actions, Mapping):
            raise TypeError(f"actions must be a list with a dict for each of {len(envs)} envs, got one dict")
        self._players.send(envs, checks.split_actions(None, actions, len(envs)))

    def recv(self, min_envs: int = 1, timeout: float | None = None) -> list[UnityStep]:
        """Wait until `min_envs` of the envs that were sent an action are ready, and return all that are.

        After `timeout` seconds it raises `multiprocessing.TimeoutError`, and nothing is lost.
        """
        self._group.check_open()
        checks.check_min_envs(min_envs, len(self._players.out))
        return self._players.recv(min_envs, timeout)
