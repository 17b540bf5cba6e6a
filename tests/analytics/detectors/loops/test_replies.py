import pytest

from fleetlens_core.clock import SECOND
from testkit.traces import Trace
from tests.support.loops import Chat, ever_confirmed, ever_flagged, judged, prose

ANSWER = "The two trains meet after ninety minutes, at the bridge."
CUT_OFF = {"gen_ai.response.finish_reasons": ["length"]}


def samples(count, reply=ANSWER):
    trace = Trace()
    for _ in range(count):
        Chat("When do they meet?", trace).says(reply)
    return trace


def test_five_equal_samples_are_a_vote_and_twelve_are_a_loop():
    assert not ever_flagged(samples(5))
    assert ever_confirmed(samples(12))


def test_a_large_vote_on_a_label_is_never_confirmed():
    assert not ever_confirmed(samples(16, "yes"))


def test_samples_that_are_taken_at_once_count_once():
    trace = Trace()
    for _ in range(30):
        Chat("When do they meet?", trace).says(ANSWER, start=trace.started)
    assert not ever_flagged(trace)


def test_an_empty_reply_again_and_again_is_a_loop():
    chat = Chat("Plan the rota.")
    for _ in range(9):
        chat.says("")
    (finding,) = judged(chat.trace).findings
    assert (finding.summary, finding.confidence) == ("The model gave an empty reply 9 times.", "high")


def test_a_batch_of_items_may_all_get_the_same_reply():
    trace = Trace()
    for n in range(20):
        Chat(f"Is this spam? Win a prize, dear {'ha' * n}", trace).says(
            "This message is not spam, and needs no further action."
        )
    assert not ever_flagged(trace)


def test_agents_that_keep_thanking_each_other_are_a_loop():
    thanks = [
        "Thank you, and do let me know if there is anything else.",
        "You are welcome, it was a pleasure.",
    ]
    trace = Trace()
    first, second = Chat(thanks[1], trace, "You plan."), Chat(thanks[0], trace, "You edit.")
    for _ in range(9):
        first.says(thanks[0]).hears(thanks[1])
        second.says(thanks[1]).hears(thanks[0])
    assert ever_confirmed(trace)


@pytest.mark.parametrize(
    ("text", "attributes", "loops"),
    [
        ("I will open it. " + "maple " * 300, CUT_OFF, True),
        (f"{prose(1)}. " * 6, CUT_OFF, True),
        ("我们需要再次检查这个文件。" * 60, CUT_OFF, True),
        ("".join(f"\n{n}. Check the pump again" for n in range(60)), CUT_OFF, True),
        ("".join(f"pump,{n},fine\n" for n in range(300)), CUT_OFF, False),
        (prose(1, 400), CUT_OFF, False),
        ("la " * 300, {}, False),
    ],
    ids=["word", "paragraph", "chinese", "list", "table", "long text", "not cut off"],
)
def test_a_reply_that_repeats_itself_up_to_the_token_limit_is_a_loop(text, attributes, loops):
    found = judged(Trace().llm(text=text, attributes=attributes)).findings
    assert [(each.evidence["pattern"], each.confidence) for each in found] == [
        ("repeated_text", "high")
    ] * loops


@pytest.mark.parametrize(("tries", "pause", "loops"), [(5, 0, False), (12, 0, True), (12, 4, False)])
def test_a_failing_model_call_is_a_loop_if_it_is_retried_often_with_no_back_off(tries, pause, loops):
    trace = Trace()
    for _ in range(tries):
        Chat("Hello", trace).says("", error="429 Too Many Requests")
        trace.now += pause * SECOND
    assert (bool(ever_flagged(trace)), ever_confirmed(trace)) == (loops, loops)
