import json

import pytest

from fleetlens_collector.normalising.content import ContentReader
from fleetlens_core.model.symptom import symptoms_in
from testkit.traces import Trace
from tests.support.chats import ANSWER, QUESTION, REFUSAL, Chat, message, symptoms_of

pytestmark = pytest.mark.jobs("tracker")

SCHEMA = {"properties": {"order": {"type": "integer"}, "view": {"enum": ["brief"]}}, "required": ["order"]}
DEFINITIONS = {"gen_ai.tool.definitions": json.dumps([{"name": "find_order", "parameters": SCHEMA}])}
SUB_AGENT = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "archivist"}
BAD_ARGUMENTS = "missing 1 required positional argument"
INNER = "ab" * 8


def check(fleet, cases):
    """`cases` maps a description to a trace without its root, and the symptoms that it must have."""
    fleet.send(*(trace.root() for trace, _ in cases.values()))
    fleet.finish()
    found = {name: symptoms_of(fleet, trace) for name, (trace, _) in cases.items()}
    assert found == {name: expected for name, (_, expected) in cases.items()}


@pytest.mark.parametrize("store_content", [True, False])
def test_each_symptom_is_found_whether_or_not_content_is_stored(open_fleet, store_content):
    fleet = open_fleet(redaction={"store_content": store_content})
    filtered = {"gen_ai.response.finish_reasons": ["content_filter"]}
    unknown = Chat().ask_for("find_parcel", attributes=DEFINITIONS)
    check(
        fleet,
        {
            "healthy": (Chat().use().say(ANSWER), []),
            "refuses": (Chat().say(REFUSAL), ["refusal"]),
            "refusal part": (Chat().say({"type": "refusal", "refusal": REFUSAL}), ["refusal"]),
            "filtered": (Chat().say(attributes=filtered), ["refusal"]),
            "gives up": (Chat().use().say("I was unable to find that order."), ["gave_up"]),
            "no parts": (Chat().use().say(), ["empty_reply"]),
            "only spaces": (Chat().say(" \n"), ["empty_reply"]),
            "only reasoning": (Chat().say({"type": "reasoning", "content": "Hmm."}), ["empty_reply"]),
            "handover tool": (Chat().use("transfer_to_human").say("Please hold."), ["handover"]),
            "tool error": (Chat().use(result=None, error="boom").say(ANSWER), ["last_tool_failed"]),
            "error result": (Chat().use(result="Error: database is down").say(ANSWER), ["last_tool_failed"]),
            "cut off": (Chat().use().ask_for("find_order"), ["last_tool_failed"]),
            "undefined tool": (unknown, ["invalid_tool_call"]),
            "bad arguments": (
                Chat().tool("find_parcel", error=BAD_ARGUMENTS).use().say(ANSWER),
                ["invalid_tool_call"],
            ),
            "told so": (
                Chat().ask_for("x").returned("Error: x is not a valid tool").use().say(ANSWER),
                ["invalid_tool_call"],
            ),
            "repeats": (Chat().say("We sell kettles.").user(QUESTION).say(ANSWER), ["user_repeated"]),
            "corrects": (Chat().say("Hi.").user("That's not what I asked.").say(ANSWER), ["user_repeated"]),
        },
    )
    assert fleet.findings() == []  # so a single run's symptom alerts nobody


def test_healthy_runs_that_look_similar_have_no_symptom(fleet):
    wants_person = Chat("Please let me speak to a human about my order.")
    check(
        fleet,
        {
            "ends on a tool call": (Chat().use(), []),
            "the client runs the tool": (Chat().use().ask_for("show_map"), []),
            "an image": (Chat().say({"type": "uri", "modality": "image", "uri": "a.png"}), None),
            "recovered": (Chat().use(result=None, error="timeout").use().say(ANSWER), []),
            "corrected its call": (Chat().use(result=None, error=BAD_ARGUMENTS).use().say(ANSWER), []),
            "was told, and corrected it": (
                Chat().ask_for("find_order").returned("Error: invalid arguments").use().say(ANSWER),
                [],
            ),
            "a look-up": (Chat().use(result='{"error": "404 not found"}').say("It is a new address."), []),
            "another agent": (Chat().use("transfer_to_billing").say(ANSWER), []),
            "asked for a person": (wants_person.use("transfer_to_human").say("Please hold."), []),
            "refused earlier": (Chat().say(REFUSAL).user("Fine. When do you open?").say("At nine."), []),
            "a framework repeats the task": (Chat().use().user(QUESTION).say(ANSWER), []),
            "a tool takes text": (Chat().ask_for("patch", "*** Begin").returned("ok").say(ANSWER), []),
        },
    )


def test_arguments_that_break_the_schema_count_unless_the_tool_worked(fleet):
    def call(**arguments):
        return Chat().ask_for("find_order", arguments, attributes=DEFINITIONS)

    check(
        fleet,
        {
            "missing": (call(view="brief"), ["invalid_tool_call"]),
            "wrong type": (call(order="the last one"), ["invalid_tool_call"]),
            "outside the enum": (call(order=1, view="all"), ["invalid_tool_call"]),
            "valid": (call(order=1, view=None, extra=2), []),
            "worked": (call(order="1").returned("shipped").say(ANSWER), []),
        },
    )


def test_a_claim_of_an_action_needs_a_tool_that_can_act(fleet):
    claim = "I've cancelled your order."
    later_turn = Chat()
    later_turn.history += [message("assistant", "Cancelled."), message("user", "Did you really do that?")]
    check(
        fleet,
        {
            "only looked": (Chat().use().use("shop.getUser").say(claim), ["unbacked_claim"]),
            "acted": (Chat().use().use("cancel_order").say(claim), []),
            "may have acted": (Chat().use("find_and_cancel").say(claim), []),
            "an unclear tool": (Chat().use("sql").say(claim), []),
            "an earlier turn acted": (later_turn.use().say(claim), []),
            "a draft": (Chat("Draft a reply to this customer, please.").use().say(claim), []),
        },
    )


def test_a_question_is_a_symptom_only_where_nobody_can_answer_it(fleet):
    question, task = "There are two such orders. Which one do you mean?", {"task.id": "t1"}
    episode = Chat().use().say(question).root(task)
    others = [
        Chat().use().say(question).root(),
        Chat().use().say(question).root({**task, "session.id": "s1"}),
        Chat().use("cancel_order").say(question).root(task),
    ]
    fleet.send(episode, *others)
    assert symptoms_of(fleet, episode) == ["unanswered_question"]
    assert [symptoms_of(fleet, each) for each in others] == [[], [], []]


def test_the_users_words_decide_between_a_symptom_and_a_look_alike(fleet):
    translate = "Translate this to English: no puedo venir"
    check(
        fleet,
        {
            "a translation": (Chat(translate).say("Sorry, I can't come."), []),
            "refuses to translate": (Chat(translate).say("Sorry, I can't translate that."), ["refusal"]),
            "complains": (Chat().say("Fixed.").user("It still doesn't work").say(ANSWER), ["user_repeated"]),
            "accepts a handover": (
                Chat("Yes, transfer me to a human.").use("transfer_to_human").say("Please hold."),
                ["handover"],
            ),
            "thanks, and wants a person": (
                Chat("Thanks, but please escalate this.").use("transfer_to_human").say("Please hold."),
                [],
            ),
            "reports a fault": (Chat("My kettle doesn't work").say(ANSWER), []),
        },
    )


def test_only_the_reply_to_the_user_counts(fleet):
    def sub_agent(chat, reply, attributes):
        start = chat.now
        chat.as_role("You search the archive.").say(reply, parent=INNER)
        return chat.span("inner", attributes, span_id=INNER, start=start)

    as_tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "archive"}
    verdict = "I cannot support this draft. Verdict: reject"
    check(
        fleet,
        {
            "inside a tool": (sub_agent(Chat().ask_for("archive"), REFUSAL, as_tool), []),
            "before the reply": (sub_agent(Chat(), REFUSAL, SUB_AGENT).as_role("Lead.").say(ANSWER), []),
            "after the reply": (sub_agent(Chat().say(ANSWER), REFUSAL, SUB_AGENT), []),
            "handed off": (sub_agent(Chat().use("transfer_to_archivist"), REFUSAL, SUB_AGENT), ["refusal"]),
            "a critic refuses": (Chat().say(ANSWER).as_role("You review.").say(verdict), []),
            "a critic approves": (Chat().say(REFUSAL).as_role("You review.").say("APPROVED"), ["refusal"]),
        },
    )


def test_the_agents_own_output_wins_over_the_last_model_call(fleet):
    def output(text):
        return {"gen_ai.output.messages": json.dumps([message("assistant", text)])}

    titled = Chat().say(ANSWER).as_role("Write a title.").say(REFUSAL).root(output(ANSWER))
    blocked = Chat().say(ANSWER).root(output(REFUSAL))
    fleet.send(titled, blocked)
    assert (symptoms_of(fleet, titled), symptoms_of(fleet, blocked)) == ([], ["refusal"])


def test_missing_content_is_unknown_and_is_not_an_empty_reply(fleet):
    bare = Trace().llm().root()
    withheld = Chat().say({"type": "text"}).root()
    last_missing = Chat().use().llm().root()
    empty = Chat().say("").root()
    fleet.send(bare, withheld, last_missing, empty)
    for trace in (bare, withheld, last_missing):
        assert symptoms_of(fleet, trace) is None
        assert "no_reply_content" in fleet.run(trace).gaps
    assert symptoms_of(fleet, empty) == ["empty_reply"]
    assert "no_reply_content" not in fleet.run(empty).gaps


def test_a_symptom_that_shows_without_content_does_not_bias_the_overall_rate(fleet):
    failing, working = (Trace().llm().tool("find", error=error).llm().root() for error in ("boom", None))
    fleet.send(failing, working)
    measures = [fleet.run(trace).measures for trace in (failing, working)]
    assert [each["symptom:last_tool_failed"] for each in measures] == [1, 0]
    assert [symptoms_in(each) for each in measures] == [["last_tool_failed"], None]
    assert not any("symptom_rate" in each for each in measures)


def test_symptoms_are_unknown_until_the_run_has_ended(fleet):
    chat = Chat().use(result=None, error="boom")
    fleet.send(chat)
    assert symptoms_of(fleet, chat) is None
    fleet.send(chat.use().say(ANSWER).root())
    fleet.finish()
    assert symptoms_of(fleet, chat) == []


def test_symptoms_are_unknown_if_an_older_collector_read_the_texts(fleet, monkeypatch):
    monkeypatch.setattr(ContentReader, "_stamp", lambda *_: None)
    chat = Chat().say(ANSWER).root()
    fleet.send(chat)
    assert symptoms_of(fleet, chat) is None
    assert "symptom_rate" not in fleet.run(chat).measures


def test_symptoms_can_be_switched_off_and_added(open_fleet):
    custom = {"promise": {"pattern": r"full refund"}, "ticket": {"tool": "open_*"}}
    fleet = open_fleet(
        symptoms={"disabled": ["refusal"], "custom": custom}, redaction={"store_content": False}
    )
    refuses = Chat().say(REFUSAL)
    check(
        fleet,
        {
            "off": (refuses, []),
            "pattern": (Chat().use().say("You get a FULL refund."), ["promise"]),
            "not in the reply": (Chat("Do I get a full refund for it?").use().say(ANSWER), []),
            "tool": (Chat().use("open_ticket").say(ANSWER), ["ticket"]),
        },
    )
    assert fleet.run(refuses).measures["symptom_rate"] == 0
    assert "symptom:refusal" not in fleet.run(refuses).measures
