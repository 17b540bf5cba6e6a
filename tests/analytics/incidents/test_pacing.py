import pytest

from tests.support.incidents import OnCall

STREAM = 12


@pytest.fixture
def desk(open_store):
    """An incident has had a finding every second, for long enough that the latest are waiting."""
    desk = OnCall(open_store)
    for _ in range(STREAM):
        desk.publish([desk.finding()])
    assert counts(desk)[0] < STREAM
    return desk


def counts(desk):
    return [incident.impact.findings for incident in desk.incidents()]


@pytest.mark.parametrize("restart", [False, True])
def test_further_findings_of_a_known_problem_are_counted_within_15_seconds(desk, restart):
    if restart:
        desk.restart()
    desk.advance(15, every=1)
    assert counts(desk) == [STREAM]


def test_a_new_problem_never_waits(desk):
    desk.publish([desk.finding(agent="billing")])
    assert counts(desk) == [STREAM, 1]
