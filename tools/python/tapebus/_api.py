"""All that the package exports."""

from ._agent import Agent
from ._blocking import BlockingBus, BlockingTask
from ._bus import Bus
from ._errors import (
    Busy,
    Closed,
    Conflict,
    Error,
    Failed,
    Failure,
    Forbidden,
    Invalid,
    LeaseLost,
    NotFound,
    Parked,
    Permanent,
    StorageError,
    Timeout,
    Unavailable,
)
from ._messages import Answer, Completion, Target, message
from ._native import estimate_tokens
from ._task import Task
from ._team import run, running, serve

__all__ = [
    "Agent",
    "Answer",
    "BlockingBus",
    "BlockingTask",
    "Bus",
    "Busy",
    "Closed",
    "Completion",
    "Conflict",
    "Error",
    "Failed",
    "Failure",
    "Forbidden",
    "Invalid",
    "LeaseLost",
    "NotFound",
    "Parked",
    "Permanent",
    "StorageError",
    "Target",
    "Task",
    "Timeout",
    "Unavailable",
    "estimate_tokens",
    "message",
    "run",
    "running",
    "serve",
]
