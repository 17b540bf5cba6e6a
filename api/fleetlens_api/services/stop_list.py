"""Answers agents' questions about their runs from memory, so that a question costs no query."""

import asyncio
import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.stops import RunVerdict
from fleetlens_core.caller import Caller
from fleetlens_core.clock import SECOND
from fleetlens_core.model.owners import NOT_YET, Owners, is_inside
from fleetlens_core.model.stop import Stop, StopEvent, StopEventKind, StopReason
from fleetlens_core.queries import stops
from fleetlens_core.queries.summaries.stopping import read_activity
from fleetlens_core.settings import Settings
from fleetlens_core.settings.access import Scope
from fleetlens_core.store import Store
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.feeds import LOOKBACK, TableFeed

_LOG = logging.getLogger(__name__)

MAX_STOPS = 100_000
_FRESH_FOR = SECOND // 2
_USABLE_FOR = 10 * SECOND  # when the store is slow or down
_MAX_WAIT_SECONDS = 3  # less than the guard waits for its answer
_GATHER_SECONDS = 0.1


class StopList:
    """The latest `MAX_STOPS` stops of every team. Each answer is checked against its caller's limits.

    One worker thread reads and writes `stop_events`, and only while agents ask. Call `verdicts` from the
    event loop.
    """

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._limits = store, settings.queries.limits()
        self._feed = TableFeed(store, stops.TABLE)
        self._worker = ThreadPoolExecutor(1, "stop-list")
        self._stops: dict[str, Stop] = {}
        self._read_until = 0
        self._last_changes: dict[str, tuple[int, int]] = {}
        self._refreshing: Future[None] | None = None
        self._tried_at = self._current_at = 0
        self._told: dict[str, int] = {}
        """When each run was first told to stop, until that is stored."""
        self._withheld: set[str] = set()
        """The runs whose stop by a responder was kept from a caller since the last refresh."""
        self._saving: Future[None] | None = None
        self._save_failed = False

    def expire(self) -> None:
        """Make the next answer include a stop that this process has just stored."""
        self._refreshing = None

    async def verdicts(self, trace_ids: Sequence[str], caller: Caller) -> list[RunVerdict]:
        """A run that is unknown, or another team's, may go on."""
        await self._refresh_if_stale()
        verdicts, untold = [], []
        for trace_id in trace_ids:
            stop = self._stops.get(trace_id)
            if stop and _may_hear(caller, stop.owners):
                span_ids = stop.span_ids or None
                verdicts.append(
                    RunVerdict(trace_id=trace_id, stop=True, reason=stop.reason, span_ids=span_ids)
                )
                if not stop.told_at:
                    untold.append(trace_id)
            else:
                verdicts.append(RunVerdict(trace_id=trace_id, stop=False, reason=None))
                if stop and stop.reason is StopReason.RESPONDER:
                    self._withheld.add(trace_id)
        if untold:
            await self._record_told(untold)
        return verdicts

    async def _refresh_if_stale(self) -> None:
        """The request that starts a refresh waits for it. Others do so only if the list is old."""
        now, refreshing = self._store.clock.now(), self._refreshing
        if refreshing is None or (refreshing.done() and not 0 <= now - self._tried_at < _FRESH_FOR):
            self._tried_at = now
            refreshing = self._refreshing = self._worker.submit(self._refresh, now)
        elif self._is_usable():
            return
        try:
            await _wait_for(refreshing)
        except StoreError:
            if not self._is_usable():
                raise
        except TimeoutError:
            if not self._is_usable():
                raise ApiError(Code.UNAVAILABLE, "The stops could not be read in time. Ask again.") from None

    def _is_usable(self) -> bool:
        return self._store.clock.now() - self._current_at < _USABLE_FOR

    async def _record_told(self, trace_ids: list[str]) -> None:
        for trace_id in trace_ids:
            self._told.setdefault(trace_id, self._store.clock.now())
        saving = self._saving
        if saving is None or saving.done():
            saving = self._saving = self._worker.submit(self._save_told, _GATHER_SECONDS)
            with suppress(TimeoutError):  # the agent must hear of its stop, even if that cannot be recorded
                await _wait_for(saving)

    # The rest runs in the worker.

    def _refresh(self, asked_at: int) -> None:
        if self._feed.poll():
            self._read_changes()
            self._feed.commit()
        self._current_at = asked_at
        if self._withheld:
            self._read_owners()
        if self._told and self._saving is None:
            self._save_told()

    def _read_changes(self) -> None:
        now = self._store.now()
        changes = stops.latest_changes(self._store, self._read_until - LOOKBACK, MAX_STOPS, self._limits)
        changed = [each for each in reversed(changes) if changes[each] != self._last_changes.get(each)]
        found = stops.read_stops(self._store, changed, self._limits)
        current = dict(self._stops)  # requests go on reading the old one
        for trace_id in changed:
            current.pop(trace_id, None)
            if (stop := found.get(trace_id)) and not stop.withdrawn:
                current[trace_id] = stop
        self._stops = current if len(current) <= MAX_STOPS else dict(list(current.items())[-MAX_STOPS:])
        self._read_until, self._last_changes = now, changes

    def _read_owners(self) -> None:
        """A responder's stop has the owners from when it was made, and the run may have named more since."""
        withheld, self._withheld = list(self._withheld), set()
        for trace_id, run in read_activity(self._store, withheld, self._limits).items():
            if stop := self._stops.get(trace_id):
                self._stops[trace_id] = replace(stop, owners=run.owners)

    def _save_told(self, gather_seconds: float = 0) -> None:
        """Wait a moment first, so that stopping thousands of runs at once makes only a few inserts."""
        time.sleep(gather_seconds)
        self._saving = None
        told = dict(self._told)
        events = [StopEvent(trace_id=each, kind=StopEventKind.TOLD, created_at=told[each]) for each in told]
        try:
            stops.insert_stop_events(self._store, events)
        except StoreError as error:
            if not self._save_failed:
                _LOG.warning("Could not record that runs were told to stop, and will try again: %s", error)
            self._save_failed = True
            return
        self._save_failed = False
        for trace_id in told:
            del self._told[trace_id]


def _may_hear(caller: Caller, owners: Owners) -> bool:
    """An agent hears of a stop unless the run is wholly another team's. A reader must be able to read it."""
    if Scope.VERDICT not in caller.scopes:
        return is_inside(owners, caller.where)
    return all(
        any(is_inside({name: [value]}, {name: allowed}) for value in owners[name])
        for name, allowed in caller.where.items()
        if owners.get(name) and name not in owners.get(NOT_YET, ())
    )


async def _wait_for(work: Future[None]) -> None:
    if not work.done():
        await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(work)), _MAX_WAIT_SECONDS)
    work.result()
