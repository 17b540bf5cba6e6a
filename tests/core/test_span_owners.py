"""Whose a span and a run are."""

from fleetlens_core.model.dimensions import SENDER_AGENT
from fleetlens_core.model.span_owners import owners_of_run, owners_of_spans
from fleetlens_core.model.step import Step

SHARED = ["gateway"]


def span(span_id, parent, service, *, remote=False, sender=None, **labels):
    resource = {"service": service} | ({SENDER_AGENT: sender} if sender else {})
    ids = {"trace_id": "t", "span_id": span_id, "parent_span_id": parent}
    return Step(**ids, parent_remote=remote, labels=labels, resource_labels=resource)


def owners(name, *steps):
    by_span = {span_id: each.get(name) for span_id, each in owners_of_spans(steps, SHARED).items()}
    return owners_of_run(steps, "", SHARED).get(name), by_span


def test_a_span_under_a_missing_parent_has_an_owner_only_if_its_own_service_names_one():
    named, sibling = span("a", "root", "plan", tenant="acme"), span("b", "root", "plan")
    assert owners("tenant", named, sibling) == (["acme"], {"a": ["acme"], "b": ["acme"]})
    assert owners("tenant", named, span("c", "top", "hr")) == (None, {"a": ["acme"], "c": None})
    assert owners("tenant", named, span("c", "a", "hr")) == (["acme"], {"a": ["acme"], "c": ["acme"]})


def test_an_entry_to_the_trace_belongs_to_the_spans_below_it():
    below = span("b", "a", "plan", tenant="acme")
    for entry in (span("a", "", "web"), span("a", "gone", "web", remote=True), span("a", "gone", "gateway")):
        assert owners("tenant", entry, below)[0] == ["acme"]
    assert owners("tenant", span("a", "gone", "web"), below)[0] is None


def test_a_shared_services_span_belongs_to_its_caller_and_to_nobody_until_that_arrives():
    root, theirs = span("a", "", "search"), span("b", "a", "payments")
    assert owners("service", root, span("g", "a", "gateway"))[0] == ["search"]
    assert owners("service", root, theirs, span("g", "b", "gateway"))[1]["g"] == ["payments"]
    assert owners("service", root, span("g", "b", "gateway")) == (None, {"a": ["search"], "g": None})


def test_a_senders_agent_replaces_a_guessed_name_only_if_it_covers_every_service():
    own = span("a", "root", "plan", sender="planner")
    assert owners_of_run([own], "plan", SHARED)["agent"] == ["planner"]
    assert owners_of_run([own, span("root", "", "hr")], "hr", SHARED)["agent"] == ["hr", "planner"]
