"""Runs ML-Agents' own trainer on envherd's workers, by giving it another `EnvManager`."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from time import monotonic
from typing import Any
from unittest import mock

from mlagents.trainers import cli_utils, learn
from mlagents.trainers.behavior_id_utils import get_global_agent_id
from mlagents.trainers.env_manager import EnvironmentStep, EnvManager
from mlagents.trainers.settings import ParameterRandomizationSettings
from mlagents.trainers.training_analytics_side_channel import TrainingAnalyticsSideChannel
from mlagents_envs import logging_util
from mlagents_envs.base_env import TerminalSteps
from mlagents_envs.exception import UnityEnvironmentException
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfig, EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel
from mlagents_envs.timers import hierarchical_timer

from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.options import Options
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.supervision.limits.restarts import RestartPolicy
from envherd._unity.launch import Launch
from envherd._unity.players import Players
from envherd._unity.steps import UnityStep
from envherd.errors import WorkerError

log = logging_util.get_logger("envherd.unity")  # with the trainer's format and level

_REPORT_INTERVAL = 60.0
# A worker that outlasts its own wait for the player by this many seconds is stuck itself.
_WORKER_SLACK = 60.0
# The exceptions that a new player may cure. Others, such as for a NaN observation, end the run.
_RESTARTABLE = (
    *("WorkerCrashed", "WorkerTimeout", "UnityEnvironmentException"),
    *("UnityCommunicationException", "UnityCommunicatorStoppedException"),
)


@contextlib.contextmanager
def _as_unity_errors() -> Iterator[None]:
    """The trainer stops its threads before saving the model only for exceptions that it knows."""
    try:
        yield
    except WorkerError as error:
        raise UnityEnvironmentException("\n".join([str(error), *getattr(error, "__notes__", ())])) from error


class _TrainerPolicy(RestartPolicy):
    """Adds the trainer's restart flags, in which -1 is no limit."""

    def __init__(self, options: Options, settings: Any) -> None:
        super().__init__(options)
        self._settings = settings

    def refusal(self, worker: WorkerHandle, failure: Failure, now: float, tries: int) -> str | None:
        settings = self._settings
        since = now - self._settings.restarts_rate_limit_period_s
        if failure.raised is not None and failure.raised.types[0] not in _RESTARTABLE:
            return ""
        if 0 <= settings.max_lifetime_restarts <= worker.restarts:
            return f"It was not restarted, because of --max-lifetime-restarts={settings.max_lifetime_restarts}."
        if 0 <= settings.restarts_rate_limit_n <= sum(time > since for time in worker.restart_times):
            return (
                f"It was not restarted, because of --restarts-rate-limit-n={settings.restarts_rate_limit_n} "
                f"and --restarts-rate-limit-period-s={settings.restarts_rate_limit_period_s}."
            )
        return super().refusal(worker, failure, now, tries)


class HerdEnvManager(EnvManager):  # type: ignore[misc]
    """Takes the place of `SubprocessEnvManager`, and steps first-ready as it does."""

    def __init__(self, launch: Launch, run_options: Any, num_envs: int) -> None:
        super().__init__()
        settings = run_options.env_settings
        # The default port cannot be told from one in the configuration file that each run writes.
        usual = settings.base_port == cli_utils.parser.get_default("base_port")
        free = usual and "base_port" not in cli_utils.DetectDefault.non_default_args
        launch = dataclasses.replace(launch, num_envs=num_envs, base_port=None if free else launch.base_port)
        engine = EngineConfigurationChannel()
        engine.set_configuration(EngineConfig(*(getattr(run_options.engine_settings, f) for f in EngineConfig._fields)))
        self._parameters = EnvironmentParametersChannel()
        self._stats = [StatsSideChannel() for _ in range(num_envs)]
        analytics = TrainingAnalyticsSideChannel()
        limit = launch.timeout_wait + _WORKER_SLACK
        with _as_unity_errors():
            self._players = Players(
                launch,
                lambda env: [self._parameters, engine, self._stats[env], *([analytics] if env == 0 else [])],
                Options(start_timeout=limit, timeout=limit, max_restarts=sys.maxsize),
            )
            self._players.group.policy = _TrainerPolicy(self._players.group.options, settings)
            self._analytics = analytics if self._players.takes_analytics() else None
        if self._analytics is not None:
            self._analytics.environment_initialized(run_options)
        self._idle: dict[int, UnityStep] = {}
        self._decisions: list[dict[str, Any]] = [{} for _ in range(num_envs)]
        self._next_report = monotonic() + _REPORT_INTERVAL

    def _reset_env(self, config: dict[str, Any] | None = None) -> list[Any]:
        self.set_env_parameters(config)
        self._idle = {}
        with _as_unity_errors():
            self._idle = {step.env_id: step for step in self._players.reset()}
        return [EnvironmentStep(step, env, {}, {}) for env, step in self._idle.items()]

    def _step(self) -> list[Any]:
        with _as_unity_errors():
            for env, step in self._idle.items():
                with hierarchical_timer("HerdEnvManager._take_step"):
                    self._decisions[env] = decisions = {
                        behavior: self.policies[behavior].get_action(steps, env)
                        for behavior, (steps, _) in step.items()
                        if behavior in self.policies
                    }
                actions = {behavior: each.env_action for behavior, each in decisions.items() if len(each.agent_ids)}
                self._players.send([env], [actions])
            self._idle = {step.env_id: step for step in self._players.recv(1)}
        if monotonic() > self._next_report:
            self._report_shares()
        for step in self._idle.values():
            if step.worker_restarted:
                self._forget_agents(step)
        return [
            EnvironmentStep(step, env, self._decisions[env], self._stats[env].get_and_reset_stats())
            for env, step in self._idle.items()
        ]

    def _forget_agents(self, step: UnityStep) -> None:
        """Drop a lost player's unfinished trajectories, so that the trainer learns nothing from the loss."""
        self._decisions[step.env_id] = {}
        for behavior, (decisions, lost) in step.items():
            step[behavior] = decisions, TerminalSteps.empty(self._players.specs[behavior])
            for agent in lost.agent_id if behavior in self.agent_managers else ():
                name = get_global_agent_id(step.env_id, agent)
                self.agent_managers[behavior]._clean_agent_data(name)
                self.agent_managers[behavior]._clear_group_status_and_obs(name)

    def set_env_parameters(self, config: dict[str, Any] | None = None) -> None:
        for name, sampler in (config or {}).items():
            if isinstance(sampler, ParameterRandomizationSettings):
                sampler.apply(name, self._parameters)

    def on_training_started(self, behavior_name: str, trainer_settings: Any) -> None:
        if self._analytics is not None:
            self._analytics.training_started(behavior_name, trainer_settings)

    @property
    def training_behaviors(self) -> dict[str, Any]:
        return dict(self._players.specs)

    def _report_shares(self) -> None:
        self._next_report = monotonic() + _REPORT_INTERVAL
        stats = self._players.group.stats()
        total = max(1, sum(row.steps for row in stats))
        lines = [f"  env {r.index}: {r.steps:,} steps, {r.steps / total:.1%}, restarts: {r.restarts}" for r in stats]
        log.info("Each instance's share of the steps:\n%s", "\n".join(lines))

    def close(self) -> None:
        self._players.group.close()
        self._report_shares()


def _launch(
    env_path: str | None,
    no_graphics: bool,
    no_graphics_monitor: bool,
    seed: int,
    num_areas: int,
    timeout_wait: int,
    start_port: int | None,
    env_args: list[str] | None,
    log_folder: str,
) -> Launch:
    """Takes the place of `create_environment_factory`, whose result the trainer hands to the manager."""
    graphics = (no_graphics, no_graphics_monitor)
    arguments = tuple(map(str, env_args or ()))
    return Launch(env_path, 1, seed, start_port, *graphics, timeout_wait, arguments, log_folder, num_areas)


def main(arguments: list[str]) -> None:
    """Do what `mlagents-learn` does with these arguments."""
    cli_utils.parser.prog = "envherd unity-learn"
    with mock.patch.multiple(learn, SubprocessEnvManager=HerdEnvManager, create_environment_factory=_launch):
        learn.run_cli(learn.parse_command_line(arguments))
