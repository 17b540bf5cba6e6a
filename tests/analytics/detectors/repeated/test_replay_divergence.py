import pytest

from fleetlens_core.clock import SECOND
from testkit.api import api_client
from testkit.traces import START, Trace

LOOK, REFUND = ("get_order", {"order": 7}), ("issue_refund", {"order": 7, "usd": 20})


def handled(message, delivery, *actions, agent="support", error=None, root=True):
    named = {"messaging.message.id": message}
    trace = Trace(agent, at=START + delivery * 10 * SECOND).llm(text="On it.", attributes=named)
    for tool, arguments in actions:
        trace.tool(tool, arguments, "done")
    return trace.root(error=error) if root else trace


@pytest.mark.jobs("tracker", "repeated_work", "incidents")
def test_a_repeated_side_effect_and_different_actions_are_found_even_across_a_restart(fleet):
    crashed = handled("m4", 0, LOOK, REFUND, root=False)
    crashed.spans[0].attributes.add(key="gen_ai.agent.name").value.string_value = "support"
    first = [handled(message, 0, LOOK, REFUND) for message in ("m1", "m2")] + [
        handled("m3", 0, LOOK),
        crashed,
    ]
    fleet.send(*first)
    fleet.advance(80, every=40)
    fleet.restart()
    again = [
        handled("m1", 1, LOOK, REFUND),
        handled("m2", 1, LOOK, ("issue_refund", {"order": 7, "usd": 25})),
        handled("m3", 1, ("search_faq", {})),
        handled("m4", 1, LOOK, REFUND),
    ]
    fleet.send(*again)
    fleet.advance(40)
    fleet.advance(2400, every=1900)
    found = {finding.trace_id: finding for finding in fleet.findings("replay_divergence")}
    repeated, different = "repeated_side_effect", "different_actions"
    expected = [(repeated, "high"), (different, "high"), (different, "low"), (repeated, "high")]
    assert {i: (f.evidence["reason"], f.confidence, f.examples) for i, f in found.items()} == {
        later.id: (*each, [earlier.id]) for later, each, earlier in zip(again, expected, first, strict=True)
    }
    assert found[again[0].id].span_id == again[0].spans[2].span_id.hex()
    assert "heuristic" in found[again[0].id].summary
    assert "replay_divergence" in {
        i["kind"] for i in api_client(fleet).get("/api/v1/incidents").json()["items"]
    }


@pytest.mark.jobs("tracker", "repeated_work")
def test_harmless_replays_are_not_reported_and_users_can_say_which_tools_have_side_effects(open_fleet):
    fleet = open_fleet(checks={"side_effects": {"set_label": False, "zap": True}})
    resent, zapped = handled("resent", 0, REFUND), handled("zapped", 1, ("zap", {}))
    fleet.send(
        *(handled("reads", delivery, LOOK, ("refund_status", {})) for delivery in range(2)),
        *(handled("idempotent", delivery, ("set_label", {})) for delivery in range(2)),
        handled("retried", 0, ("search_faq", {}), error="KeyError"),
        handled("retried", 1, LOOK, REFUND),
        handled("deduplicated", 0, LOOK, REFUND),
        handled("deduplicated", 1, ("check_ledger", {})),
        handled("fanned-out", 0, REFUND),
        handled("fanned-out", 1, REFUND, agent="audit"),
        handled("zapped", 0, ("zap", {})),
        *(resent, resent, zapped),
    )
    fleet.advance(80, every=40)
    [finding] = fleet.findings("replay_divergence")
    assert (finding.trace_id, finding.evidence["heuristic"]) == (zapped.id, False)
