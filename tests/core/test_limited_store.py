"""What a limited store shows of traces and tables, and how much it reads to find out."""

import pytest

from fleetlens_api.services.findings import get_finding
from fleetlens_core.clock import HOUR
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.owners import is_inside, together
from fleetlens_core.queries import findings, spans, summaries
from fleetlens_core.queries.learned import learn, learned_in_topic
from fleetlens_core.queries.limited import LimitedStore
from fleetlens_core.queries.verdicts import read_verdicts
from testkit.traces import START, Trace

pytestmark = pytest.mark.jobs("tracker")

ACME = {"tenant": ["acme"]}


def run_ids(store, limits):
    return {trace_id for (trace_id,) in LimitedStore(store, limits).rows("SELECT trace_id FROM runs")}


def test_rows_are_inside_only_if_every_value_of_every_limited_dimension_is_allowed():
    one, other = {"tenant": ["acme"], "agent": ["a"]}, {"tenant": ["globex"]}
    assert is_inside(one, ACME)
    assert together(one, other) == {"tenant": ["acme", "globex"]}
    assert not is_inside(together(one, other), ACME)
    assert not is_inside(other, {"tenant": ["globex"], "agent": ["a"]})
    assert is_inside({}, {})


def test_every_limit_must_hold_and_a_run_without_the_dimension_is_outside(open_fleet):
    fleet = open_fleet(redaction={"emails": True})
    both, other_agent, no_tenant, redacted, similar = traces = [
        Trace(agent).llm().root({"tenant.id": tenant})
        for agent, tenant in (
            ("a", "acme"),
            ("b", "acme"),
            ("a", None),
            ("a", "ann@example.com"),
            ("a", "bob@example.com"),
        )
    ]
    fleet.send(*traces)
    assert run_ids(fleet.store, ACME) == {both.id, other_agent.id}
    assert run_ids(fleet.store, {**ACME, "agent": ["a"]}) == {both.id}
    assert run_ids(fleet.store, {"agent": ["a"]}) == {both.id, no_tenant.id, redacted.id, similar.id}
    assert "ann@" not in fleet.run(redacted).dimensions["tenant"]
    assert run_ids(fleet.store, {"tenant": ["ann@example.com"]}) == {redacted.id}
    assert is_inside(fleet.run(redacted).owners, {"tenant": ["ann@example.com"]})
    assert (
        run_ids(fleet.store, {"tenant": ["it's \\ {odd}"]}) == run_ids(fleet.store, {"tenant": []}) == set()
    )


def test_another_teams_span_is_hidden_even_before_it_is_analysed(fleet):
    trace = Trace().llm().root({"tenant.id": "acme"})
    fleet.send(trace)

    def names():
        store = LimitedStore(fleet.store, ACME)
        by_id = {each.name for each in spans.read_spans(store, trace.id, limit=10)}
        return by_id, {name for (name,) in store.rows("SELECT name FROM hot_spans")}

    own = {span.name for span in trace.spans}
    assert names() == (own, own)
    trace.span("theirs", {"tenant.id": "globex"})
    fleet.simulation.load([fleet.record(trace.request(trace.spans[-1:]))])
    assert names() == (set(), set())
    fleet.advance(150)
    assert names() == (own, set())


def test_spans_under_another_services_missing_parent_are_never_shown(fleet):
    trace = Trace("planner").llm(attributes={"gen_ai.agent.name": "planner"}).span("call")
    fleet.send(trace)
    theirs = Trace(service="hr")
    theirs.id = trace.id
    theirs.span("secret", parent="ab" * 8)

    def names():
        store = LimitedStore(fleet.store, {"agent": ["planner"]})
        by_id = {each.name for each in spans.read_spans(store, trace.id, limit=10)}
        return by_id, {name for (name,) in store.rows("SELECT name FROM hot_spans")}

    own = {span.name for span in trace.spans}
    fleet.simulation.load([fleet.record(theirs.request())])
    assert names() == (own, own)
    fleet.advance(150)
    assert names() == (own, set())


def test_a_statement_gives_the_same_rows_however_it_is_worded(fleet):
    one, two, theirs = (Trace().llm().root({"tenant.id": each}) for each in ("acme", "acme", "globex"))
    fleet.send(one, two, theirs)
    store, values = LimitedStore(fleet.store, ACME), {"one": one.id, "theirs": theirs.id}
    for condition, expected in {
        "trace_id = {one:String} OR trace_id != ''": {one.id, two.id},
        "NOT trace_id = {one:String}": {two.id},
        "(trace_id = {theirs:String} AND true) = false": {one.id, two.id},
        "kind = 'none' or true": {one.id, two.id},
        "trace_id IN (SELECT trace_id FROM summaries WHERE false) OR (true)": {one.id, two.id},
        "trace_id = {one:String} UNION ALL SELECT trace_id FROM steps": {one.id, two.id},
        "(true AND trace_id = {one:String})": {one.id},
    }.items():
        found = store.rows(f"SELECT trace_id FROM steps WHERE {condition}", values)
        assert {trace_id for (trace_id,) in found} == expected, condition


def test_a_table_or_a_view_without_a_rule_is_empty_and_cannot_be_written(fleet):
    fleet.send(Trace().llm().root({"tenant.id": "acme"}))
    learn(fleet.store, "topic", {"acme": 1})
    store = LimitedStore(fleet.store, ACME)
    assert learned_in_topic(store, "topic", int, 10) == {}
    for view in ("otel_traces", "fleet_runs"):
        assert [each.scalar(f"SELECT count() > 0 FROM {view}") for each in (fleet.store, store)] == [1, 0]
    with pytest.raises(ValueError, match="limits cannot be applied"):
        learn(store, "topic", {"acme": 2})
    for source in ("system.parts", "merge('summaries')", "runs, spans", "`spans`", "default.spans"):
        with pytest.raises(ValueError, match="limits cannot be applied"):
            store.rows(f"SELECT count() FROM {source}")
    with pytest.raises(AttributeError):
        store.command("TRUNCATE TABLE spans")


def test_only_stores_with_the_same_limits_share_a_cached_result(store):
    cache = {LimitedStore(store, ACME): "acme's", store: "everyone's"}
    assert cache[LimitedStore(store, ACME)] == "acme's"
    assert LimitedStore(store, {"tenant": ["globex"]}) not in cache


def test_a_runaway_does_not_show_the_norm_that_all_teams_runs_made(open_store):
    settings, store = open_store()
    summary = "The run has used 90 calls; 99% of this agent's runs use at most 7."
    evidence = {"used": 90, "usual_p99": 7, "usual_of_runs": 500, "steps": ['a "tool"']}
    finding = Finding(
        id="f",
        kind=Kind.LOOP,
        summary=summary,
        detected_at=START,
        trace_id="t",
        evidence=evidence,
        owners=ACME,
    )
    findings.publish_findings(store, [finding])
    seen = get_finding(LimitedStore(store, ACME), settings, "f")
    assert (seen.summary, seen.evidence) == (
        "The run has used 90 calls.",
        {"used": 90, "steps": ['a "tool"']},
    )


@pytest.mark.jobs("tracker", "repeated_work")
def test_a_finding_that_compares_two_teams_runs_is_hidden_from_both(fleet):
    def run(task, split, tenant, at):
        labels = {"task.id": task, "dataset.split": split, "tenant.id": tenant}
        return Trace(at=START - at * 10**10).llm().root(labels)

    own = run("sum", "test", "acme", 1)
    fleet.send(
        run("sum", "train", "acme", 2), own, run("sort", "train", "globex", 2), run("sort", "test", "acme", 1)
    )
    fleet.advance(200, every=50)
    assert len(fleet.findings(Kind.SPLIT_LEAK)) == 2
    (seen,) = LimitedStore(fleet.store, ACME).select(Finding, "FROM findings FINAL")
    assert (seen.trace_id, "other_owners" in seen.evidence) == (own.id, False)


def test_looking_up_one_trace_does_not_read_the_teams_other_runs(fleet):
    trace, others, bounded = Trace().llm().root({"tenant.id": "acme"}), 100_000, {"max_rows_to_read": 10_000}
    fleet.send(trace)
    rows = f"lower(hex(MD5(toString(number)))), {START} - number % 20 * {HOUR}"
    fleet.store.command(
        f"INSERT INTO trace_index (trace_id, first_seen) SELECT {rows} FROM numbers({others})"
    )
    fleet.store.command(f"INSERT INTO verdicts (trace_id, first_seen) SELECT {rows} FROM numbers({others})")
    fleet.store.command(
        "INSERT INTO summaries (trace_id, first_seen, is_run, owners)"
        f" SELECT {rows}, true, map('tenant', ['acme']) FROM numbers({others})"
    )
    store = LimitedStore(fleet.store, ACME, bounded)
    run = summaries.find_summaries(store, [trace.id], bounded)[trace.id]
    assert len(spans.read_spans(store, trace.id, limit=10, limits=bounded)) == run.spans
    assert read_verdicts(store, {trace.id: run.first_seen}, bounded) == {}
    assert store.scalar("SELECT count() FROM runs") == others + 1
