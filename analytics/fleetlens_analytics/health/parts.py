"""Finds damaged parts of tables, and sets them aside so that work can go on."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from fleetlens_analytics.health import damage
from fleetlens_core.clock import DAY, SECOND
from fleetlens_core.model.health import Damage
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import AccessDeniedError, NoSuchPartError
from fleetlens_core.store.feeds import read_until
from fleetlens_core.store.migrations import tables

_LOG = logging.getLogger(__name__)

# What reading a damaged file can raise. Some of these have other causes too, which only costs a check.
_SUSPECT_ERRORS = [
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
_MOST_PARTS = 100_000
_LARGE_BYTES = 100_000_000
_CHECK = {"check_query_single_value_result": 1, "max_execution_time": 1800}
_SECONDS_PER_TICK = 1.0
_REST_PER_SECOND_CHECKED = 10  # a check reads everything, so checks may take a tenth of the time at most


class _Part(NamedTuple):
    table: str
    name: str
    partition: str
    rows: int | None
    modified_at: int

    @property
    def id(self) -> str:
        """ClickHouse uses a name again once the part that had it is gone."""
        return f"{self.table}/{self.name}/{self.modified_at}"


@dataclass
class _Round:
    """One pass over some of the parts."""

    condition: str
    routine_every: float = math.inf
    """Seconds. Some damage, such as to a part's index, makes rows vanish with no error at all."""
    routine_due: float = math.inf
    unchecked: deque[_Part] = field(default_factory=deque)
    errors_seen: int = 0
    rest_until: float = 0
    is_routine: bool = False


class PartCheck:
    """Reads ClickHouse's system tables, detaches damaged parts, and writes `damage`.

    ClickHouse detaches a part that it cannot load at start-up, and says nothing to its clients. A part
    with a flipped bit does load, and then fails every query and merge that reads it. So this job looks for
    detached parts on every tick, and verifies checksums when there is a reason to suspect damage.
    Small parts, which are the ones that live work reads, are also verified at the start and once a day.

    It leaves replicated tables alone. They fetch a good copy by themselves, and detaching a part there
    would remove the good copies too.
    """

    name = "part_check"
    interval = 5.0

    def __init__(
        self, settings: Settings, store: Store, a_job_is_stalled: Callable[[], bool] = lambda: False
    ) -> None:
        self._store = store
        self._cluster = settings.clickhouse.cluster
        self._a_job_is_stalled = a_job_is_stalled
        self._recorded: set[str] | None = None
        self._read_until: dict[str, int] | None = None
        """How far the streams had been read when no part was known to be missing."""
        self._rounds = [
            _Round(f"bytes_on_disk < {_LARGE_BYTES}", routine_every=DAY / SECOND, routine_due=0),
            _Round(f"bytes_on_disk >= {_LARGE_BYTES}"),
        ]
        self._denied: set[str] = set()
        # The database may also hold other people's tables.
        self._tables = ["schema_migrations", *(table.name for table in tables())]

    def tick(self) -> bool:
        # Checking comes first, because the look for detached parts reads tables that may be damaged.
        try:
            self._start_rounds()
            if current := next((each for each in self._rounds if each.unchecked), None):
                self._continue(current)
        except AccessDeniedError as error:
            for each in self._rounds:
                each.unchecked.clear()
            self._warn_once("check parts for damage", error)
        if not self._rounds[0].unchecked:
            self.look_for_detached()
        return any(each.unchecked for each in self._rounds)

    def check_table(self, table: str) -> None:
        for part in self._parts("true"):
            if part.table == table:
                self._check(part)

    def look_for_detached(self) -> None:
        """Call this before the other jobs start, so that it sees how far they had read."""
        positions = read_until(self._store)
        if self._read_until is None:
            self._read_until = positions
        if self._recorded is None:
            self._recorded = damage.recorded_ids(self._store)
        for part in self._detached():
            if part.id not in self._recorded:
                self._record(part, "ClickHouse could not load it.")
        self._read_until = positions

    def _detached(self) -> list[_Part]:
        source = "system.detached_parts"
        source = f"clusterAllReplicas('{self._cluster}', {source})" if self._cluster else source
        try:
            rows = self._store.rows(
                "SELECT DISTINCT table, name, ifNull(partition_id, ''), toUnixTimestamp(modification_time)"
                f" FROM {source}"
                f" WHERE database = currentDatabase() AND startsWith(name, 'broken') LIMIT {_MOST_PARTS}"
            )
        except AccessDeniedError as error:
            self._warn_once("look for detached parts", error)
            return []
        parts = [
            _Part(table.removesuffix("_local"), name, partition, None, modified_at)
            for table, name, partition, modified_at in rows
        ]
        return [part for part in parts if part.table in self._tables]

    def _start_rounds(self) -> None:
        # The server counts errors for all its clients, and for its own merges.
        errors = self._store.scalar(
            "SELECT sum(value) FROM system.errors"
            " WHERE name IN {names:Array(String)} AND last_error_time > now() - INTERVAL 1 HOUR",
            {"names": _SUSPECT_ERRORS},
        )
        now, stalled = time.monotonic(), self._a_job_is_stalled()
        for each in self._rounds:
            wanted = errors not in (0, each.errors_seen) or stalled or now >= each.routine_due
            if wanted and not each.unchecked and now >= each.rest_until:
                each.unchecked.extend(self._parts(each.condition))
                each.is_routine = now >= each.routine_due
                each.errors_seen, each.rest_until, each.routine_due = errors, now, now + each.routine_every

    def _continue(self, current: _Round) -> None:
        began = time.monotonic()
        while current.unchecked and time.monotonic() - began < _SECONDS_PER_TICK:
            # A part whose check fails goes to the back, so that it holds up no other.
            current.unchecked.rotate(-1)
            self._check(current.unchecked[-1])
            current.unchecked.pop()
        if not current.is_routine:  # it is rare, and must not put off a check that an error asks for
            current.rest_until += (time.monotonic() - began) * _REST_PER_SECOND_CHECKED

    def _parts(self, condition: str) -> list[_Part]:
        """Whole spans come last, since they are most of the bytes and no alert waits for them."""
        rows = self._store.rows(
            "SELECT table, name, partition_id, rows, toUnixTimestamp(modification_time) FROM system.parts"
            f" WHERE database = currentDatabase() AND active AND rows > 0 AND {condition}"
            " AND engine IN ('MergeTree', 'ReplacingMergeTree') AND table IN {tables:Array(String)}"
            f" ORDER BY table IN ('spans', 'hot_spans'), bytes_on_disk LIMIT {_MOST_PARTS}",
            {"tables": self._tables},
        )
        return [_Part(*row) for row in rows]

    def _check(self, part: _Part) -> None:
        # These statements take no parameters. Both names are ClickHouse's own.
        store, table, name = self._store, f"`{part.table}`", f"'{part.name}'"
        try:
            if int(store.scalar(f"CHECK TABLE {table} PART {name}", None, _CHECK)):
                return
            # Recorded first: after a crash, this part would look like one that an operator detached.
            self._record(part, "It does not match its checksums.")
            store.command(f"ALTER TABLE {table} DETACH PART {name}")
        except NoSuchPartError:  # it was merged or dropped meanwhile
            return

    def _record(self, part: _Part, problem: str) -> None:
        table, name, partition, rows, _ = part
        found = Damage(
            id=part.id,
            place=table,
            file=name,
            partition=partition,
            problem=problem,
            rows=rows,
            found_at=self._store.clock.now(),
            read_until=self._read_until or {},
        )
        _LOG.error(
            "Stored data was damaged. The part %s of the table %s, with %s rows, is set aside in ClickHouse's"
            " detached folder. %s",
            name,
            table,
            "an unknown number of" if rows is None else f"{rows:,}",
            problem,
        )
        damage.record(self._store, [found])
        if self._recorded is not None:
            self._recorded.add(found.id)

    def _warn_once(self, action: str, error: AccessDeniedError) -> None:
        if action not in self._denied:
            self._denied.add(action)
            _LOG.warning("Fleetlens may not %s, so damage can go unnoticed. %s", action, error)
