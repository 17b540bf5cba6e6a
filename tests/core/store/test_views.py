import msgspec
import pytest

from fleetlens_core.clock import HOUR, MINUTE, SECOND, to_datetime
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.model.incident import Impact, Incident, Resolution
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.run import Outcome, State
from testkit.traces import START
from tests.support.rows import finding_row, run_row, trace_id

TEXT, COUNT, TOKENS, NUMBER = "Nullable(String)", "Nullable(UInt32)", "Nullable(Int64)", "Nullable(Float64)"
TIME, MAYBE_TIME = "DateTime64(9, 'UTC')", "Nullable(DateTime64(9, 'UTC'))"

# Users' own queries depend on these. Add to them; never change one.
PROMISED = {
    "fleet_runs": {
        "String": "trace_id state",
        TEXT: "name agent model environment session_id outcome failure",
        TIME: "started_at",
        MAYBE_TIME: "ended_at",
        "Bool": "has_root looped",
        "UInt32": "spans orphans llm_calls failed_llm_calls",
        COUNT: "tool_calls compactions known_llm_calls",
        TOKENS: "input_tokens output_tokens cache_read_tokens cache_write_tokens peak_context_tokens",
        "Float64": "duration_seconds",
        NUMBER: "peak_context_share cost_usd",
        "Map(String, String)": "dimensions bounds",
        "Map(String, Float64)": "quality",
        "Array(String)": "finding_kinds symptoms doubts",
        "Nullable(Bool)": "has_symptom",
    },
    "fleet_findings": {
        "String": "id kind summary status confidence evidence",
        TEXT: "agent model environment subject trace_id span_id metric",
        TIME: "detected_at",
        MAYBE_TIME: "onset",
        "Bool": "informational",
        NUMBER: "wasted_usd effect session_share",
        "Map(String, String)": "dimensions cohort",
        "Array(String)": "examples",
    },
    "fleet_incidents": {
        "String": "id kind title summary severity status",
        TEXT: "resolution environment",
        TIME: "started_at opened_at",
        MAYBE_TIME: "ended_at",
        "Nullable(UInt64)": "sessions",
        NUMBER: "wasted_usd",
        "Array(String)": "agents examples",
    },
}


def rows_of(store, view):
    return store.arrow(f"SELECT * FROM {view} ORDER BY 1").to_pylist()


def test_the_views_have_the_promised_columns_and_the_docs_name_each(store, request):
    docs = (request.config.rootpath / "docs/reference/views.md").read_text()
    for view, by_type in PROMISED.items():
        promised = {name: type_ for type_, names in by_type.items() for name in names.split()}
        assert dict(row[:2] for row in store.rows(f"DESCRIBE {view}")) == promised
        section = docs.split(f"## `{view}`")[1].split("\n## ")[0]
        assert [name for name in promised if f"`{name}`" not in section] == []


def test_a_run_shows_once_as_it_now_stands_and_other_traces_do_not_show(store):
    store.insert("summaries", [run_row(1, state=State.OPEN, spans=1), run_row(2, is_run=False)])
    latest = run_row(
        1,
        dimensions={"environment": "prod", "model": "m"},
        started_at=START - 1500 * 10**6,
        spans=4,
        outcome=Outcome.FAILED,
        failure="timeout",
        measures={"context_share": 0.5, "compactions": 0},
        version=2,
    )
    store.insert("summaries", [latest])
    [run] = rows_of(store, "fleet_runs")
    expected = {
        "trace_id": trace_id(1),
        "environment": "prod",
        "model": "m",
        "spans": 4,
        "outcome": "failed",
        "failure": "timeout",
        "started_at": to_datetime(latest.started_at),
        "ended_at": to_datetime(latest.ended_at),
        "duration_seconds": 2.5,
        "peak_context_share": 0.5,
        "compactions": 0,
    }
    assert {name: run[name] for name in expected} == expected


def test_what_is_not_known_about_a_run_is_null(store):
    store.insert("summaries", [run_row(1, state=State.OPEN, outcome=Outcome.FAILED, failure="x"), run_row(2)])
    runs = {run["state"]: run for run in rows_of(store, "fleet_runs")}
    unknown = {"name", "model", "environment", "session_id", "outcome", "failure", "cost_usd", "has_symptom"}
    unknown |= {"peak_context_share", "compactions", "tool_calls", *PROMISED["fleet_runs"][TOKENS].split()}
    assert {name for name, value in runs["complete"].items() if value is None} == unknown
    assert {name for name, value in runs["open"].items() if value is None} == unknown | {"ended_at"}


def test_a_filter_on_the_start_of_runs_reads_only_that_time(store):
    store.command(
        "INSERT INTO summaries (trace_id, is_run, first_seen, started_at) SELECT toString(number), true,"
        " {start:Int64} + number * {step:Int64} AS at, at FROM numbers(50000)",
        {"start": START, "step": 10 * SECOND},
    )
    since = (START + 50 * HOUR) // SECOND
    hour = f"started_at >= toDateTime({since}) AND started_at < toDateTime({since + 3600})"
    limits = {"max_rows_to_read": 10_000}
    assert store.scalar(f"SELECT count() FROM fleet_runs WHERE {hour}", None, limits) == 360
    with pytest.raises(Exception, match="max_rows_to_read"):
        store.scalar("SELECT sum(spans) FROM fleet_runs", None, limits)


def test_a_run_whose_start_moved_back_is_not_counted_at_its_old_start(store):
    store.command("SYSTEM STOP MERGES summaries")
    store.insert("summaries", [run_row(1)])
    store.insert("summaries", [run_row(1, started_at=START - 10 * MINUTE, version=2)])
    assert not store.rows(
        f"SELECT trace_id FROM fleet_runs WHERE started_at >= toDateTime({START // SECOND})"
    )


def test_withdrawn_findings_are_hidden_and_a_cohort_names_its_agent(store):
    regression = finding_row(2, kind=Kind.COHORT_REGRESSION, cohort={"agent": "a"}, metric="tokens")
    store.insert("findings", [finding_row(1, trace_id=trace_id(1)), regression])
    store.insert(
        "findings", [finding_row(1, trace_id=trace_id(1), status=FindingStatus.WITHDRAWN, version=2)]
    )
    [finding] = rows_of(store, "fleet_findings")
    assert (finding["id"], finding["agent"], finding["metric"]) == (regression.id, "a", "tokens")
    assert (finding["trace_id"], finding["model"], finding["onset"]) == (None, None, None)


def test_an_incident_shows_once_with_its_agents_unless_it_was_withdrawn(store):
    first = Incident(id="1", kind=Kind.LOOP, cause="", sequence=1, agent="a", started_at=START)
    store.insert("incidents", [first, msgspec.structs.replace(first, id="2")])
    grown = msgspec.structs.replace(first, agents=["a", "b"], impact=Impact(sessions=3), version=2)
    withdrawn = msgspec.structs.replace(first, id="2", resolution=Resolution.WITHDRAWN, version=2)
    store.insert("incidents", [grown, withdrawn])
    [incident] = rows_of(store, "fleet_incidents")
    assert (incident["agents"], incident["sessions"]) == (["a", "b"], 3)
    assert (incident["wasted_usd"], incident["ended_at"], incident["resolution"]) == (None, None, None)
