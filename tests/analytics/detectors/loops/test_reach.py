from testkit.traces import Trace
from tests.support.loops import judged

FIRST, SECOND = "a1" * 8, "b2" * 8


def stuck(trace, rounds, parent, order=7):
    for _ in range(rounds):
        trace.llm(parent=parent).tool("lookup", {"order": order}, "No such order", parent=parent)
    return trace


def end_agent(trace, span_id):
    agent = {"gen_ai.operation.name": "invoke_agent"}
    return trace.span("invoke_agent ticket", agent, span_id=span_id, seconds=0)


def looping(trace):
    return [span_id for span_id, ongoing in judged(trace).details["looping_spans"].items() if ongoing]


def test_a_loop_belongs_to_its_agents_span_before_and_after_that_arrives():
    trace = stuck(Trace(), 12, FIRST)
    assert looping(trace) == looping(end_agent(trace, FIRST)) == [FIRST]


def test_the_next_agent_is_not_looping_for_making_the_same_call_once():
    trace = stuck(end_agent(stuck(Trace(), 12, FIRST), FIRST), 1, SECOND)
    assert looping(trace) == looping(end_agent(trace, SECOND)) == [FIRST]


def test_a_suspicion_in_the_next_agent_is_not_confirmed_by_an_earlier_loop():
    trace = stuck(end_agent(stuck(Trace(), 12, FIRST), FIRST), 5, SECOND, order=8)
    assert SECOND not in looping(trace)
    assert SECOND in looping(stuck(trace, 10, SECOND, order=8))


def test_agents_that_loop_at_the_same_time_are_both_named():
    trace = stuck(Trace(), 12, FIRST)
    trace.now = trace.started
    assert sorted(looping(stuck(trace, 12, SECOND))) == [FIRST, SECOND]


def test_a_loop_across_many_nodes_belongs_to_the_span_above_them():
    trace = Trace()
    for number in range(1, 14):
        stuck(trace, 1, node := f"{number:016x}")
        if number < 13:
            trace.span("node", span_id=node, seconds=0)
    assert looping(trace) == [trace.root_id]


def test_a_loop_whose_rounds_have_no_known_span_in_common_belongs_to_the_whole_trace():
    trace = Trace()
    for number in range(1, 14):
        trace.tool("lookup", {"order": 7}, "No such order", parent=f"{number:016x}")
    assert looping(trace) == [""]
