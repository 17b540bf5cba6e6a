import pytest

from fleetlens_core.clock import MINUTE, SECOND
from testkit.traces import Trace
from tests.support.loops import Chat, prose

pytestmark = pytest.mark.jobs("tracker", "session_loops")

FAILS = ("import_csv", {"file": "feed.csv"}, "Error: the header is wrong")
PROFILE = ("get_profile", {"user": "ada"}, "Gold member")


def session(fleet, turns, pause=SECOND, last_tenant=None):
    """Send one trace for each (request, tool call, reply), and return each one's confidence of a loop."""
    traces, at = [], fleet.clock.now() - len(turns) * (pause + 3 * SECOND)
    for request, call, reply in turns:
        trace = Chat(request, Trace(at=at)).calls(*call).says(reply).trace
        tenant = last_tenant if len(traces) == len(turns) - 1 else None
        traces.append(trace.root({"gen_ai.conversation.id": "one", "tenant.id": tenant}))
        at = trace.now + pause
    fleet.send(*traces)
    fleet.finish()
    return [fleet.run(trace).details.get("loop", {}).get("confidence") for trace in traces]


def test_a_task_that_is_queued_again_after_each_failure_is_a_loop(fleet):
    assert (
        session(fleet, [("Import the feed", FAILS, prose(n)) for n in range(10)]) == [None] * 8 + ["high"] * 2
    )
    assert {(each.subject, each.evidence["rounds"]) for each in fleet.findings("loop")} == {
        ("session", 9),
        ("session", 10),
    }


def test_another_tenants_run_with_the_same_session_id_is_not_a_round(fleet):
    turns = [("Import the feed", FAILS, prose(n)) for n in range(10)]
    assert session(fleet, turns, last_tenant="globex")[-2:] == ["high", None]


def test_only_the_latest_trace_is_suspected(fleet):
    assert session(fleet, [("Import the feed", FAILS, "Queued.")] * 5) == [None] * 4 + ["low"]


def test_a_suspicion_is_withdrawn_when_the_session_moves_on(fleet):
    turns = [("Import the feed", FAILS, "Queued.")] * 5 + [("Import the feed", (*FAILS[:2], "ok"), "Done.")]
    assert not any(session(fleet, turns))


def test_each_turn_of_a_conversation_may_look_up_the_same_thing(fleet):
    assert not any(session(fleet, [(prose(n), PROFILE, prose(50 + n)) for n in range(13)]))


def test_a_scheduled_check_may_find_the_same_each_time(fleet):
    assert not any(session(fleet, [("Check", PROFILE, "No change.")] * 13, pause=2 * MINUTE))


def test_a_session_that_keeps_getting_the_same_answer_in_other_words_is_suspected(fleet):
    unknown = "Die Kundennummer fehlt oder gehoert zu keinem Vertrag"
    turns = [
        (prose(n), ("kunde", {"nummer": f"44-{n}"}, unknown), f"Bitte nennen Sie mir Ihre Kundennummer, {n}")
        for n in range(10)
    ]
    assert session(fleet, turns) == [None] * 9 + ["low"]
