import json

import pytest

from testkit.traces import Trace, key_values
from tests.support.loops import Chat, calling, ever_confirmed, ever_flagged, judged, prose

SAME_POINT = [
    "Lively, but the letter never gives a reason for the rent going up. Tenants will ask.",
    "Market conditions is a label and not an account. Which of our costs rose?",
    "I looked for the why and found good manners. The draft needs the actual cost behind the rise.",
    "This version thanks them twice, yet a reader learns nothing about what they are paying for.",
    "Please replace the phrase about pressures with the bill that grew.",
    "Warm wording cannot stand in for a justification. Name the expense.",
]
POINTS = [
    "date",
    "price",
    "address",
    "deadline",
    "signature",
    "greeting",
    "deposit",
    "parking",
    "pets",
    "keys",
    "rent",
    "bins",
]
VERDICTS = {
    "prose": lambda text: text,
    "flag": lambda text: json.dumps({"passed": False, "notes": text}),
    "criteria": lambda text: json.dumps({"meets_criteria": False, "why": text}),
    "label": lambda text: json.dumps({"reason": text, "decision": "REVISE"}),
    "last line": lambda text: f"{text}\n\n**Verdict:** FAIL",
    "last word": lambda text: f"{text}\nREJECTED",
    "action": lambda text: json.dumps({"action": "revise", "comment": text}),
    "first word": lambda text: f"REJECTED. {text}",
    "tags": lambda text: f"<evaluation>NEEDS_IMPROVEMENT</evaluation><feedback>{text}</feedback>",
    "score": lambda text: f"Score: 5/10. {text}",
}


def revising(drafts, critiques, *, roles=("You write.", "You review."), quoted=True):
    """Neither role has a history. The writer's prompt quotes its last draft and the critique."""
    trace, last = Trace(), ""
    for at, (draft, critique) in enumerate(zip(drafts, critiques, strict=True)):
        Chat(
            f"Write to the tenants. {last}" if quoted else f"Write about the {POINTS[at]}", trace, roles[0]
        ).says(draft)
        Chat(f"Review this: {draft}", trace, roles[1]).says(critique)
        last = f"Last draft: {draft} Feedback: {critique}"
    return trace


def growing(count):
    return [" ".join([prose(0), *POINTS[:n], *map(str, range(len(POINTS), n))]) for n in range(count)]


def new_points(count):
    return [f"The draft is missing the {POINTS[n]}. {prose(100 + n, 20)}" for n in range(count)]


def verdict(trace):
    (finding,) = judged(trace).findings
    assert (finding.evidence["pattern"], finding.subject) == ("reflexion", "revisions")
    return finding.evidence["reason"], finding.confidence


@pytest.mark.parametrize("form", [name for name in VERDICTS if name not in ("score", "prose")])
@pytest.mark.parametrize("roles", [("You write.", "You review."), ("", "")], ids=["named", "unnamed"])
def test_drafts_that_keep_starting_over_are_a_loop_however_the_verdict_is_given(form, roles):
    trace = revising(map(prose, range(9)), map(VERDICTS[form], new_points(9)), roles=roles)
    assert verdict(trace) == ("each draft starts over", "high")


@pytest.mark.parametrize(
    "critique", ["Zu trocken, das berührt die Leser überhaupt nicht.", "太平淡了。读者不会被打动。"]
)
def test_one_objection_is_a_loop_in_any_language_however_the_draft_changes(critique):
    assert verdict(revising(growing(8), [critique] * 8)) == ("the objection stays the same", "high")


def test_objections_that_alternate_are_a_loop():
    critiques = ["Demasiado largo: recorta los detalles.", "Demasiado corto: añade más datos útiles."] * 5
    assert verdict(revising(growing(10), critiques)) == ("the objection stays the same", "high")


@pytest.mark.parametrize("form", ["prose", "flag"])
def test_new_objections_are_only_suspected_until_the_series_is_long(form):
    critiques = [VERDICTS[form](prose(100 + n, 20)) for n in range(26)]
    assert not ever_flagged(revising(growing(5), critiques[:5]))
    assert not ever_confirmed(revising(growing(25), critiques[:25]))
    assert verdict(revising(growing(26), critiques)) == ("every revision is rejected", "high")


def test_a_run_that_ends_on_a_rejection_has_run_out_of_attempts():
    critiques = [VERDICTS["flag"](point) for point in new_points(8)]
    assert verdict(revising(growing(8), critiques))[1] == "low"
    assert verdict(revising(growing(8), critiques).root())[1] == "high"


def test_an_approval_withdraws_the_finding():
    trace = revising(growing(12), [*[VERDICTS["flag"](SAME_POINT[0])] * 11, '{"passed": true}'])
    assert ever_confirmed(trace)
    assert not judged(trace).findings


def test_an_approval_that_cannot_be_read_withdraws_a_suspicion_when_the_run_ends():
    trace = revising(growing(8), [*(prose(100 + n, 20) for n in range(7)), "Freigegeben, vielen Dank."])
    assert judged(trace).findings
    assert not judged(trace.root()).findings


@pytest.mark.parametrize("form", ["Score: {}", "评分 {}/20"])
def test_a_rising_score_is_progress_and_a_level_one_is_not(form):
    def scored(scores):
        return revising(growing(12), [f"{form.format(n)} {prose(50 + at, 9)}" for at, n in enumerate(scores)])

    assert not ever_flagged(scored(range(12)))
    assert verdict(scored([3, 5, 6, *[6, 5, 6] * 3])) == ("the score has stopped rising", "high")


def test_a_list_of_objections_that_gets_shorter_is_progress():
    assert not ever_flagged(revising(growing(11), [f"REVISE. Fix: {POINTS[n:]}" for n in range(11)]))


def test_a_critic_who_acknowledges_each_fix_is_given_longer():
    assert not ever_confirmed(revising(growing(12), [f"REVISE. That is fixed. {p}" for p in new_points(12)]))


def test_answers_that_oscillate_are_a_loop():
    assert verdict(revising(["Paris", "Lyon"] * 5, ["Incorrect."] * 10)) == ("attempts recur", "high")


def test_a_critic_may_answer_with_a_tool_call():
    trace = Trace()
    for draft in growing(9):
        Chat("Write to the tenants.", trace, "You write.").says(draft)
        review = {"type": "tool_call", "id": "1", "name": "Review", "arguments": {"notes": SAME_POINT[0]}}
        trace.llm(
            attributes={"gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [review]}])}
        )
    assert ever_confirmed(trace)


def test_a_tool_that_keeps_sending_revisions_back_is_a_loop():
    reviews = map(VERDICTS["flag"], new_points(12))
    trace = calling(
        ("review", {"text": draft}, review) for draft, review in zip(growing(12), reviews, strict=True)
    )
    (finding,) = judged(trace.root()).findings
    assert (finding.subject, finding.confidence) == ("review", "high")


def test_answers_that_are_rejected_with_no_reason_are_suspected_at_the_fourth():
    def answers(count):
        return calling(("answer", {"text": point}, "Wrong answer") for point in POINTS[:count])

    assert not judged(answers(3)).findings
    assert [finding.confidence for finding in judged(answers(4)).findings] == ["low"]


@pytest.mark.parametrize(
    "drafts", [growing(12), [prose(n) for n in range(12)]], ids=["templated", "unrelated"]
)
def test_a_batch_of_items_that_are_each_turned_down_is_not_a_loop(drafts):
    assert not ever_flagged(revising(drafts, [VERDICTS["flag"](SAME_POINT[0])] * 12, quoted=False))


@pytest.mark.parametrize(
    "result", [{"score": 0.4, "why": prose(99)}, {"approved": False}], ids=["score", "no"]
)
def test_documents_that_a_tool_judges_one_after_another_are_never_confirmed(result):
    assert not ever_confirmed(calling(("grade", {"essay": prose(n)}, result) for n in range(10)))


@pytest.mark.parametrize("opening", ["", "However, your argument is weak."], ids=["chat", "debate"])
def test_two_agents_in_conversation_are_not_a_loop(opening):
    turns = [f"{opening} {prose(n, 200)}" for n in range(25)]
    trace = Trace()
    first, second = Chat(turns[0], trace, "You are for."), Chat("Begin.", trace, "You are against.")
    for n in range(1, 25, 2):
        first.says(turns[n]).hears(turns[n + 1])
        second.hears(turns[n]).says(turns[n + 1])
    assert not ever_flagged(trace)


@pytest.mark.parametrize("form", ["prose", "flag"])
@pytest.mark.parametrize("lost", [0, 2, 3])
def test_a_lost_span_does_not_swap_the_writer_and_the_critic(form, lost):
    converging = revising(growing(10), map(VERDICTS[form], new_points(10)))
    stuck = revising(growing(11), [VERDICTS[form](SAME_POINT[0])] * 11)
    del converging.spans[lost], stuck.spans[lost]
    assert not ever_confirmed(converging)
    assert ever_confirmed(stuck)


@pytest.mark.parametrize(
    ("replies", "scores", "loops"),
    [
        (growing(7), [0.3, 0.5, 0.6, 0.6, 0.58, 0.6, 0.6], True),
        ([prose(n) for n in range(7)], [0.3] * 7, True),
        (growing(7), [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7], False),
        ([prose(n) for n in range(7)], [0.9] * 7, False),
    ],
    ids=["level", "failing", "rising", "good answers"],
)
def test_evaluation_results_on_each_reply_count_as_verdicts(replies, scores, loops):
    trace = Trace()
    for reply, score in zip(replies, scores, strict=True):
        result = {"gen_ai.evaluation.name": "quality", "gen_ai.evaluation.score.value": score}
        trace.llm(text=reply).spans[-1].events.add(
            name="gen_ai.evaluation.result", time_unix_nano=trace.now, attributes=key_values(result)
        )
    assert bool(ever_flagged(trace)) == loops


def test_the_critic_may_be_an_agent_that_the_writer_calls():
    writer = Chat("Write to the tenants.", system="You write.")
    trace = writer.trace
    for at in range(9):
        writer.says(prose(at))
        critic, began, review = f"{at + 1:016x}", trace.now, f"REJECTED. {SAME_POINT[0]}"
        Chat(prose(at), trace, "You review.").says(review, parent=critic)
        agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "critic"}
        trace.span("invoke_agent critic", agent, span_id=critic, start=began)
        writer.hears(review)
    (finding,) = judged(trace).findings
    assert (finding.evidence["pattern"], finding.confidence) == ("reflexion", "high")
