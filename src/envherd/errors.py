"""The exceptions that envherd raises on its own account."""

__all__ = ["RemoteError", "ResourceLimitError", "WorkerCrashed", "WorkerError", "WorkerTimeout"]


class WorkerError(RuntimeError):
    """Something went wrong with a worker. The base of the other four."""

    __module__ = "envherd"


class WorkerCrashed(WorkerError):
    """A worker's process ended: the message has the signal or exit code, its stack and its last output."""

    __module__ = "envherd"


class WorkerTimeout(WorkerError):
    """A worker passed `timeout` or `start_timeout` and was killed: the message says where it was stuck."""

    __module__ = "envherd"


class ResourceLimitError(WorkerError):
    """The workers do not fit under a limit: the message has its value, the need and how to raise it."""

    __module__ = "envherd"


class RemoteError(WorkerError):
    """User code raised an exception that cannot be rebuilt in the caller: the message has its text."""

    __module__ = "envherd"
