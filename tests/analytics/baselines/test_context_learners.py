"""The overflow history and the models' limits, as the context detector uses them."""

import pytest

from testkit.traces import Trace
from tests.support.conversations import TOO_LONG, calls

pytestmark = pytest.mark.jobs("tracker", "baselines")

SMALL = {"gpt-4o": {"context_window": 100_000}}


def new_trace(fleet, agent="support"):
    return Trace(agent, at=fleet.clock.now())


def learn_from(fleet, *traces):
    fleet.send(*traces)
    fleet.advance(40)  # the runs close, and the learners read them
    fleet.advance(40)  # the tracker reads what was learned


def risk(fleet, trace):
    """Send the trace, and return its `context_risk` finding, if it gets one."""
    fleet.send(trace)
    return next((each for each in fleet.findings("context_risk") if each.trace_id == trace.id), None)


def test_with_nothing_learned_an_open_run_gets_a_warning_before_its_root_arrives(fleet):
    trace = calls(20_000, 40_000, 60_000)
    assert risk(fleet, trace).detected_at == trace.now
    run = fleet.run(trace)
    assert (run.state, run.details["context"]["status"]) == ("open", "at_risk")


def test_an_agent_that_routinely_compacts_in_time_alerts_only_when_it_fails_to(open_fleet):
    fleet = open_fleet(models=SMALL)
    rising = (30_000, 45_000, 60_000, 75_000)
    learn_from(fleet, *(calls(*rising, 10_000, trace=new_trace(fleet)).root() for _ in range(3)))
    named = {"attributes": {"gen_ai.agent.name": "support"}}
    assert risk(fleet, calls(*rising, trace=new_trace(fleet), **named)).informational
    assert not risk(fleet, calls(*rising, 90_000, trace=new_trace(fleet), **named)).informational
    assert not risk(fleet, calls(*rising, trace=new_trace(fleet, "another")).root()).informational
    # An open run that does not know its agent yet uses the history of its service.
    assert risk(fleet, calls(*rising, trace=new_trace(fleet))).informational


def test_an_agent_that_always_finishes_in_time_gets_a_warning_only_beyond_its_usual_size(open_fleet):
    fleet = open_fleet(models=SMALL)
    usual = (20_000, 32_000, 44_000, 56_000)
    earlier = [calls(*usual, trace=new_trace(fleet)).root() for _ in range(10)]
    learn_from(fleet, *earlier)
    assert not risk(fleet, calls(*usual, trace=new_trace(fleet)).root())
    assert risk(fleet, calls(*usual, 68_000, trace=new_trace(fleet)).root())
    assert {each.id for each in earlier} <= {each.trace_id for each in fleet.findings("context_risk")}


def test_an_unknown_models_limit_is_learned_from_an_error_and_dropped_when_disproved(fleet):
    def run(*sizes):
        return calls(*sizes, trace=new_trace(fleet), model="our-own").root()

    learn_from(fleet, new_trace(fleet).llm(model="our-own", error=TOO_LONG.format(32_768)).root())
    found = risk(fleet, run(10_000, 15_000, 20_000))
    assert (found.evidence["limit"], found.evidence["window_source"]) == (32_768, "learned")
    assert found.confidence == "low"
    fleet.restart()
    learn_from(fleet, run(50_000))
    assert not risk(fleet, run(10_000, 15_000, 20_000))


def test_one_odd_error_does_not_change_a_known_window(fleet):
    odd = new_trace(fleet).llm(error=TOO_LONG.format(8192))
    for _ in range(2):  # three revisions of one run
        fleet.send(odd.llm(error=TOO_LONG.format(8192)))
        fleet.advance(10)
    learn_from(fleet, odd.llm(error=TOO_LONG.format(8192)))
    trace = calls(4000, 5500, 7000, trace=new_trace(fleet))
    assert not risk(fleet, trace)
    assert fleet.run(trace).details["context"]["threads"][0]["limit"] == 128_000
