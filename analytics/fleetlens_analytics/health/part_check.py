"""Finds damaged ClickHouse data parts and detaches them, so that the rest of their table stays usable.

Damage shows in two ways. If ClickHouse cannot load a part at start-up, it detaches the part and does not tell
its clients. A part with a flipped bit does load, and then fails every query and merge that reads it.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fleetlens_core.clock import DAY, SECOND
from fleetlens_core.model.health import Damage
from fleetlens_core.queries import damage, system_tables
from fleetlens_core.queries.system_tables import Part
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import AccessDeniedError, NoSuchPartError
from fleetlens_core.store.feeds import read_until

_LOG = logging.getLogger(__name__)

# The errors that reading a damaged file can raise. Some have other causes too, which only costs a check.
_DAMAGE_ERRORS = [
    "ATTEMPT_TO_READ_AFTER_EOF",
    "CANNOT_DECOMPRESS",
    "CANNOT_READ_ALL_DATA",
    "CANNOT_READ_FROM_FILE_DESCRIPTOR",
    "CHECKSUM_DOESNT_MATCH",
    "CORRUPTED_DATA",
    "FILE_DOESNT_EXIST",
    "INCORRECT_DATA",
    "TOO_LARGE_SIZE_COMPRESSED",
    "UNKNOWN_CODEC",
]
_SECONDS_PER_TICK = 1.0
# A check reads the whole part. Pausing for ten times as long keeps checks to about a tenth of the time.
_PAUSE_FACTOR = 10


@dataclass
class _CheckQueue:
    """The large or the small parts that are waiting for a check. Times are `time.monotonic` seconds."""

    large: bool
    routine_every: float = math.inf
    """Routine checks are needed because some damage, such as to an index, hides rows without any error."""
    routine_due: float = math.inf
    parts: deque[Part] = field(default_factory=deque)
    is_routine: bool = False
    errors_seen: int = 0
    paused_until: float = 0


class PartCheck:
    """Reads ClickHouse's system tables, detaches damaged parts, and writes a `Damage` row for each.

    Holds in memory the parts that are waiting for a check, and the ids of the damage already recorded.

    Every tick looks for parts that ClickHouse has detached. Checksums are verified after a suspicious error,
    or when a job is stalled. Small parts, which live work reads, are also verified at start-up and daily.

    Replicated tables are not checked. They fetch a good copy by themselves, and detaching one of their parts
    would remove the good copies too.
    """

    name = "part_check"
    interval = 5.0

    def __init__(
        self,
        settings: Settings,
        store: Store,
        a_job_is_stalled: Callable[[], bool] = lambda: False,
        job_stores: Callable[[], Sequence[Store]] = list,
    ) -> None:
        """`job_stores` returns any other stores through which this process's jobs read their feeds."""
        self._job_stores = job_stores
        self._store = store
        self._cluster = settings.clickhouse.cluster
        self._a_job_is_stalled = a_job_is_stalled
        self._recorded_ids: set[str] | None = None
        self._read_until: dict[str, int] | None = None
        """How far each stream had been read at the last time when no part was known to be missing."""
        self._small = _CheckQueue(large=False, routine_every=DAY / SECOND, routine_due=0)
        self._queues = [self._small, _CheckQueue(large=True)]
        self._warned_about: set[str] = set()

    def tick(self) -> bool:
        # Verify checksums first, because `look_for_detached` reads tables that may be damaged themselves.
        try:
            self._refill_queues()
            if queue := next((each for each in self._queues if each.parts), None):
                self._check_some(queue)
        except AccessDeniedError as error:
            for each in self._queues:
                each.parts.clear()
            self._warn_once("check parts for damage", error)
        if not self._small.parts:
            self.look_for_detached()
        return any(queue.parts for queue in self._queues)

    def check_table(self, table: str) -> None:
        """Verify all the parts of one table now."""
        for part in system_tables.active_parts(self._store):
            if part.table == table:
                self._check(part)

    def look_for_detached(self) -> None:
        """Record the parts that ClickHouse could not load.

        Call this before the other jobs start, so that it sees their feed positions from before the damage.
        """
        positions = read_until(self._store, *self._job_stores())
        if self._read_until is None:
            self._read_until = positions
        if self._recorded_ids is None:
            self._recorded_ids = damage.part_ids(self._store)
        try:
            broken = system_tables.broken_parts(self._store, self._cluster)
        except AccessDeniedError as error:
            self._warn_once("look for detached parts", error)
            broken = []
        for part in broken:
            if part.id not in self._recorded_ids:
                self._record(part, "ClickHouse could not load it.")
        self._read_until = positions

    def _refill_queues(self) -> None:
        errors = system_tables.count_errors(self._store, _DAMAGE_ERRORS)
        now, stalled = time.monotonic(), self._a_job_is_stalled()
        for queue in self._queues:
            new_errors = errors not in (0, queue.errors_seen)
            routine = now >= queue.routine_due
            if (new_errors or stalled or routine) and not queue.parts and now >= queue.paused_until:
                queue.parts.extend(system_tables.active_parts(self._store, large=queue.large))
                queue.is_routine, queue.errors_seen = routine, errors
                queue.paused_until, queue.routine_due = now, now + queue.routine_every

    def _check_some(self, queue: _CheckQueue) -> None:
        began = time.monotonic()
        while queue.parts and time.monotonic() - began < _SECONDS_PER_TICK:
            # Move the part to the back first. If its check raises, it then does not block the other parts.
            queue.parts.rotate(-1)
            self._check(queue.parts[-1])
            queue.parts.pop()
        if not queue.is_routine:  # a routine check is rare, and must not delay a check after an error
            queue.paused_until += (time.monotonic() - began) * _PAUSE_FACTOR

    def _check(self, part: Part) -> None:
        try:
            if not system_tables.matches_checksums(self._store, part):
                # Record first. In the other order, a crash would leave a detached part that nobody repairs,
                # because it looks like one that an operator detached.
                self._record(part, "It does not match its checksums.")
                system_tables.detach(self._store, part)
        except NoSuchPartError:  # the part has been merged or dropped since it was listed
            return

    def _record(self, part: Part, problem: str) -> None:
        found = Damage(
            id=part.id,
            place=part.table,
            file=part.name,
            partition=part.partition,
            problem=problem,
            rows=part.rows,
            found_at=self._store.clock.now(),
            read_until=self._read_until or {},
        )
        _LOG.error(
            "Stored data was damaged. The part %s of the table %s, with %s rows, is set aside in ClickHouse's"
            " detached folder. %s",
            part.name,
            part.table,
            "an unknown number of" if part.rows is None else f"{part.rows:,}",
            problem,
        )
        damage.insert(self._store, [found])
        if self._recorded_ids is not None:
            self._recorded_ids.add(found.id)

    def _warn_once(self, action: str, error: AccessDeniedError) -> None:
        if action not in self._warned_about:
            self._warned_about.add(action)
            _LOG.warning(
                "ClickHouse does not allow Fleetlens to %s, so damage can go unnoticed. %s", action, error
            )
