import pytest

from testkit.traces import Trace

pytestmark = pytest.mark.jobs("tracker", "sessions")


def test_a_thread_continues_across_the_traces_of_its_own_session_only(open_fleet):
    fleet = open_fleet(models={"gpt-4o": {"context_window": 100_000}})

    def turn(size, session, tenant=None):
        trace = (
            Trace(at=fleet.clock.now())
            .llm(size)
            .root({"gen_ai.conversation.id": session, "tenant.id": tenant})
        )
        fleet.send(trace)
        fleet.advance(4, every=2)
        return trace

    turns = [turn(size, "long") for size in (15_000, 30_000)]
    turn(90, "long", tenant="globex")
    fleet.restart()
    turns += [turn(size, "long") for size in (45_000, 10_000)]
    turn(60_000, "another")
    assert [each.trace_id for each in fleet.findings("context_risk")] == [turns[2].id]
    assert fleet.run(turns[3]).measures["compactions"] == 1
