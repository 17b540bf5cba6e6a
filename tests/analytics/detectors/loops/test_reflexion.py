import json

import pytest

from testkit.traces import Trace, key_values
from tests.support.loops import calling, ever_flagged, judged, prose, say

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


def revising(drafts, critiques, *, roles=("writer", "critic"), tasks=None):
    trace = Trace()
    for at, (draft, critique) in enumerate(zip(drafts, critiques, strict=True)):
        say(trace, roles[0], draft, task=tasks[at] if tasks else "Write to the tenants")
        say(trace, roles[1], critique, task=f"Review this: {draft}")
    return trace


def growing(count):
    return [" ".join([prose(0), *POINTS[:n]]) for n in range(count)]


def new_points(count):
    return [f"The draft is missing the {POINTS[n]}. {prose(100 + n, 20)}" for n in range(count)]


def reason(trace):
    (finding,) = judged(trace).findings
    assert finding.evidence["pattern"] == "reflexion"
    return finding.evidence["reason"]


@pytest.mark.parametrize("verdict", VERDICTS)
@pytest.mark.parametrize("roles", [("writer", "critic"), (None, None)], ids=["named", "unnamed"])
def test_drafts_that_keep_starting_over_are_a_loop_however_the_verdict_is_given(verdict, roles):
    trace = revising(map(prose, range(6)), map(VERDICTS[verdict], SAME_POINT), roles=roles)
    (finding,) = judged(trace).findings
    assert (finding.subject, finding.confidence) == ("revisions", "low" if verdict == "prose" else "high")


@pytest.mark.parametrize("verdict", [name for name in VERDICTS if name != "score"])
def test_small_edits_that_meet_new_points_are_not_a_loop_however_many(verdict):
    assert not ever_flagged(revising(growing(10), map(VERDICTS[verdict], new_points(10))))


def unrelated(count, words):
    return [" ".join(f"d{draft}w{n}" for n in range(words)) for draft in range(count)]


@pytest.mark.parametrize("words", [8, 60])
def test_rewrites_with_no_word_in_common_are_a_loop_once_seven_are_sent_back(words):
    critiques = [VERDICTS["flag"](point) for point in new_points(7)]
    assert not ever_flagged(revising(unrelated(6, words), critiques[:6]))
    assert reason(revising(unrelated(7, words), critiques)) == "each draft starts over"


def test_one_rewrite_with_no_word_in_common_does_not_hide_a_level_score():
    drafts = [prose(0), prose(1), *unrelated(1, 60), prose(2), prose(3), prose(4)]
    assert judged(revising(drafts, map(VERDICTS["score"], SAME_POINT))).findings


def test_unrelated_documents_that_a_model_scores_are_not_a_loop():
    assert not ever_flagged(revising(unrelated(10, 60), map(VERDICTS["score"], new_points(10))))


def test_drafts_that_happen_to_read_like_reviews_are_not_a_debate_once_the_critic_gives_a_verdict():
    drafts = [f"Your claim needs a receipt. {prose(n)}" for n in range(6)]
    assert judged(revising(drafts, [*SAME_POINT[:3], f"Revise. {SAME_POINT[3]}", *SAME_POINT[4:]])).findings


def test_a_critic_who_acknowledges_each_fix_may_say_still_of_the_next_point():
    thanks = ["Thanks for adding that.", "You fixed it.", "It reads well now.", "Nice improvement."] * 2
    critiques = [f"REVISE. {each} It still lacks the {POINTS[n]}." for n, each in enumerate(thanks)]
    assert not ever_flagged(revising(growing(8), critiques))


def test_rewrites_are_not_a_loop_while_the_score_rises_or_the_critic_sees_progress():
    assert not ever_flagged(revising(map(prose, range(8)), [f"Revise. Score: {n}/10" for n in range(8)]))
    assert not ever_flagged(revising(map(prose, range(8)), [f"That is fixed. {p}" for p in new_points(8)]))


def test_a_score_that_stops_rising_is_a_loop():
    critiques = [
        f"Rating: {score}. {p}" for score, p in zip([3, 5, 6, 6, 5, 6, 6], new_points(7), strict=True)
    ]
    assert reason(revising(growing(7), critiques)) == "the score has stopped rising"


def test_small_edits_that_never_meet_the_objection_are_a_loop():
    critiques = [f"The draft still lacks a reason. {prose(n, 20)}" for n in range(5)]
    assert reason(revising(growing(5), critiques)) == "the objection stays the same"


def test_answers_that_oscillate_are_a_loop():
    assert reason(revising(["Paris", "Lyon"] * 3, ["Incorrect."] * 6)) == "attempts recur"


def test_a_rejected_answer_given_three_times_is_a_loop_whatever_was_searched_for():
    answer = ("answer", {"text": "1983"}, "Wrong answer")
    trace = calling(call for n in range(3) for call in (("search", {"q": n}, f"page {n}"), answer))
    assert reason(trace) == "attempts recur"


def test_resubmitting_after_different_edits_is_not_a_loop():
    submit = ("submit", {"file": "a.py"}, "Wrong answer")
    assert not ever_flagged(calling(call for n in range(6) for call in (("edit", {"line": n}, "ok"), submit)))


def test_an_approval_withdraws_the_finding():
    trace = revising(map(prose, range(7)), [*map(VERDICTS["flag"], SAME_POINT), '{"passed": true}'])
    assert ever_flagged(trace)
    assert not judged(trace).findings


def test_a_batch_of_items_that_are_each_turned_down_is_not_a_loop():
    tasks = [f"Write about the {point}" for point in POINTS[:6]]
    assert not ever_flagged(revising(map(prose, range(6)), map(VERDICTS["flag"], SAME_POINT), tasks=tasks))


def test_a_writer_that_starts_afresh_from_each_critique_is_followed():
    tasks = [f"Write to the tenants. {point}" for point in ["", *SAME_POINT[:5]]]
    assert judged(revising(map(prose, range(6)), map(VERDICTS["flag"], SAME_POINT), tasks=tasks)).findings


def test_two_agents_in_conversation_are_not_a_loop():
    assert not ever_flagged(revising(map(prose, range(10)), map(prose, range(10, 20))))


def test_a_debate_is_not_a_loop():
    turns = [f"However, your argument is weak. {prose(n)}" for n in range(20)]
    assert not ever_flagged(revising(turns[::2], turns[1::2]))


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


@pytest.mark.parametrize("verdict", ["prose", "flag"])
@pytest.mark.parametrize("lost", [0, 2, 3])
def test_a_lost_span_does_not_swap_the_writer_and_the_critic(verdict, lost):
    drafts = [f"Please update to the new version. {draft}" for draft in growing(10)]
    converging = revising(drafts, map(VERDICTS[verdict], new_points(10)))
    stuck = revising(map(prose, range(8)), map(VERDICTS[verdict], SAME_POINT + SAME_POINT[:2]))
    del converging.spans[lost], stuck.spans[lost]
    assert not ever_flagged(converging)
    assert judged(stuck).findings


@pytest.mark.parametrize(
    "result", [{"score": 0.4, "why": prose(99)}, {"approved": False}], ids=["score", "no"]
)
def test_documents_judged_one_after_another_by_a_tool_are_not_a_loop(result):
    assert not ever_flagged(calling(("grade", {"essay": prose(n)}, result) for n in range(10)))


def test_a_tool_that_keeps_sending_rewrites_back_is_a_loop():
    verdicts = map(VERDICTS["flag"], SAME_POINT)
    trace = calling(("review", {"text": prose(n)}, verdict) for n, verdict in enumerate(verdicts))
    assert reason(trace) == "each draft starts over"
