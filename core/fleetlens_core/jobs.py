"""The interface of all background work. It lets `serve`, `analyze` and the tests run the same code."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from fleetlens_core.settings import Settings
from fleetlens_core.store import Store


class Job(Protocol):
    """A stage of the pipeline. It reads the time from `store.clock` and never sleeps.

    The constructor must do no I/O. A tick may raise or be killed at any point, and two copies of a job may
    run at once during a rollout. So repeating a tick must not change any count.
    """

    @property
    def name(self) -> str: ...

    @property
    def interval(self) -> float:
        """Seconds between ticks when there is no backlog."""

    def tick(self) -> bool:
        """Do a bounded amount of work. Return True if more work is waiting."""


@runtime_checkable
class Finishes(Protocol):
    """A job with something to do after its last tick. A crash skips that, so no count may depend on it."""

    def finish(self) -> None: ...


JobFactory = Callable[[Settings, Store], Job]
