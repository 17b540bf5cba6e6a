import polars as pl

from fleetlens_analytics.new_runs.memory import HandledRows, SessionMemory
from fleetlens_core.clock import HOUR, SECOND
from testkit.traces import START


def test_only_rows_that_were_lately_handled_unchanged_are_left_out():
    handled, first = HandledRows(), pl.DataFrame({"trace_id": ["a", "b"], "agent": ["x", "x"]})
    assert handled.leave_out(first).equals(first)
    handled.add(first, START)
    later = pl.DataFrame({"trace_id": ["a", "b", "c"], "agent": ["x", "y", "x"]})
    assert handled.leave_out(later)["trace_id"].to_list() == ["b", "c"]
    handled.add(later.clear(), START + HOUR)
    assert handled.leave_out(later).equals(later)


def remembers_first_session(seconds_between_batches):
    memory = SessionMemory(int)
    for batch in range(4):
        for session in range(20_000):
            memory.put((batch, session), session)
        memory.trim(START + batch * seconds_between_batches * SECOND)
    assert memory.get((3, 7)) == 7
    return memory.get((0, 7)) == 7


def test_many_sessions_are_remembered_only_while_they_are_recent():
    assert remembers_first_session(5)
    assert not remembers_first_session(3600)
