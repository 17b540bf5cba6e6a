"""The views that dashboards read. Columns may be added later, but never renamed, retyped or removed.

They follow the API's names and rules: one row for each thing, and NULL for what is not known.
"""

from fleetlens_core.store.migrations.schema import Change, View


def _time(nanoseconds: str) -> str:
    return f"fromUnixTimestamp64Nano({nanoseconds}, 'UTC')"


def _indexed_time(nanoseconds: str) -> str:
    """ClickHouse cannot trace a range back through fromUnixTimestamp64Nano to an index, but can a sum."""
    return f"toDateTime64(0, 9, 'UTC') + toIntervalNanosecond({nanoseconds})"


def _text(value: str) -> str:
    return f"CAST(nullIf({value}, ''), 'Nullable(String)')"


def _once_closed(value: str) -> str:
    return f"if(t.state = 'open', NULL, {value})"


def _measure(name: str) -> str:
    return f"if(mapContains(t.measures, '{name}'), t.measures['{name}'], NULL)"


def _of_run_or_cohort(dimension: str) -> str:
    return _text(f"if(t.cohort['{dimension}'] != '', t.cohort['{dimension}'], t.dimensions['{dimension}'])")


def _plain(column: str, type_: str = "String") -> str:
    """Without LowCardinality, which is a choice of storage and no part of the promise."""
    return f"CAST(t.{column}, '{type_}')"


def _view(name: str, table: str, where: str, columns: dict[str, str]) -> View:
    # Stored columns are always written `t.name`, because a bare name would mean the view's own.
    listed = ", ".join(f"{value} AS {column}" for column, value in columns.items())
    return View(name=name, select=f"SELECT {listed} FROM {table} AS t FINAL WHERE {where}")


_RUNS = {
    "trace_id": "t.trace_id",
    "name": _text("t.name"),
    "agent": _text("t.agent"),
    "model": _text("t.model"),
    "environment": _text("t.dimensions['environment']"),
    "session_id": _text("t.session_id"),
    "dimensions": _plain("dimensions", "Map(String, String)"),
    "state": _plain("state"),
    "outcome": _text(_once_closed("nullIf(t.outcome, 'unknown')")),
    "failure": _text(_once_closed("t.failure")),
    "started_at": _indexed_time("t.started_at"),
    "ended_at": _once_closed(_time("t.ended_at")),
    "duration_seconds": "(t.ended_at - t.started_at) / 1e9",
    "has_root": "t.has_root",
    "spans": "t.spans",
    "orphans": "t.orphans",
    "llm_calls": "t.llm_calls",
    "failed_llm_calls": "t.failed_llm_calls",
    "tool_calls": "t.tool_calls",
    "input_tokens": "t.input_tokens",
    "output_tokens": "t.output_tokens",
    "cache_read_tokens": "t.cache_read_tokens",
    "cache_write_tokens": "t.cache_write_tokens",
    "peak_context_tokens": "t.peak_context_tokens",
    "peak_context_share": _measure("context_share"),
    "compactions": f"toUInt32({_measure('compactions')})",
    "cost_usd": "t.cost_usd",
    "quality": _plain("scores", "Map(String, Float64)"),
    "finding_kinds": _plain("finding_kinds", "Array(String)"),
}

_FINDINGS = {
    "id": "t.id",
    "kind": _plain("kind"),
    "summary": "t.summary",
    "status": _plain("status"),
    "confidence": _plain("confidence"),
    "informational": "t.informational",
    "detected_at": _time("t.detected_at"),
    "onset": _time("t.onset"),
    "agent": _of_run_or_cohort("agent"),
    "model": _of_run_or_cohort("model"),
    "environment": _of_run_or_cohort("environment"),
    "dimensions": _plain("dimensions", "Map(String, String)"),
    "subject": _text("t.subject"),
    "wasted_usd": "t.wasted_usd",
    "trace_id": _text("t.trace_id"),
    "span_id": _text("t.span_id"),
    "cohort": _plain("cohort", "Map(String, String)"),
    "metric": _text("t.metric"),
    "effect": "t.effect",
    "session_share": "t.session_share",
    "examples": "t.examples",
    "evidence": "t.evidence",
}

_INCIDENTS = {
    "id": "t.id",
    "kind": _plain("kind"),
    "title": "t.title",
    "summary": "t.summary",
    "severity": _plain("severity"),
    "status": _plain("status"),
    "resolution": _text("t.resolution"),
    "agents": "arrayDistinct(arrayFilter(each -> each != '', arrayPushFront(t.agents, t.agent)))",
    "environment": _text("t.environment"),
    "started_at": _time("t.started_at"),
    "opened_at": _time("t.opened_at"),
    "ended_at": _time("t.ended_at"),
    "sessions": "JSONExtract(t.impact, 'sessions', 'Nullable(UInt64)')",
    "wasted_usd": "JSONExtract(t.impact, 'wasted_usd', 'Nullable(Float64)')",
    "examples": "t.examples",
}

CHANGES: list[Change] = [
    _view("fleet_runs", "summaries", "t.is_run", _RUNS),
    _view("fleet_findings", "findings", "t.status != 'withdrawn'", _FINDINGS),
    _view("fleet_incidents", "incidents", "t.resolution != 'withdrawn'", _INCIDENTS),
]
