"""Fences: how a job is kept from acting once another process may have taken over its work.

A process can be paused between any two instructions, so a check at the start of a tick is not enough. A job
is given a `FencedStore` instead, which checks before every statement. Code that contacts another service
checks `fence_of(store)` before every request. The job itself needs to know nothing.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from clickhouse_connect.driver import Client

from fleetlens_core.clock import END_OF_TIME, Clock, SteadyClock
from fleetlens_core.store import Store
from fleetlens_core.store.connection import Connections
from fleetlens_core.store.errors import FencedError, HandedOverError

# A renewal that is a little late should only delay a tick. Some jobs rebuild their memory after a failed one.
_WAIT_FOR_RENEWAL_SECONDS = 5.0


class Fence:
    """Open until a time that each renewal of the lease extends. Any thread may use it.

    After that time it has *lapsed*, and a renewal can open it again. Once it is *closed*, nothing can.
    """

    def __init__(self, clock: Clock, until: int) -> None:
        self.closed = False
        self._clock = clock
        self._until = until
        self._changed = threading.Condition()

    @property
    def is_open(self) -> bool:
        return not self.closed and self._clock.now() < self._until

    def extend(self, until: int) -> None:
        with self._changed:
            self._until = until
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def check(self) -> None:
        """Raise `FencedError` unless the fence is open."""
        if self.closed:
            raise HandedOverError("This replica has handed the work over.")
        if not self.is_open:
            raise FencedError("This replica could not renew its lease in ClickHouse, so its jobs wait.")

    def wait_and_check(self) -> None:
        """Like `check`, but give a lapsed fence a few seconds to open again."""
        if not self.is_open and not self._clock.simulated:
            with self._changed:
                self._changed.wait_for(lambda: self.is_open or self.closed, _WAIT_FOR_RENEWAL_SECONDS)
        self.check()


ALWAYS_OPEN = Fence(SteadyClock(), END_OF_TIME)
"""For a process that shares its store with no other."""


class FencedStore(Store):
    """Another store's connections, which can be used only while a fence is open."""

    def __init__(self, store: Store, fence: Fence) -> None:
        vars(self).update(vars(store))
        self.fence = fence
        self._connections = cast(Connections, _FencedConnections(store._connections, fence))

    def close(self) -> None:
        """Leave the connections to the store that owns them."""


def fence_of(store: Store) -> Fence:
    return store.fence if isinstance(store, FencedStore) else ALWAYS_OPEN


class _FencedConnections:
    def __init__(self, connections: Connections, fence: Fence) -> None:
        self._connections = connections
        self._fence = fence

    @contextmanager
    def borrow(self) -> Iterator[Client]:
        self._fence.wait_and_check()
        with self._connections.borrow() as client:
            self._fence.check()  # getting a client may have taken long
            yield client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connections, name)
