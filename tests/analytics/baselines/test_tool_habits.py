import pytest

from fleetlens_core.clock import DAY, SECOND
from tests.support.chats import ANSWER, Chat, symptoms_of

pytestmark = pytest.mark.jobs("tracker", "baselines")


def runs(fleet, pattern, version="1"):
    """Return a run for each character: `t` uses a tool, `r` a retrieval, and `-` neither."""
    made = []
    for number, letter in enumerate(pattern):
        chat = Chat(at=fleet.clock.now() + number * SECOND // 100)
        if letter == "t":
            chat.use()
        elif letter == "r":
            chat.span("docs", {"openinference.span.kind": "RETRIEVER"})
        made.append(chat.say(ANSWER).root({"gen_ai.agent.version": version}))
    return made


def send(fleet, traces):
    """Return a character for each run: `!` if it has the symptom."""
    fleet.send(*traces)
    fleet.advance(120, every=40)
    found = {run.trace_id: run.measures["symptom:no_tool_used"] for run in fleet.runs()}
    return "".join("!" if found[trace.id] else "." for trace in traces)


@pytest.mark.parametrize("letter", "tr")
def test_runs_from_before_the_habit_was_learned_get_the_symptom_too(fleet, letter):
    assert send(fleet, runs(fleet, "-" + letter * 40)) == "!" + "." * 40


def test_runs_that_close_just_after_the_habit_was_learned_get_the_symptom_too(open_fleet):
    fleet = open_fleet(sampling={"settle": "1s"})
    fleet.send(*runs(fleet, "t" * 40))
    fleet.advance(12, every=4)  # the habit is learned, but the tracker has not read it yet
    fleet.send(late := runs(fleet, "-")[0])
    fleet.advance(8, every=4)
    fleet.advance(120, every=40)
    assert symptoms_of(fleet, late) == ["no_tool_used"]


@pytest.mark.parametrize(("pattern", "expected"), [("t" * 30 + "-", "." * 30 + "!"), ("t-" * 15, "." * 30)])
def test_the_later_turns_of_a_conversation_have_a_habit_of_their_own(fleet, pattern, expected):
    send(fleet, runs(fleet, "t" * 25))
    turns = [Chat(at=fleet.clock.now()).say(ANSWER).user("And which carrier has it now?") for _ in pattern]
    for turn, letter in zip(turns, pattern, strict=True):
        turn.spans.clear()  # the first turn was in another trace
        (turn.use() if letter == "t" else turn).say("DHL.").root()
    assert send(fleet, turns) == expected


def test_an_agent_that_often_needs_no_tool_has_no_symptom(fleet):
    assert "!" not in send(fleet, runs(fleet, "ttt-" * 20))


def test_a_bad_release_is_not_learned_as_normal_even_after_a_restart(fleet):
    send(fleet, runs(fleet, "t" * 25))
    for _ in range(2):
        fleet.advance(5 * DAY / SECOND)
        fleet.restart()
        assert send(fleet, runs(fleet, "ttt--" * 6)) == "...!!" * 6


def test_one_healthy_release_in_a_file_is_enough(fleet):
    traces = [*runs(fleet, "-" * 30, version="2"), *runs(fleet, "t" * 30)]
    assert send(fleet, traces) == "!" * 30 + "." * 30


def test_a_healthy_start_in_a_file_is_enough(fleet):
    assert send(fleet, runs(fleet, "t" * 50 + "-" * 50)) == "." * 50 + "!" * 50


def test_an_old_agent_does_not_gain_the_symptom_if_its_rate_would_jump(fleet):
    send(fleet, runs(fleet, "tt-" * 10))
    fleet.advance(2 * DAY / SECOND)
    assert "!" not in send(fleet, runs(fleet, ("t" * 14 + "-") * 4))


def test_the_habit_is_forgotten_a_week_after_the_agent_stops_using_tools(fleet):
    send(fleet, runs(fleet, "t" * 25))
    fleet.advance(8 * DAY / SECOND)
    send(fleet, runs(fleet, "-" * 25))
    assert send(fleet, runs(fleet, "-")) == "."


def test_the_setting_replaces_learning_and_small_talk_needs_no_tool(open_fleet):
    fleet = open_fleet(symptoms={"needs_tools": {"support": True}})
    question, greeting = Chat().say(ANSWER).root(), Chat("Hello!").say("Hi.").root()
    follow_up = Chat().use().say(ANSWER).user("And which carrier has the parcel now?")
    follow_up.spans.clear()  # the first turn was in another trace
    fleet.send(question, greeting, follow_up.say("DHL.").root())
    assert [symptoms_of(fleet, each) for each in (question, greeting, follow_up)] == [
        ["no_tool_used"],
        [],
        [],
    ]
