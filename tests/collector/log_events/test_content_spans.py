import pytest

from fleetlens_analytics.runs.conversation import read_conversation
from fleetlens_api.services.traces import find_span, get_timeline, trace_status
from testkit.traces import Trace
from tests.support.logs import Log

pytestmark = pytest.mark.jobs("tracker", "sampler")


def logged(trace):
    ids = {"trace": trace, "span_id": trace.spans[0].span_id.hex()}
    log = Log("shop").event(
        "gen_ai.user.message", body={"content": "Ship the kayak, key AKIAIOSFODNN7EXAMPLE"}, **ids
    )
    return log.event("gen_ai.choice", body={"index": 0, "message": {"content": "It is sent."}}, **ids)


def test_logged_content_is_redacted_stored_and_shown_on_its_span(fleet):
    trace = Trace().llm().root()
    log, call = logged(trace), trace.spans[0].span_id.hex()
    fleet.send(log.request(0, 1))
    fleet.send(trace, log.request(1))
    fleet.send(log.request())
    run = fleet.run(trace)

    user, reply = read_conversation(fleet.store, run, fleet.settings).turns
    assert "kayak" in user.text
    assert "AKIA" not in user.text
    assert (reply.text, reply.span_id, run.spans) == ("It is sent.", call, 2)
    detail = find_span(fleet.store, fleet.settings, trace_status(fleet.store, fleet.settings, trace.id), call)
    assert [each.text for each in detail.transcript.reply] == ["It is sent."]
    assert len(get_timeline(fleet.store, fleet.settings, trace.id)[0]) == 2
    assert fleet.store.scalar("SELECT count() FROM hot_spans WHERE search_text LIKE '%kayak%'") == 1


def test_no_logged_content_is_stored_if_content_is_off(open_fleet):
    fleet, trace = open_fleet(redaction={"store_content": False}), Trace().llm().root()
    fleet.send(trace, logged(trace).request())
    assert fleet.store.scalar("SELECT count() FROM hot_spans") == 2


def test_logged_content_is_kept_with_its_trace_and_expires_without_one(open_fleet):
    fleet = open_fleet(sampling={"hot_window": "1h"})
    kept, never_sent = Trace().llm().root(error="boom"), Trace().llm()
    fleet.send(kept, logged(kept).request(), logged(never_sent).request())
    fleet.advance(4400, every=1100)
    assert fleet.store.rows("SELECT trace_id, count() FROM spans GROUP BY trace_id") == [(kept.id, 3)]
    assert fleet.store.scalar("SELECT count() FROM hot_spans") == 0
