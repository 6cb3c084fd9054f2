"""A `UnityEnvironment` that keeps its player's output, and notices at once when the player dies."""

from __future__ import annotations

import atexit
import logging
import subprocess
import threading
import time
from collections.abc import Callable
from typing import Any

from mlagents_envs import env_utils
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.exception import UnityEnvironmentException, UnityWorkerInUseException
from mlagents_envs.rpc_communicator import RpcCommunicator

from envherd._runtime import system
from envherd._unity.launch import Launch, Tail
from envherd.errors import WorkerCrashed, WorkerTimeout

_LOOK_INTERVAL = 0.05


class _Silence(Exception):
    """The player has not answered within `timeout_wait`."""


class _Communicator(RpcCommunicator):  # type: ignore[misc]
    """The base class looks at the player every 6 seconds, and not at all in the second half of the handshake."""

    def poll_for_timeout(self, poll_callback: Callable[[], None]) -> None:
        deadline = time.monotonic() + self.timeout_wait
        while not self.unity_to_external.parent_conn.poll(_LOOK_INTERVAL):
            poll_callback()
            if time.monotonic() > deadline:
                raise _Silence

    def initialize(self, inputs: Any, poll_callback: Callable[[], None]) -> Any:
        pipe = self.unity_to_external.parent_conn
        self.poll_for_timeout(poll_callback)
        greeting = pipe.recv()
        pipe.send(UnityMessageProto(header={"status": 200}, unity_input=inputs))
        self.poll_for_timeout(poll_callback)
        pipe.recv()
        return greeting.unity_output


class UnityPlayer(UnityEnvironment):  # type: ignore[misc]
    """There is one in a worker."""

    _process: subprocess.Popen[bytes] | None

    def __init__(self, launch: Launch, env: int, port: int, seed: int, channels: list[Any], tail: Tail) -> None:
        self._launch = launch
        self._env = env
        self._tail = tail
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._pipe: Any = None
        # Each record is sent to the caller, so these would print it twice.
        for name in list(logging.root.manager.loggerDict):
            if name.startswith("mlagents_envs"):
                logger = logging.getLogger(name)
                logger.handlers = [each for each in logger.handlers if not isinstance(each, logging.StreamHandler)]
        # Without a log file of ours, Unity would write to one that all players share.
        to_stdout = ["-logFile", "-"] if launch.log_file(env) is None else []
        env_utils.launch_executable = self._start  # the original discards the output
        try:
            self.watched(
                super().__init__,
                launch.file_name,
                worker_id=env,
                base_port=port - env,
                seed=seed,
                no_graphics=launch.no_graphics,
                no_graphics_monitor=launch.no_graphics_monitor,
                timeout_wait=launch.timeout_wait,
                additional_args=[*to_stdout, *launch.additional_args],
                side_channels=channels,
                log_folder=launch.log_folder,
                num_areas=launch.num_areas,
            )
        except UnityWorkerInUseException as error:
            error.args = (f"Port {port}, for env {env}, is in use. Give no base port, and free ports are chosen.",)
            raise
        finally:
            atexit.unregister(self._close)

    _get_communicator = _Communicator

    def _start(self, file_name: str, arguments: list[str]) -> subprocess.Popen[bytes]:
        path = env_utils.validate_environment_path(file_name) or file_name
        try:
            process = subprocess.Popen(
                [path, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
            )
        except OSError as error:
            hint = " Make it executable, with chmod +x." if isinstance(error, PermissionError) else ""
            raise UnityEnvironmentException(f"The Unity player cannot be started: {error}.{hint}") from None
        self._pipe = process.stdout
        self._reader.start()
        return process

    def _read_output(self) -> None:
        log = logging.getLogger(env_utils.__name__)
        while data := self._pipe.read1():
            self._tail.add(data)
            log.debug("player %d: %s", self._env, data.decode(errors="replace").rstrip())

    def _poll_process(self) -> None:
        code = None if self._process is None else self._process.poll()
        if code is not None:
            raise WorkerCrashed(self._report(system.describe_exit(code)[0]))

    def watched(self, method: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        """Call a method that waits for the player. A player that does not answer in time is killed."""
        try:
            method(*arguments, **keywords)
        except _Silence:
            if self._process is not None:
                self._process.kill()
            raise WorkerTimeout(
                self._report(f"did not answer within timeout_wait={self._timeout_wait:g} seconds")
                + "\n  If it is only slow, raise timeout_wait. It also needs no_graphics where there is no display, "
                "and an agent whose Behavior Type is Default."
            ) from None

    def _report(self, what: str) -> str:
        if self._process is None:
            return f"the Unity Editor, on port {self._port}, {what}"
        self._reader.join(0.5)  # for its last words; a child of the player may keep the pipe open
        output = self._launch.quote(self._env, bytes(self._tail))
        return f"the Unity player of env {self._env} (pid {self._process.pid}) {what}\n  {output}"
