"""This process's connection to Ray: the caller's own, or one that lasts as long as some group needs it."""

from __future__ import annotations

import contextlib
import logging
import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future

import ray

_lock = threading.RLock()
_users = 0
_undo = contextlib.ExitStack()
_private = False


def _connect() -> None:
    global _private
    if address := os.environ.get("RAY_ADDRESS"):
        _refuse_client(address.startswith("ray://"))
        _undo.callback(ray.shutdown)
        ray.init(address, logging_level=logging.WARNING)
    else:
        folder = _undo.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
        # Ray's sockets lie in this folder, and a socket's path holds about 100 bytes.
        where = {"_temp_dir": folder} if len(folder) < 36 else {}
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        _undo.callback(ray.shutdown)  # also after a start that fails half way
        ray.init("local", include_dashboard=False, logging_level=logging.WARNING, **where)  # type: ignore[arg-type]
    _private = address in (None, "", "local")


def _connect_from_a_lasting_thread() -> None:
    """Linux kills Ray's processes when the thread that started them ends, and other groups may need them by then."""
    if threading.current_thread() is threading.main_thread():
        _connect()
        return
    connecting: Future[None] = Future()
    disconnected = threading.Event()

    def connect_and_stay() -> None:
        try:
            _connect()
            connecting.set_result(None)
        except BaseException as error:
            connecting.set_exception(error)
        disconnected.wait()

    _undo.callback(disconnected.set)
    threading.Thread(target=connect_and_stay, name="envherd-ray-parent", daemon=True).start()
    connecting.result()


def _refuse_client(is_client: bool) -> None:
    if is_client:
        raise ValueError(
            "backend='ray' does not work through Ray Client (ray://). Run the program on a node of the cluster, "
            "or send it there with `ray job submit`."
        )


@contextlib.contextmanager
def connected() -> Iterator[bool]:
    """Keep Ray connected. Yields whether it is a Ray of our own, on this machine."""
    global _users, _private
    with _lock:
        _users += 1
    try:
        with _lock:
            _refuse_client(ray.util.client.ray.is_connected())  # type: ignore[no-untyped-call]
            if not ray.is_initialized():
                _connect_from_a_lasting_thread()
        yield _private
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _private = False
                _undo.close()
