"""A store that holds only what one limited caller may see, and accepts only what they may write."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from fleetlens_core.errors import FleetlensError
from fleetlens_core.model import Row
from fleetlens_core.model.owners import Limits, is_inside
from fleetlens_core.queries.limited.rules import visible_tables
from fleetlens_core.queries.limited.traces import TRACE_TABLES, VisibleTraces
from fleetlens_core.queries.owners import inside, limit_values
from fleetlens_core.store import R, Store, Values
from fleetlens_core.store.migrations import migrations

_TABLES = {getattr(change, "name", "") for changes in migrations().values() for change in changes}
_SOURCE = re.compile(
    r"(?<!ARRAY )\b(?P<keyword>FROM|JOIN)\s+(?P<name>[^\s(),]+)(?P<alias>\s+AS \w+)?(?P<final>\s+FINAL\b)?"
    r"(?P<comma>\s*,)?",
    re.IGNORECASE,
)
_WITHOUT_DATA = ("system.one", "numbers")

SHARED_INCIDENT = (
    "This incident also has runs that are outside your limits, so you cannot change it."
    " Ask someone whose access covers all of them."
)


class OutsideError(FleetlensError):
    """A write names something that does not exist, or is outside the caller's limits. It never says which."""


class SharedError(FleetlensError):
    """A write would also affect another team."""


class LimitedStore(Store):
    """It has no connection of its own, so any method of `Store` that it does not define fails."""

    def __init__(
        self, store: Store, limits: Limits, query_limits: Values = None, shared_services: Collection[str] = ()
    ) -> None:
        self.clock, self.temporary, self.embedded = store.clock, store.temporary, store.embedded
        self.writes, self.on_cluster = store.writes, store.on_cluster
        self.within = {name: sorted(limits[name]) for name in sorted(limits)}
        self._store, self._query_limits, self._shared_services = store, query_limits, shared_services

    @property
    def unlimited(self) -> Store:
        return self._store

    # A store is part of the key of a cached result. Two that show the same rows may share one.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LimitedStore) and (self._store, self.within) == (other._store, other.within)

    def __hash__(self) -> int:
        return hash((self._store, repr(self.within)))

    def rows(self, sql: str, values: Values = None, limits: Values = None) -> list[tuple[Any, ...]]:
        return self._store.rows(*self._limited(sql, values, limits))

    def arrow(self, sql: str, values: Values = None, limits: Values = None) -> pa.Table:
        return self._store.arrow(*self._limited(sql, values, limits))

    def select(
        self, row_type: type[R], clauses: str, values: Values = None, limits: Values = None
    ) -> list[R]:
        return self._store.select(row_type, *self._limited(clauses, values, limits))

    def insert(self, table: str, rows: Sequence[Row], token: str | None = None) -> None:
        """A row must carry the caller's limits, or name a trace, a finding or an incident of theirs."""
        # Such a score may come before its run. The tracker counts it only if the run is inside.
        checked_later = table == "scores" and all(getattr(row, "within", None) == self.within for row in rows)
        if table != "batches" and rows and not checked_later:  # a manifest only publishes accepted rows
            self._check_write(table, rows)
        self._store.insert(table, rows, token)

    @cached_property
    def _traces(self) -> VisibleTraces:
        return VisibleTraces(self._store, self.within, self._query_limits, self._shared_services)

    @cached_property
    def _visible_tables(self) -> dict[str, str]:
        return visible_tables(self.within)

    def _limited(self, sql: str, values: Values, limits: Values) -> tuple[str, Values, Values]:
        bound = {**(values or {}), **limit_values(self.within)}

        def replace(source: re.Match[str]) -> str:
            table = source["name"]
            is_subquery = table not in _TABLES and re.search(rf"\b{re.escape(table)} AS \(\s*SELECT", sql)
            if table in _WITHOUT_DATA or is_subquery:
                return source[0]
            if table not in _TABLES or source["comma"]:
                raise ValueError(f"A caller's limits cannot be applied to {source[0]!r}.")
            if table in TRACE_TABLES:
                condition = self._traces.condition(table, sql, source.end(), bound)
                rows = f"SELECT * FROM {table}{source['final'] or ''} WHERE {condition}"
            else:
                rows = self._visible_tables.get(table, f"SELECT * FROM {table} WHERE false")
            return f"{source['keyword']} ({rows}){source['alias'] or ''}"

        return _SOURCE.sub(replace, sql), bound, {**(limits or {}), "joined_subquery_requires_alias": 0}

    def _check_write(self, table: str, rows: Sequence[Row]) -> None:
        fields = rows[0].__struct_fields__
        if not {"within", "trace_id", "finding_id", "incident_id"}.intersection(fields):
            raise ValueError(f"A caller's limits cannot be applied to a write to {table}.")

        def column(field: str) -> list[Any]:
            return [getattr(row, field) for row in rows] if field in fields else []

        traces, findings = set(column("trace_id")), set(column("finding_id"))
        if missing := traces.difference(self._traces.among(traces) if traces else ()):
            raise OutsideError(f"There is no run {min(missing)}: it has not arrived, or it has expired.")
        if findings - self._found("findings", findings).keys():
            raise OutsideError("There is no such finding.")
        incident_ids = set(column("incident_id")) - {""}
        incidents = self._found(
            "incidents", incident_ids, f"{inside(self.within)} OR {inside(self.within, 'known_owners')}"
        )
        if not all(incidents.values()):
            raise SharedError(SHARED_INCIDENT)
        others = incident_ids - incidents.keys()  # the end of a silence is recorded under the silence's id
        if others - self._found("silences", others, "within").keys():
            raise OutsideError(f"There is no incident {min(others)}.")
        if table != "scores" and not all(is_inside(within, self.within) for within in column("within")):
            raise SharedError("Someone with wider access made this, so it may affect other teams too.")

    def _found(self, table: str, ids: set[str], column: str = "owners") -> dict[str, Any]:
        sql = f"SELECT id, {column} FROM {table} WHERE id IN {{ids:Array(String)}}"
        return dict(self.rows(sql, {"ids": list(ids)}, self._query_limits)) if ids else {}
