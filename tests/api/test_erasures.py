import pytest

from fleetlens_analytics.erasure import job
from fleetlens_core.clock import MINUTE
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries.erasures import find_erasure
from fleetlens_core.store.migrations import tables
from testkit.api import api_client, every_item
from testkit.traces import Trace
from tests.support.rows import finding_row, put_runs

pytestmark = pytest.mark.jobs("tracker", "erasure")

ERASURES = "/api/v1/erasures"


def tables_containing(store, text):
    """Return the tables in which the text appears in any column."""
    sql = "SELECT '{0}', count() FROM {0} WHERE position(formatRow('TSV', *), {{text:String}}) > 0"
    counts = store.rows(" UNION ALL ".join(sql.format(table.name) for table in tables()), {"text": text})
    return {name for name, count in counts if count}


def trace_of(session="s", tenant="t", **options):
    return Trace(resource={"tenant.id": tenant}, **options).llm().root({"gen_ai.conversation.id": session})


@pytest.mark.jobs("tracker", "links", "erasure", "sampler")
def test_an_erased_trace_leaves_only_the_record_of_its_erasure_and_does_not_come_back(fleet):
    api, other = api_client(fleet), trace_of()
    trace = Trace().llm(attributes={"gen_ai.response.id": "private-reply"}, text="private words")
    fleet.send(trace.root(scores={"quality": 0.1}), other)
    api.post("/api/v1/scores", json={"response_id": "private-reply", "name": "safe", "value": 1})
    api.post(f"/api/v1/traces/{trace.id}/pin")
    fleet.advance(90, every=30)
    assert tables_containing(fleet.store, trace.id) >= {
        "hot_spans",
        "steps",
        "scores",
        "summaries",
        "verdicts",
        "pins",
    }
    summary = fleet.run(trace)

    erasure = api.post(ERASURES, json={"trace_id": trace.id}).json()
    assert erasure["traces"] == 1
    assert api.get(f"{ERASURES}/{erasure['id']}").json()["done_at"] is not None
    assert tables_containing(fleet.store, trace.id) == {"notes", "erasures", "action_log"}

    put_runs(fleet.store, summary)  # a tracker that had not yet read the erasure note would do this
    fleet.restart()
    fleet.send(trace)
    assert "erased" in api.get(f"/api/v1/traces/{trace.id}").json()["error"]["message"]
    fleet.advance(120, every=40)
    assert tables_containing(fleet.store, trace.id) == {"notes", "erasures", "action_log"}
    assert tables_containing(fleet.store, "private") == set()
    assert [run["trace_id"] for run in every_item(api, "/api/v1/runs")] == [other.id]


def test_erasing_a_session_erases_its_earlier_traces_but_not_its_later_ones(fleet):
    api, other = api_client(fleet), trace_of("other")
    fleet.send(trace_of("it's"), trace_of("it's"), other)
    assert api.post(ERASURES, json={"session_id": "it's"}).json()["traces"] == 2
    fleet.advance(60)
    later = trace_of("it's", at=fleet.clock.now() - MINUTE // 2)
    fleet.send(trace_of("it's"), later)
    fleet.advance(180, every=60)
    assert {run.trace_id for run in fleet.runs()} == {other.id, later.id}


def test_a_large_tenant_is_erased_in_rounds_and_then_its_name_is_forgotten(fleet, monkeypatch):
    monkeypatch.setattr(job, "TRACES_PER_ROUND", 2)
    api, other = api_client(fleet), trace_of()
    fleet.send(*(trace_of(tenant="acme-corp") for _ in range(3)), other)
    cohort = finding_row(1, kind=Kind.COHORT_REGRESSION, cohort={"tenant": "acme-corp"})
    fleet.store.insert("findings", [cohort])
    erasure = api.post(ERASURES, json={"tenant": "acme-corp"}).json()
    assert erasure["done_at"] is None
    fleet.advance(60)
    assert api.get(f"{ERASURES}/{erasure['id']}").json()["traces"] == 3
    assert [run.trace_id for run in fleet.runs()] == [other.id]
    assert tables_containing(fleet.store, "acme-corp") == {"erasures"}
    fleet.advance(8 * 86400)
    assert find_erasure(fleet.store, erasure["id"]).value == ""


def test_a_redacted_session_or_tenant_is_found_and_erased_by_its_original_value(open_fleet):
    fleet = open_fleet(redaction={"emails": True})
    api, other = api_client(fleet), trace_of("cy@example.com", "cy@example.org")
    ann, bob = trace_of("ann@example.com"), trace_of(tenant="bob@example.org")
    fleet.send(ann, bob, other)
    assert fleet.run(ann).session_id.startswith("[REDACTED]")
    stored = fleet.run(bob).dimensions["tenant"]
    cohort = finding_row(1, kind=Kind.COHORT_REGRESSION, cohort={"tenant": stored})
    fleet.store.insert("findings", [cohort])

    def found(path, **query):
        return [each["trace_id"] for each in every_item(api, f"/api/v1/{path}", **query)]

    assert found("runs", session_id="ann@example.com") == [ann.id]
    assert found("runs", dimension="tenant=bob@example.org") == [bob.id]
    assert found("runs", dimension=f"tenant={stored}") == [bob.id]
    assert len(found("findings", dimension="tenant=bob@example.org")) == 1
    for body in ({"session_id": "ann@example.com"}, {"tenant": "bob@example.org"}):
        assert api.post(ERASURES, json=body).json()["traces"] == 1
    assert (found("runs"), found("findings")) == ([other.id], [])


def test_an_erasure_names_exactly_one_thing(api):
    for body in ({}, {"tenant": ""}, {"tenant": "a", "session_id": "b"}):
        assert api.post(ERASURES, json=body).status_code == 422
