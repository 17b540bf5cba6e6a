import pytest

from fleetlens_core.clock import MINUTE
from fleetlens_core.store.feeds import progress
from testkit.traces import START
from tests.support.chats import ANSWER, QUESTION, Chat, symptoms_of

pytestmark = pytest.mark.jobs("tracker", "repeated_requests")


def turn(minute, question=QUESTION, session="s1", agent="support", tenant=None):
    chat = Chat(question, agent=agent, at=START + minute * MINUTE)
    return chat.say(ANSWER).root({"session.id": session, "tenant.id": tenant})


@pytest.mark.parametrize("newest_first", [False, True])
def test_a_request_that_repeats_the_previous_trace_has_the_symptom(open_fleet, newest_first):
    fleet = open_fleet(redaction={"store_content": False})
    turns = [
        turn(0),
        turn(1, "Where is the blue kettle, my order 8387??"),
        turn(2, "When do you open today?"),
    ]
    fleet.advance(180)
    for each in reversed(turns) if newest_first else turns:
        fleet.send(each)
        fleet.advance(10, every=5)
    fleet.finish()
    assert [symptoms_of(fleet, each) for each in turns] == [[], ["user_repeated"], []]
    assert fleet.store.scalar("SELECT count() FROM notes") == 1


@pytest.mark.parametrize(("disabled", "readers"), [([], 1), (["user_repeated"], 0)])
def test_the_job_reads_nothing_if_its_symptom_is_off(open_fleet, disabled, readers):
    fleet = open_fleet(symptoms={"disabled": disabled})
    fleet.send(turn(0))
    fleet.finish()
    assert int(progress(fleet.store, "repeated_requests") > 0) == readers


def test_the_same_words_are_not_a_repeat_in_another_conversation_or_after_a_failure(fleet):
    failed = Chat(at=START).say(error="overloaded").root({"session.id": "retry"})
    others = [
        *(turn(0, session=name) for name in ("s1", "late")),
        turn(1, session="s2"),
        turn(1, tenant="globex"),
        turn(1, agent="guardrail"),
        turn(40, session="late"),
        turn(1, session="retry"),
    ]
    fleet.advance(3600)
    fleet.send(failed, *others)
    fleet.finish()
    assert [symptoms_of(fleet, each) for each in others] == [[]] * len(others)
