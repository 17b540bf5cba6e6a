from testkit.traces import Trace
from tests.support.conversations import TOO_LONG, calls

SMALL = {"gpt-4o": {"context_window": 100_000}}


def new(fleet, agent="support"):
    return Trace(agent, at=fleet.clock.now())


def learn_from(fleet, *traces):
    fleet.send(*traces)
    fleet.advance(120, every=40)


def risk(fleet, trace):
    fleet.send(trace)
    return next((each for each in fleet.findings("context_risk") if each.trace_id == trace.id), None)


def test_an_open_run_is_warned_of_before_its_root_arrives(fleet):
    trace = calls(20_000, 40_000, 60_000)
    assert risk(fleet, trace).detected_at == trace.now
    run = fleet.run(trace)
    assert (run.state, run.details["context"]["status"]) == ("open", "at_risk")


def test_a_thread_goes_on_across_the_traces_of_its_session_only(open_fleet):
    fleet = open_fleet(models=SMALL)

    def turn(size, session):
        trace = new(fleet).llm(size).root({"gen_ai.conversation.id": session})
        fleet.send(trace)
        fleet.advance(4, every=2)
        return trace

    turns = [turn(size, "long") for size in (15_000, 30_000)]
    fleet.restart()
    turns += [turn(size, "long") for size in (45_000, 10_000)]
    turn(60_000, "another")
    assert [each.trace_id for each in fleet.findings("context_risk")] == [turns[2].id]
    assert fleet.run(turns[3]).measures["compactions"] == 1


def test_an_agent_that_routinely_compacts_in_time_pages_only_when_it_fails_to(open_fleet):
    fleet = open_fleet(models=SMALL)
    rising = (30_000, 45_000, 60_000, 75_000)
    learn_from(fleet, *(calls(*rising, 10_000, trace=new(fleet)).root() for _ in range(3)))
    named = {"attributes": {"gen_ai.agent.name": "support"}}
    assert risk(fleet, calls(*rising, trace=new(fleet), **named)).informational
    assert not risk(fleet, calls(*rising, 90_000, trace=new(fleet), **named)).informational
    assert not risk(fleet, calls(*rising, trace=new(fleet, "another")).root()).informational


def test_the_habit_is_known_before_an_open_run_knows_its_agent(open_fleet):
    fleet = open_fleet(models=SMALL)
    rising = (30_000, 45_000, 60_000, 75_000)
    learn_from(fleet, *(calls(*rising, 10_000, trace=new(fleet)).root() for _ in range(3)))
    assert risk(fleet, calls(*rising, trace=new(fleet))).informational


def test_an_agent_that_always_finishes_from_here_is_warned_of_only_beyond_it(open_fleet):
    fleet = open_fleet(models=SMALL)
    usual = (20_000, 32_000, 44_000, 56_000)
    earlier = [calls(*usual, trace=new(fleet)).root() for _ in range(10)]
    learn_from(fleet, *earlier)
    assert not risk(fleet, calls(*usual, trace=new(fleet)).root())
    assert risk(fleet, calls(*usual, 68_000, trace=new(fleet)).root())
    assert {each.id for each in earlier} <= {each.trace_id for each in fleet.findings("context_risk")}


def test_an_unknown_models_limit_is_learned_from_an_error_and_dropped_when_disproved(fleet):
    def run(*sizes):
        return calls(*sizes, trace=new(fleet), model="our-own").root()

    learn_from(fleet, new(fleet).llm(model="our-own", error=TOO_LONG.format(32_768)).root())
    found = risk(fleet, run(10_000, 15_000, 20_000))
    assert (found.evidence["limit"], found.evidence["window_source"]) == (32_768, "learned")
    assert found.confidence == "low"
    fleet.restart()
    learn_from(fleet, run(50_000))
    assert not risk(fleet, run(10_000, 15_000, 20_000))


def test_one_odd_error_does_not_change_a_known_window(fleet):
    odd = new(fleet).llm(error=TOO_LONG.format(8192))
    for _ in range(3):
        learn_from(fleet, odd.llm(error=TOO_LONG.format(8192)))
    trace = calls(4000, 5500, 7000, trace=new(fleet))
    assert not risk(fleet, trace)
    assert fleet.run(trace).details["context"]["threads"][0]["limit"] == 128_000
